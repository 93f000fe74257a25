#pragma once

#include <Python.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace strop {

/// Lets go of the GIL for a call of the engine.
///
/// A thread that finds the GIL taken sleeps, and waking it takes longer than a small model's call.
/// So while another caller is on its way from one call to the next, this one waits awake.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) { caller_has_it_.store(false); }
  ~WithoutGil() {
    if (caller_has_it_.exchange(true)) wait_for_caller();
    PyEval_RestoreThread(state_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  static void wait_for_caller() {
    constexpr std::chrono::microseconds kPatience{100};
    const auto until = std::chrono::steady_clock::now() + kPatience;
    while (caller_has_it_.exchange(true) && std::chrono::steady_clock::now() < until)
      std::this_thread::yield();
  }

  static inline std::atomic<bool> caller_has_it_{false};  // Only a hint.
  PyThreadState* state_;
};

}  // namespace strop
