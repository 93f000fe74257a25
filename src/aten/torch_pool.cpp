#include "aten/torch_pool.h"

#include <ATen/Parallel.h>
#include <omp.h>
#include <pthread.h>

#include <utility>

namespace strop {
namespace {

thread_local TorchPool* pool_in_scope = nullptr;
thread_local bool kept_its_threads = false;

// In libgomp each thread that starts a parallel region has threads of its own. A child would wait
// for ever for those of the thread that forked, so they end first. Only a fork from inside a region
// cannot end them.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { kept_its_threads = omp_pause_resource_all(omp_pause_soft) != 0; }, nullptr,
                   [] {
                     if (kept_its_threads) omp_set_num_threads(1);
                   });

}  // namespace

int TorchPool::size() const { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void TorchPool::launch(int threads, FunctionRef<void(int)> body) {
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t) { body(static_cast<int>(begin)); });
}

TorchPool::Scope::Scope(TorchPool& pool, int threads)
    : outer_pool_(std::exchange(pool_in_scope, &pool)), outer_threads_(at::get_num_threads()) {
  at::internal::lazy_init_num_threads();  // This library's own first use would undo the setting.
  omp_set_num_threads(threads);
}

TorchPool::Scope::~Scope() {
  omp_set_num_threads(outer_threads_);
  pool_in_scope = outer_pool_;
}

TorchPool& torch_pool() {
  static TorchPool shared;
  return pool_in_scope != nullptr ? *pool_in_scope : shared;
}

}  // namespace strop
