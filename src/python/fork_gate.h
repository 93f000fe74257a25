#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace strop {

/// Keeps runs of the engine and a fork apart. An instance stands for one run, without the GIL.
///
/// A run may hold locks that are not Strop's: those of torch's random generator and copy-on-write
/// storages, of the libraries behind foreign ops, and of static initialisers. A child would have no
/// thread to let go of them.
class ForkGate {
 public:
  ForkGate() {
    if (depth_++ > 0) return;  // A foreign op has called another model.
    for (++running_; is_closed(); ++running_) {
      --running_;
      while (is_closed()) std::this_thread::sleep_for(kNap);
    }
  }
  ~ForkGate() {
    if (--depth_ == 0) --running_;
  }
  ForkGate(const ForkGate&) = delete;
  ForkGate& operator=(const ForkGate&) = delete;

  /// Waits for the runs of other threads, and holds up new ones. One thread closes it at a time.
  /// The wait is bounded, because a foreign op may be waiting for the thread that forks.
  static void close() {
    constexpr std::chrono::seconds kPatience{5};
    const auto until = std::chrono::steady_clock::now() + kPatience;
    forker_ = std::this_thread::get_id();
    while (running_ > own_runs() && std::chrono::steady_clock::now() < until)
      std::this_thread::sleep_for(kNap);
  }

  static void open() { forker_ = std::thread::id(); }

  static void open_in_child() {
    running_ = own_runs();
    open();
  }

 private:
  static constexpr std::chrono::microseconds kNap{100};

  static int own_runs() { return depth_ > 0 ? 1 : 0; }

  static bool is_closed() {
    const std::thread::id forker = forker_;
    return forker != std::thread::id() && forker != std::this_thread::get_id();
  }

  static inline std::atomic<int> running_{0};
  static inline std::atomic<std::thread::id> forker_;
  static inline thread_local int depth_ = 0;
};

}  // namespace strop
