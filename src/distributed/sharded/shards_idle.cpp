// The part of `Shards` that lets a rank without batches serve the others.
#include "distributed/sharded/shards.h"

namespace strop::distributed {

void Shards::stand_in(const Request& request) {
  const Unobserved unobserved;
  switch (request.kind) {
    case Request::Kind::gather:
      holdings_.at(request.unit).is_current = false;
      fetch(request.unit);
      return free(request.unit);
    case Request::Kind::freshness: agree_on_freshness(request.unit, true); return;
    case Request::Kind::pass:
      idle_passes_.resize(request.depth);
      idle_passes_.push_back(begin_pass(request.depth == 0, request.sends, true, ""));
      if (!request.sends) end_pass(false);  // The others make no exchange at its end.
      return;
    case Request::Kind::gradients: return reduce(request.unit, idle_passes_.at(request.depth));
    default: return end_pass(true);
  }
}

/// The ranks have made different calls, so what they have learnt from them goes.
void Shards::rejoin(int /*last*/, bool /*has_trained*/) {
  const Unobserved unobserved;
  for (int unit = 0; unit < std::ssize(holdings_); ++unit) {
    free(unit);
    holdings_[unit].is_current = false;
    holdings_[unit].successor = -1;
  }
  previous_ = last_ = prefetched_ = -1;
  idle_passes_.clear();
  tape_.extend(std::ranges::max(group_->tell("the end of join()", tape_.length())));
}

}  // namespace strop::distributed
