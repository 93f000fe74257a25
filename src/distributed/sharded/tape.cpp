#include "distributed/sharded/tape.h"

namespace strop::distributed {

void Tape::record(const std::vector<int>& units) {
  // Nothing tells when a graph has gone, so the oldest stretches go. A pass through one raises.
  constexpr size_t kMostStretches = 1 << 18;
  const Moment now = Moment::now();
  std::deque<Start>& starts = starts_[now.thread];
  if (!starts.empty() && starts.back().sequence == now.sequence) starts.pop_back();
  starts.push_back({now.sequence, length()});
  stretches_.push_back(&*sets_.insert(units).first);
  if (stretches_.size() > kMostStretches) {
    stretches_.pop_front();
    ++forgotten_;
  }
  while (starts.front().stretch < forgotten_) starts.pop_front();
}

void Tape::extend(int64_t length) {
  while (this->length() < length) record({});
}

int64_t Tape::stretch_at(Moment moment) const {
  const auto found = starts_.find(moment.thread);
  if (found == starts_.end()) return kNoStretch;
  const auto after = std::ranges::upper_bound(found->second, moment.sequence, {}, &Start::sequence);
  return after == found->second.begin() ? kNoStretch : std::prev(after)->stretch;
}

const std::vector<int>& Tape::units_in(int64_t stretch) const {
  static const std::vector<int> kNone;
  const int64_t index = stretch - forgotten_;
  return index >= 0 && index < std::ssize(stretches_) ? *stretches_[index] : kNone;
}

}  // namespace strop::distributed
