// The ranks' random state, as a checkpoint's "strop.random" has it. Torch's generator for the CPU
// is read and set here. The other generators are Python's, and pass through as a JSON object.
#pragma once

#include <optional>
#include <string>

#include "distributed/ranks/group.h"

namespace strop::distributed {

inline constexpr const char* kRandomKey = "strop.random";

/// Of all the ranks, which must all call this.
std::string describe_random_state(Group& group, const std::string& others = "{}");

/// What one rank resumes from.
class RandomState {
 public:
  /// Throws if the text is not valid.
  RandomState(const std::string& text, int rank);

  void restore() const;

  std::string others;
  /// A rank that the saving run did not have draws as the others did, if they all drew alike.
  /// Otherwise it gets this seed, for every generator.
  std::optional<uint32_t> new_seed;

 private:
  at::Tensor bytes_;
};

}  // namespace strop::distributed
