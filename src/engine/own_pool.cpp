#include "engine/own_pool.h"

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "base/memory.h"

namespace strop::engine {
namespace {

std::atomic<int> forks{0};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handler does not run now.
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { ++forks; });

int usable_processors() {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof(set), &set) == 0
             ? CPU_COUNT(&set)
             : static_cast<int>(std::thread::hardware_concurrency());
}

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

OwnPool::OwnPool(int size) : forks_(forks) {
  for (int i = std::min(size > 0 ? size : usable_processors(), Team::kMaxSize); i > 1; --i)
    workers_.push_back(std::make_unique<Worker>());
}

OwnPool::~OwnPool() {
  if (forks == forks_) return;
  // A child has none of the threads to join.
  for (auto& worker : workers_) [[maybe_unused]]
    const Worker* leaked = worker.release();
}

int OwnPool::size() const { return forks == forks_ ? static_cast<int>(workers_.size()) + 1 : 1; }

void OwnPool::launch(int threads, FunctionRef<void(int)> body) {
  std::array<Worker*, Team::kMaxSize> helpers;
  int count = 0;
  for (int i = 0; i < size() - 1 && count < threads - 1; ++i) {
    if (workers_[i]->offer(body, count + 1)) helpers[count++] = workers_[i].get();
  }
  body(0);
  for (int i = 0; i < count; ++i) helpers[i]->dismiss();
}

}  // namespace strop::engine
