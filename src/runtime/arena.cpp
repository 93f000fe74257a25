#include "runtime/arena.h"

#include <algorithm>

#include "base/error.h"
#include "base/layout.h"
#include "base/memory.h"

namespace strop {

ArenaLayout lay_out_arena(std::span<const Lifetime> lifetimes) {
  struct Block {
    int64_t begin;
    int64_t end;
    size_t last;
  };
  std::vector<Block> live;  // By address.
  ArenaLayout layout;
  for (const Lifetime& lifetime : lifetimes) {
    std::erase_if(live, [&](const Block& block) { return block.last < lifetime.first; });
    // The lowest gap that fits: reusing the same addresses keeps them in cache.
    const int64_t bytes = round_up(lifetime.bytes, kAlignment);
    int64_t begin = 0;
    auto next = live.begin();
    for (; next != live.end() && next->begin - begin < bytes; ++next) begin = next->end;
    live.insert(next, {begin, begin + bytes, lifetime.last});
    require(begin < 256 * kMaxElements, "the intermediates are too large");
    layout.offsets.push_back(begin);
    layout.bytes = std::max(layout.bytes, begin + bytes);
  }
  return layout;
}

}  // namespace strop
