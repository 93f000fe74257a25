#include "engine/own_pool.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <vector>

#include "base/memory.h"
#include "base/quota.h"
#include "runtime/lock.h"

namespace strop::engine {
namespace {

std::atomic<int> forks{0};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handler does not run now.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

class alignas(kAlignment) OwnPool::Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    set(State::stopped);
    if (thread_.joinable()) thread_.join();
  }

  /// Says whether it was idle.
  bool offer(const FunctionRef<void(int)>& body, int member) {
    if (taken_.exchange(true, std::memory_order_acquire)) return false;
    try {
      if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    } catch (const std::system_error&) {  // A call needs no helper.
      taken_ = false;
      return false;
    }
    body_ = &body;
    member_ = member;
    set(State::offered);
    return true;
  }

  /// The leader has done all the work, so there is no need to wait for a worker that is still
  /// waking.
  void dismiss() {
    State expected = State::offered;
    if (!state_.compare_exchange_strong(expected, State::idle)) {
      while (state_.load() != State::idle) std::this_thread::yield();
    }
    taken_.store(false, std::memory_order_release);
  }

 private:
  // NOLINTNEXTLINE(performance-enum-size): a futex is four bytes.
  enum class State : int { idle, offered, working, stopped };

  void set(State state) {
    state_ = state;
    state_.notify_one();
  }

  void serve() {
    using Clock = std::chrono::steady_clock;
    for (auto sleep_at = Clock::now();;) {
      State seen = state_.load();
      if (seen == State::stopped) return;
      if (seen == State::offered && state_.compare_exchange_strong(seen, State::working)) {
        (*body_)(member_);
        state_ = State::idle;
        sleep_at = Clock::now() + std::chrono::microseconds(200);
      } else if (Clock::now() > sleep_at) {
        state_.wait(State::idle);
        sleep_at = Clock::now() + std::chrono::microseconds(200);
      }
    }
  }

  std::atomic<State> state_{State::idle};
  std::atomic<bool> taken_{false};
  const FunctionRef<void(int)>* body_ = nullptr;
  int member_ = 0;
  std::thread thread_;
};

/// One process's workers. A child has none of their threads to join, so it leaks its parent's.
struct OwnPool::Crew {
  explicit Crew(int size) : workers(size - 1) {}

  std::vector<Worker> workers;
  int born = forks;
};

OwnPool::OwnPool(int size)
    : size_(std::min(size > 0 ? size : usable_processors(), Team::kMaxSize)),
      crew_(new Crew(size_)) {}

OwnPool::~OwnPool() {
  if (crew_.load()->born == forks) delete crew_.load();
}

std::shared_ptr<OwnPool> OwnPool::of(int size) {
  auto pool = std::make_shared<OwnPool>(size);
  if (size > 0) return pool;
  const auto lock = lock_runtime();
  static auto& shared = *new std::weak_ptr<OwnPool>();  // A model may open as the process exits.
  if (auto known = shared.lock(); known && known->size() == pool->size()) return known;
  shared = pool;
  return pool;
}

OwnPool::Crew& OwnPool::crew() {
  Crew* known = crew_.load();
  if (known->born == forks) return *known;
  auto fresh = std::make_unique<Crew>(size_);
  return crew_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void OwnPool::launch(int threads, FunctionRef<void(int)> body) {
  std::array<Worker*, Team::kMaxSize> helpers;
  int count = 0;
  for (Worker& worker : crew().workers) {
    if (count >= threads - 1) break;
    if (worker.offer(body, count + 1)) helpers[count++] = &worker;
  }
  body(0);
  for (int i = 0; i < count; ++i) helpers[i]->dismiss();
}

}  // namespace strop::engine
