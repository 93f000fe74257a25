#pragma once

#include <optional>
#include <vector>

#include "kernels/map.h"
#include "kernels/matrix.h"
#include "ops/planning.h"

namespace strop {

/// Elementwise functions applied one after another: the body of a "map" node, or an epilogue.
struct Chain {
  /// In an epilogue the first is null: it stands for the node's own raw result.
  std::vector<Value*> inputs;
  std::vector<kernels::Map::Call> calls;

  /// The chain of a "map" node or of a single function's node; nothing for any other node.
  static std::optional<Chain> of(const Node& node);
  static Chain from_argument(const Argument& argument);
  Argument to_argument() const;

  /// This chain, computing its input `value` with `inner`; nothing if that would be too long.
  /// A chain with no calls gives its first input.
  std::optional<Chain> inlining(const Value* value, const Chain& inner) const;

  kernels::Map compile() const;
};

/// The input of the node that makes `value`, if all that it does is cast; otherwise null.
Value* only_cast_of(const Value* value);

/// A chain that is applied to each part of a result as a kernel finishes it.
class Epilogue {
 public:
  /// `chain` may be none. The kernel sees `out`, with its dimensions in `order`, as a matrix whose
  /// columns are the last of them.
  Epilogue(Planning& planning, const Argument& chain, const Tensor& out, const Dims& order);

  /// Where the kernel writes, in float32: `out` itself, unless that is in half precision.
  const Tensor& raw() const { return raw_; }
  void apply(const Call& call, const kernels::Rectangle& area) const;
  /// The same for a raw result that lies elsewhere. If `out` has no address, that is overwritten.
  void apply(const Call& call, const kernels::Rectangle& area, kernels::Block raw) const;
  double cycles() const { return map_ ? map_->cycles() : 0; }

 private:
  struct Operand {
    Address address;
    int64_t size;
    int64_t row_stride;
    int64_t col_stride;
  };
  static kernels::Block block_of(const Call& call, const Operand& operand,
                                 const kernels::Rectangle& area);

  std::optional<kernels::Map> map_;
  Tensor raw_;
  std::vector<Operand> operands_;  // The raw result first, and the final one last.
};

}  // namespace strop
