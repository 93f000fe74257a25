#pragma once

#include <cstddef>
#include <cstdint>

namespace strop {

/// Memory for results, which is used again once its owner has let go of it. Safe from many threads.
///
/// A freed block is kept until twice as many bytes as are kept have been asked for without it, and
/// no more than a sixteenth of the machine's memory is ever kept.
class BlockCache {
 public:
  /// Smaller blocks are better left to the C library.
  static constexpr int64_t kSmallest = 16 << 10;

  /// Aligned, and up to an eighth larger than asked.
  static std::byte* take(int64_t bytes);
  static void give_back(std::byte* data);
  static int64_t kept_bytes();
};

}  // namespace strop
