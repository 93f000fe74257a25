// Puts together, and takes apart, tensors that are sliced as some parameter is.
#pragma once

#include "base/layout.h"
#include "distributed/ranks/group.h"

namespace strop::distributed {

/// This rank's part of a tensor. Another rank has the same elements, or none of them.
struct Portion {
  static constexpr int kEveryRank = -1;

  at::Tensor slice;
  int64_t begin;
  Dims sizes;  ///< Of the whole.
  int holder;  ///< The rank that has the whole, or is to get it.
};

/// Undefined for the portions that this rank is not a holder of.
std::vector<at::Tensor> gather_wholes(Group& group, const std::string& what,
                                      const std::vector<Portion>& portions);
/// Overwrites the slices, which must be contiguous. Each portion has one holder.
void scatter_wholes(Group& group, const std::string& what, const std::vector<Portion>& portions,
                    const std::vector<at::Tensor>& wholes);

}  // namespace strop::distributed
