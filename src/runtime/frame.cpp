#include "runtime/frame.h"

#include <algorithm>

#include "runtime/lock.h"

namespace strop {
namespace {

/// Never destroyed, because other threads may still be running while the process exits.
std::vector<std::unique_ptr<Frame>>& pool() {
  static auto* frames = new std::vector<std::unique_ptr<Frame>>();
  return *frames;
}

}  // namespace

Frame::Lease Frame::take(int64_t bytes) {
  Lease frame;
  if (const auto lock = lock_runtime(); !pool().empty()) {
    frame.reset(pool().back().release());
    pool().pop_back();
  }
  if (!frame) frame.reset(new Frame());
  frame->fit(bytes);
  return frame;
}

void Frame::Return::operator()(Frame* frame) const {
  frame->owners.clear();
  const auto lock = lock_runtime();
  pool().emplace_back(frame);
}

int64_t Frame::pooled_bytes() {
  const auto lock = lock_runtime();
  int64_t total = 0;
  for (const auto& frame : pool()) total += frame->memory_.size();
  return total;
}

void Frame::fit(int64_t bytes) {
  // One huge call does not hold on to its memory for ever.
  constexpr int kCallsToForget = 256;
  constexpr int64_t kAlwaysKept = 16 << 20;
  recent_peak_ = std::max(recent_peak_, bytes);
  bool resize = bytes > memory_.size() || memory_.data() == nullptr;
  const int64_t wanted = recent_peak_;
  if (++recent_calls_ == kCallsToForget) {
    resize = resize || memory_.size() > std::max(4 * recent_peak_, kAlwaysKept);
    recent_calls_ = 0;
    recent_peak_ = 0;
  }
  if (!resize) return;
  memory_ = Memory();
  // The slack spares a sequence that grows call by call from moving every time.
  memory_ = Memory(wanted + wanted / 8);
}

}  // namespace strop
