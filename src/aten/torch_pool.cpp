#include "aten/torch_pool.h"

#include <ATen/Parallel.h>
#include <c10/util/ParallelGuard.h>
#include <pthread.h>

#include <utility>

// Torch's OpenMP is called by name, since Clang's pragmas would need a second one beside it. These
// are libgomp's entry points, which LLVM's and Intel's runtimes have too.
extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming)
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num() noexcept;
void omp_set_num_threads(int threads) noexcept;
int omp_pause_resource_all(int kind) noexcept;
}

namespace strop {
namespace {

thread_local TorchPool* pool_in_scope = nullptr;
thread_local bool kept_its_threads = false;
constexpr int kSoftPause = 1;

// In libgomp each thread that starts a parallel region has threads of its own. A child would wait
// for ever for those of the thread that forked, so they end first. Only a fork from inside a region
// cannot end them.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { kept_its_threads = omp_pause_resource_all(kSoftPause) != 0; }, nullptr,
                   [] {
                     if (kept_its_threads) omp_set_num_threads(1);
                   });

}  // namespace

int TorchPool::size() const { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void TorchPool::launch(int threads, FunctionRef<void(int)> body) {
  const auto run_as = [&](int thread) {
    if (thread >= threads) return;
    const at::internal::ThreadIdGuard id(thread);
    const c10::ParallelGuard inside(true);
    body(thread);
  };
  at::internal::lazy_init_num_threads();
  if (threads <= 1 || size() == 1) return run_as(0);
  // All the threads start, as in torch's own loops: libgomp would end those that a region left out.
  FunctionRef<void(int)> member = run_as;
  GOMP_parallel([](void* data) { (*static_cast<decltype(&member)>(data))(omp_get_thread_num()); },
                &member, 0, 0);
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
