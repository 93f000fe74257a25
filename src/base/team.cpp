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

}  // namespace

/// Where the leader posts loops. It never waits for a member that has not joined the current loop,
/// so a member without a core slows nothing down.
class Team::Board {
 public:
  using Body = FunctionRef<void(int64_t, const Team&)>;

  Board(int size, std::byte* scratch, int64_t stride)
      : size_(size), scratch_(scratch), stride_(stride) {}

  void lead(int64_t tasks, const Body& body) {
    body_ = &body;
    tasks_ = tasks;
    for (int i = 0; i < size_; ++i) shares_[i].next.store(start(i), std::memory_order_relaxed);
    epoch_.fetch_add(1);
    work(0);
    epoch_.fetch_add(1);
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
      if (seen % 2 == 0) continue;
      busy_.fetch_add(1);
      if (epoch_.load() == seen) work(member);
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

  int64_t start(int member) const { return (tasks_ * member + size_ - 1) / size_; }

  void work(int member) noexcept {
    const Team alone(scratch_ + member * stride_);
    try {
      for (int i = 0; i < size_; ++i) {
        const int owner = (member + i) % size_;
        const int64_t end = start(owner + 1);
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

  alignas(kAlignment) std::atomic<int64_t> epoch_{0};  // Odd while a loop is open.
  std::atomic<int> busy_{0};
  std::atomic<bool> failed_{false};
  const Body* body_ = nullptr;
  int64_t tasks_ = 0;
  int size_;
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
  Board board(team.size_, scratch, stride);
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

void Team::parallel_for(int64_t tasks, FunctionRef<void(int64_t, const Team&)> body) const {
  if (board_ != nullptr && tasks > 1) return board_->lead(tasks, body);
  const Team alone(scratch_);
  for (int64_t task = 0; task < tasks; ++task) body(task, alone);
}

}  // namespace strop
