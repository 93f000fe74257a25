#pragma once

#include <deque>
#include <map>
#include <set>

#include "distributed/internals.h"

namespace strop::distributed {

/// Remembers which units were gathered when each autograd node was made, because the node needs
/// them again when it runs. Time is cut into stretches, which all ranks number alike.
class Tape {
 public:
  static constexpr int64_t kNoStretch = -1;

  /// From now on, these units are gathered.
  void record(const std::vector<int>& units);
  /// `kNoStretch` if it is older than all that are remembered.
  int64_t stretch_at(Moment moment) const;
  /// None for a stretch that is not remembered. The result lives as long as the tape.
  const std::vector<int>& units_in(int64_t stretch) const;

  /// How many stretches there have been.
  int64_t length() const { return forgotten_ + std::ssize(stretches_); }
  /// Adds stretches without units, up to the length of another rank's tape.
  void extend(int64_t length);

 private:
  struct Start {
    uint64_t sequence;
    int64_t stretch;
  };

  std::set<std::vector<int>> sets_;
  std::deque<const std::vector<int>*> stretches_;
  int64_t forgotten_ = 0;
  std::map<uint64_t, std::deque<Start>> starts_;  // By thread.
};

}  // namespace strop::distributed
