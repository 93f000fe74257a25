#pragma once

#include <deque>

#include "distributed/member.h"

namespace strop::distributed {

/// A unit's parameters of one type, in one padded buffer of which each rank of a replica keeps an
/// equal part.
class Flat {
 public:
  Flat(Group& group, const std::vector<const Parameter*>& parameters, c10::Device device);
  Flat(const Flat&) = delete;
  Flat& operator=(const Flat&) = delete;

  std::deque<Member>& members() { return members_; }

  /// Always into the same storage, because autograd has saved views of it.
  void start_gather();
  void finish_gather() { gather_.wait(); }
  /// Whether this rank's part of the gathered buffer still equals its slices.
  bool is_as_sent() const;
  /// Gives the buffer's memory to the next gather, of whichever unit.
  void free();
  bool has_view(const at::Tensor& tensor) const;

 private:
  Flat(Group& group, const std::vector<const Parameter*>& parameters, c10::Device device,
       const Dims& offsets);

  at::Tensor part(int shard) const;

  Group& group_;
  at::Tensor shard_;
  Refillable gathered_;
  std::deque<Member> members_;
  Exchange gather_;
};

/// Sets this rank's slices from rank 0's whole tensors, which are contiguous.
void scatter(Group& group, const std::string& what, const std::vector<Member*>& members,
             const std::vector<at::Tensor>& wholes);
/// New tensors, of the parameters' own types.
std::vector<at::Tensor> gather(Group& group, const std::string& what,
                               const std::vector<Member*>& members);

}  // namespace strop::distributed
