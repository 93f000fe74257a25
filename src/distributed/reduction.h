#pragma once

#include "distributed/member.h"

namespace strop::distributed {

/// Sends each rank its part of some whole gradients, straight from where autograd left them, and
/// adds the mean to the slices' gradients.
class Reduction {
 public:
  struct Item {
    Member* member;
    std::vector<bool> senders;  ///< By rank. All ranks must agree on these.
  };

  /// Takes the unsent gradients for which this rank is a sender.
  Reduction(Group& group, std::vector<Item> items);
  /// A parameter that turns out to have a gradient on no rank gets none. Unless it `counts`, this
  /// only waits.
  void finish(bool counts);

 private:
  Group& group_;
  std::vector<Item> items_;
  at::Tensor present_;  // By rank and item: whether what was sent is a gradient, or just zeros.
  std::vector<at::Tensor> own_;
  std::vector<std::vector<at::Tensor>> received_;
  Exchange exchange_;
};

}  // namespace strop::distributed
