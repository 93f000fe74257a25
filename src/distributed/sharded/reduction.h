#pragma once

#include "distributed/member.h"

namespace strop::distributed {

/// The memory of one slice's gradient, which is kept from one step to the next: clearing fresh
/// pages costs more than filling them. A general cache would have dropped it by the time it is
/// wanted.
class GradientMemory {
 public:
  /// Shaped as the slice. It has other memory if the last one is still in use.
  at::Tensor take(const at::Tensor& slice);

 private:
  struct Block;
  std::shared_ptr<Block> block_;
};

/// Adds the mean of the ranks' whole gradients to the slices' gradients.
///
/// Each rank first gets its part from the others of its replica, straight from where autograd left
/// it: a reduce-scatter. If there are more replicas, those that have the same slice then all-reduce
/// it. Each sums one piece and hands that out, so that all get the very same bits.
class Reduction {
 public:
  struct Item {
    Member* member;
    std::vector<bool> senders;  ///< By rank. All ranks must agree on these.
    GradientMemory* memory;     ///< May be null.
  };

  /// Takes the unsent gradients for which this rank is a sender.
  Reduction(Group& group, std::vector<Item> items);
  /// Waits for the stage that is under way, and starts the next. A parameter that turns out to have
  /// a gradient on no rank gets none.
  void advance();
  bool is_done() const { return stage_ == Stage::done; }
  /// From now on, `advance` only waits.
  void discard() { counts_ = false; }

 private:
  enum class Stage : uint8_t { within_replica, summing_pieces, sharing_pieces, done };

  at::Tensor new_mean(size_t item) const;
  void sum_within_replica();
  void send_pieces();
  void share_pieces();
  at::Tensor piece(size_t item, int rank) const;
  void start(const std::vector<Message>& messages);

  Group& group_;
  std::vector<Item> items_;
  Stage stage_ = Stage::within_replica;
  bool counts_ = true;
  at::Tensor present_;  // By rank and item: whether what was sent is a gradient, or just zeros.
  std::vector<std::vector<at::Tensor>> terms_;  // By item: what the current stage will add up.
  std::vector<at::Tensor> means_;               // By item; undefined if there is no gradient.
  Exchange exchange_;
};

}  // namespace strop::distributed
