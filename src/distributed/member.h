#pragma once

#include "base/layout.h"
#include "distributed/data_parallel.h"

namespace strop::distributed {

/// Some of a tensor's elements, in row-major order.
struct Range {
  int64_t begin = 0;
  int64_t count = 0;

  at::Tensor of(const at::Tensor& tensor) const { return tensor.view(-1).narrow(0, begin, count); }
};

/// One sharded parameter. It stays the same tensor, and shows one of three things: this rank's
/// slice, the gathered buffer during its unit's calls, or a whole copy while it is pinned.
///
/// Each has its own node in autograd, so a gradient is always shaped as what was shown.
class Member {
 public:
  /// It starts at `offset` in the flat buffer `gathered`, of which `shard` is this rank's part.
  Member(const Parameter& parameter, int64_t offset, int rank, const at::Tensor& shard,
         const at::Tensor& gathered);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  const std::string& name() const { return name_; }
  const Dims& sizes() const { return sizes_; }
  int64_t count() const { return whole_.numel(); }
  c10::ScalarType compute_dtype() const { return whole_.scalar_type(); }
  Range range_of(int rank) const;
  const Range& own() const { return own_; }
  /// It has as many dimensions as the parameter, and at least one. All but the last are 1.
  const at::Tensor& slice() const { return slice_; }
  bool shows_slice() const { return face_ == Face::slice; }
  int pins() const { return pins_; }
  bool is_pinned() const { return pins_ > 0; }

  /// Makes the parameter show its slice, and gives whole gradients to `take`.
  void adopt(const std::weak_ptr<DataParallel>& owner, const Sink::Take& take);
  /// Takes over what was assigned to the parameter's `.data`.
  void absorb();
  void set_in_use(bool is_in_use);
  /// Copies to the slice what the unit's call has written to the gathered parameter.
  void keep_writes();
  /// `whole` is needed for the first pin only.
  void pin(const at::Tensor& whole);
  void unpin();
  /// What it shows while it is pinned, and the user may have replaced.
  at::Tensor pinned() const;

  // Gradients.

  bool will_get_gradient() const { return whole_sink_.will_run(); }
  bool is_captured() const { return slice_sink_.is_captured(); }
  bool has_unsent() const { return unsent_.defined(); }
  void add_unsent(const at::Tensor& gradient);
  /// Contiguous, or undefined.
  at::Tensor take_unsent();
  /// To `.grad`, which may become this very tensor.
  void add_gradient(const at::Tensor& slice);
  void run_hooks_if_added();

  /// Unsent gradients wait for a later pass. `.grad` stands for them, so that clearing it, as
  /// `zero_grad` does, throws them away.
  void hold_back();
  void drop_if_cleared();
  bool holds_back() const { return token_.defined(); }
  void stop_holding_back() { token_.reset(); }

 private:
  enum class Face : uint8_t { slice, gathered, pinned };

  void turn();
  at::Tensor& gradient();

  std::string name_;
  at::Tensor tensor_;
  Dims sizes_;
  int64_t offset_;
  int64_t part_;
  Range own_;
  at::Tensor slice_;
  at::Tensor whole_;
  at::Tensor pinned_;
  Sink slice_sink_;
  Sink whole_sink_;
  Sink pinned_sink_;

  Face face_ = Face::slice;
  bool is_in_use_ = false;
  int pins_ = 0;

  at::Tensor hidden_gradient_;  // The slice's, while the gathered buffer is shown.
  at::Tensor unsent_;           // Whole.
  at::Tensor token_;
  int64_t token_version_ = 0;
  bool was_added_ = false;
};

}  // namespace strop::distributed
