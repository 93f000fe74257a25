#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/function_ref.h"

namespace strop {

/// Lends threads. Inside a torch process this is torch's own pool.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;
  virtual int size() const = 0;
  /// Runs `body(i)` on up to `threads` threads at once, `body(0)` on the caller's, and waits for
  /// all of them. `body` does not throw.
  virtual void launch(int threads, FunctionRef<void(int)> body) = 0;
};

/// The threads that work on one call, each with scratch memory of its own.
///
/// A team is borrowed from the pool once for a whole run of kernels, and its members spin between
/// loops, so that a parallel loop costs a few cache misses where a pool's barrier costs a syscall.
class Team {
 public:
  static constexpr int kMaxSize = 256;

  /// The calling thread alone.
  explicit Team(std::byte* scratch = nullptr) : scratch_(scratch) {}

  /// Calls `work` with a team of `size`. Member i owns `stride` bytes from `scratch + i * stride`.
  static void gather(ThreadPool& pool, int size, std::byte* scratch, int64_t stride,
                     FunctionRef<void(const Team&)> work);

  /// Calls `work` with the same threads and other scratch. Only the leader may.
  void with_scratch(std::byte* scratch, int64_t stride, FunctionRef<void(const Team&)> work) const;

  int size() const { return size_; }
  /// In a loop's body, which of the loop's members this is.
  int index() const { return index_; }

  /// The calling member's scratch. A loop's body overwrites it.
  template <class T>
  T* scratch() const {
    return reinterpret_cast<T*>(scratch_);
  }

  /// How many members a job of `cycles` is worth waking.
  int64_t worth(double cycles) const {
    constexpr double kCyclesPerMember = 3000;
    return static_cast<int64_t>(std::clamp<double>(cycles / kCyclesPerMember, 1, size_));
  }

  /// How many tasks to make of a job that `members` share, where cutting it up costs little. With
  /// several each, a member whose core is slow or busy holds the others up by only one of them.
  static int64_t tasks_for(int64_t members, double cycles) {
    constexpr double kCyclesPerTask = 12'000;
    const double each = cycles / static_cast<double>(members) / kCyclesPerTask;
    return members == 1 ? 1 : members * static_cast<int64_t>(std::clamp(each, 1.0, 8.0));
  }

  using Body = FunctionRef<void(int64_t, const Team&)>;

  /// Calls `body(task, member)` for each task, where `member` is a team of one. Tasks are dealt to
  /// the first `members` in contiguous shares, the same on every call, and those that are idle take
  /// over what others have left. The rest of the team takes no part.
  void parallel_for(int64_t tasks, int64_t members, Body body) const;
  void parallel_for(int64_t tasks, Body body) const { parallel_for(tasks, size_, body); }

  /// Covers [0, count) with calls of `body(begin, end, member)`; `cycles` is the cost of one item.
  template <class Range>
  void split(int64_t count, double cycles, const Range& body) const {
    if (count == 0) return;
    const double all = cycles * static_cast<double>(count);
    const int64_t members = std::min(count, worth(all));
    if (members == 1) return body(int64_t{0}, count, Team(scratch_));
    const int64_t tasks = std::min(count, tasks_for(members, all));
    parallel_for(tasks, members, [&](int64_t task, const Team& member) {
      body(count * task / tasks, count * (task + 1) / tasks, member);
    });
  }

  /// A team with no threads, for counting how work is divided. The caller runs every task, after
  /// it has set `owner` to the member that the task is dealt to.
  static Team rehearsing(int size, std::byte* scratch, int& owner);

 private:
  class Board;

  std::byte* scratch_;
  Board* board_ = nullptr;
  int* owner_ = nullptr;
  int size_ = 1;
  int index_ = 0;
};

}  // namespace strop
