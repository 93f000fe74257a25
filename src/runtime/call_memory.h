#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "ops/planning.h"

namespace strop {

/// One argument of a call. Whatever is opaque stays with the call's memory, and leaves this empty.
struct Actual {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  Number number;
  /// For a source of derived weights: a number that changes whenever its elements may have. Zero
  /// means that nobody can tell.
  uint64_t stamp = 0;
};

inline bool is_contiguous_vector(const Actual& actual) {
  return actual.sizes.size() == 1 && (actual.sizes[0] <= 1 || actual.strides[0] == 1);
}

/// Something that the call's memory holds, by the number of its buffer. The inputs have the first
/// numbers.
struct Held {
  bool opaque;
  /// A view of the buffer. For an opaque value, only `address.buffer` is set; a ragged one is all
  /// that was allocated.
  Tensor tensor;
};

class ForeignOp;

/// A foreign node, for one set of sizes. The inputs are in the order of `Node::inputs`.
struct ForeignCall {
  const Node* node;
  const ForeignOp* op;
  std::vector<Held> inputs;
  std::vector<Held> results;
};

/// The room to give a KV cache. The slack spreads the cost of moving it over many tokens.
constexpr int64_t cache_capacity(int64_t bytes) {
  return bytes + std::max<int64_t>(bytes / 4, 64 << 10);
}

/// Owns, for one call, everything that outlives it or that a foreign op can see.
class CallMemory {
 public:
  virtual ~CallMemory() = default;
  /// Room for `bytes`, aligned for any element, to be held as `buffer`.
  virtual std::byte* allocate(int buffer, int64_t bytes) = 0;
  virtual void release(int buffer) = 0;
  /// The same for a KV cache, which is likely to be extended by a later call.
  virtual std::byte* allocate_cache(int buffer, int64_t bytes) { return allocate(buffer, bytes); }
  /// Holds as `buffer` the `kept` bytes of the input `past`, and as many after them as make
  /// `bytes`, if those are spare and nobody could tell that the memory is shared. Otherwise null.
  virtual std::byte* extend_cache(int /*buffer*/, int /*past*/, int64_t /*kept*/,
                                  int64_t /*bytes*/) {
    return nullptr;
  }
  /// The next number of its generator.
  virtual uint64_t draw_seed() { fail("random numbers need libtorch"); }
  /// How far products of float32 may round.
  virtual kernels::Arithmetic float32_products() const { return kernels::Arithmetic::highest; }
};

/// The way to run one foreign node. It is shared by all calls and threads.
class ForeignOp {
 public:
  virtual ~ForeignOp() = default;
  /// Leaves each result with the call's memory, in the layout that `call` asks for, and writes its
  /// address to `buffers`. Sets the symbols that the node binds.
  virtual void run(const ForeignCall& call, CallMemory& memory, std::span<std::byte*> buffers,
                   std::span<Number> symbols) const = 0;
};

/// Throws if the node cannot be run.
using ForeignOps = std::function<std::unique_ptr<const ForeignOp>(const Node&)>;

}  // namespace strop
