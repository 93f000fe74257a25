#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace strop {

/// A buffer that is needed from one step to another, both included.
struct Lifetime {
  int64_t bytes;
  size_t first;
  size_t last;
};

struct ArenaLayout {
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
};

/// Gives aligned offsets such that buffers overlap only if their lifetimes do not. The lifetimes
/// are in the order of their first steps.
ArenaLayout lay_out_arena(std::span<const Lifetime> lifetimes);

}  // namespace strop
