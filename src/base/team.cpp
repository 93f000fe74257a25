#include "base/team.h"

#include <array>
#include <atomic>
#include <exception>
#include <thread>
#include <utility>

#include "base/memory.h"

namespace strop {
namespace {

/// Waits for `ready`, giving the core away once the wait is long enough to suggest that the thread
/// it waits for has none.
template <class Ready>
void spin_until(const Ready& ready) {
  constexpr int kPatience = 2000;
  for (int spins = 0; !ready();) {
    if (spins >= kPatience) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

int64_t share_start(int64_t tasks, int64_t members, int64_t member) {
  return (tasks * member + members - 1) / members;
}

}  // namespace

/// Where the leader posts loops. It never waits for a member that has not joined the current loop,
/// so a member without a core slows nothing down.
class Team::Board {
 public:
  Board(std::byte* scratch, int64_t stride) : scratch_(scratch), stride_(stride) {}

  void lead(int64_t tasks, int members, const Body& body) {
    body_ = &body;
    tasks_ = tasks;
    for (int i = 0; i < members; ++i)
      shares_[i].next.store(share_start(tasks, members, i), std::memory_order_relaxed);
    const int64_t closed = epoch_.load(std::memory_order_relaxed) + kEpochStep;
    epoch_.store(closed + members);
    work(0, members);
    epoch_.store(closed);
    spin_until([&] { return busy_.load() == 0; });
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false);
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
  }

  void serve(int member) {
    for (int64_t seen = 0;;) {
      const int64_t last = seen;
      spin_until([&] { return (seen = epoch_.load(std::memory_order_acquire)) != last; });
      if (seen == kDismissed) return;
      const auto members = static_cast<int>(seen % kEpochStep);
      if (member >= members) continue;
      busy_.fetch_add(1);
      if (epoch_.load() == seen) work(member, members);
      busy_.fetch_sub(1);
    }
  }

  /// Between loops.
  void swap_scratch(std::byte*& scratch, int64_t& stride) {
    std::swap(scratch_, scratch);
    std::swap(stride_, stride);
  }

  void dismiss() { epoch_.store(kDismissed); }

 private:
  static constexpr int64_t kDismissed = -1;
  static constexpr int64_t kEpochStep = kMaxSize + 1;

  void work(int member, int members) noexcept {
    Team alone(scratch_ + member * stride_);
    alone.index_ = member;
    try {
      for (int i = 0; i < members; ++i) {
        const int owner = (member + i) % members;
        const int64_t end = share_start(tasks_, members, owner + 1);
        std::atomic<int64_t>& next = shares_[owner].next;
        while (next.load(std::memory_order_relaxed) < end) {
          const int64_t task = next.fetch_add(1, std::memory_order_relaxed);
          if (task < end) (*body_)(task, alone);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  struct alignas(kAlignment) Share {
    std::atomic<int64_t> next;
  };

  // The loops so far, in steps, plus the members of the one that is open.
  alignas(kAlignment) std::atomic<int64_t> epoch_{0};
  std::atomic<int> busy_{0};
  std::atomic<bool> failed_{false};
  const Body* body_ = nullptr;
  int64_t tasks_ = 0;
  std::byte* scratch_;
  int64_t stride_;
  std::exception_ptr error_;
  std::array<Share, kMaxSize> shares_;
};

void Team::gather(ThreadPool& pool, int size, std::byte* scratch, int64_t stride,
                  FunctionRef<void(const Team&)> work) {
  Team team(scratch);
  if (size <= 1) return work(team);
  team.size_ = std::min(size, kMaxSize);
  Board board(scratch, stride);
  team.board_ = &board;
  std::exception_ptr error;
  pool.launch(team.size_, [&](int member) {
    if (member > 0) return board.serve(member);
    try {
      work(team);
    } catch (...) {
      error = std::current_exception();
    }
    board.dismiss();
  });
  if (error) std::rethrow_exception(error);
}

void Team::with_scratch(std::byte* scratch, int64_t stride,
                        FunctionRef<void(const Team&)> work) const {
  Team team = *this;
  team.scratch_ = scratch;
  if (board_ == nullptr) return work(team);
  board_->swap_scratch(scratch, stride);
  try {
    work(team);
  } catch (...) {
    board_->swap_scratch(scratch, stride);
    throw;
  }
  board_->swap_scratch(scratch, stride);
}

Team Team::rehearsing(int size, std::byte* scratch, int& owner) {
  Team team(scratch);
  team.size_ = size;
  team.owner_ = &owner;
  return team;
}

void Team::parallel_for(int64_t tasks, int64_t members, Body body) const {
  members = std::min({members, tasks, int64_t{size_}});
  if (board_ != nullptr && members > 1) return board_->lead(tasks, static_cast<int>(members), body);
  const Team alone(scratch_);
  for (int64_t task = 0; task < tasks; ++task) {
    if (owner_ != nullptr) *owner_ = static_cast<int>(task * members / tasks);
    body(task, alone);
  }
}

}  // namespace strop
