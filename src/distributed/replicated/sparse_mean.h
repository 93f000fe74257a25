#pragma once

#include "distributed/data_parallel.h"

namespace strop::distributed {

/// Makes each parameter's `.grad` the mean of the ranks', sparse and coalesced. Only the rows that
/// they have are sent. A rank may have no gradient, but none has a dense one.
void average_sparse_gradients(Group& group, const std::vector<const Parameter*>& parameters);

}  // namespace strop::distributed
