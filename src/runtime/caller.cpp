#include "runtime/caller.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "runtime/lock.h"

namespace strop {
namespace {

/// A caller that is between two short calls still needs its core: a thread that was woken there
/// would go on spinning after the call. So callers count for this long after they were seen.
constexpr std::chrono::milliseconds kCallersRemembered{2};

struct Crowd {
  const ThreadPool* pool;
  int running = 0;
  int most = 0;  // That ran at once, lately.
  std::chrono::steady_clock::time_point forget_at;
};

/// Never destroyed, because other threads may still be running while the process exits.
std::vector<Crowd>& crowds() {
  static auto* all = new std::vector<Crowd>();
  return *all;
}

// A child has none of the other callers.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handler does not run now.
[[maybe_unused]] const int kForgetsCrowds =
    pthread_atfork(nullptr, nullptr, [] { crowds().clear(); });

}  // namespace

Caller::Caller(const ThreadPool& pool) {
  const int size = pool.size();
  if (size <= 1) return;
  const auto now = std::chrono::steady_clock::now();
  const auto lock = lock_runtime();
  std::vector<Crowd>& all = crowds();
  std::erase_if(all, [&](const Crowd& each) { return each.running == 0 && each.forget_at < now; });
  auto crowd = std::ranges::find(all, &pool, &Crowd::pool);
  if (crowd == all.end()) crowd = all.insert(crowd, {&pool});
  if (++crowd->running >= crowd->most || crowd->forget_at < now) {
    crowd->most = crowd->running;
    crowd->forget_at = now + kCallersRemembered;
  }
  pool_ = &pool;
  threads_ = std::clamp(size / crowd->most, 1, Team::kMaxSize);
}

Caller::~Caller() {
  if (pool_ == nullptr) return;
  const auto lock = lock_runtime();
  const auto crowd = std::ranges::find(crowds(), pool_, &Crowd::pool);
  if (crowd != crowds().end() && crowd->running > 0) --crowd->running;
}

}  // namespace strop
