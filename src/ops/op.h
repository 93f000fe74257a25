#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ops/planning.h"
#include "ops/schema.h"

namespace strop {

using Types = std::vector<Type>;
/// Some of a node's arguments, or of the items in their lists, each of which is one tensor.
using ArgumentPlaces = std::vector<const Argument*>;

/// The one definition of a native op. Each lies in src/ops/native, beside its `plan` function.
struct Op {
  /// Its name and its arguments.
  Schema schema;
  /// Checks the node's real sizes, lays out its results, and emits the kernels that fill them.
  void (*plan)(Planning&, const Node&) = nullptr;
  /// The types of its results. Null if the node's own say what to make, as a reshape's do.
  Types (*results)(const ArgumentView&) = nullptr;
  /// It does what the ATen op of its name does, with the same arguments, and so needs no rule.
  bool implements_aten = false;

  // The rest are traits, which passes ask about so as to keep no lists of names.

  enum class View : uint8_t {
    none,
    logical,  ///< It normally only gives its argument new strides.
    strided,  ///< The same, but it depends on how the argument lies in memory.
  };
  View view = View::none;
  /// Each element of its result is a copy of an operand's, so it serves any dtype.
  bool only_copies = false;
  /// It is one elementwise function, whose operands broadcast.
  bool is_function = false;
  /// If it treats each position along the leading dimensions on its own: the first dimension that
  /// it works along. Null if it does not.
  int64_t (*first_inner_dim)(const Node&) = nullptr;
  /// Only its first operand has those positions. The others are weights, which all of them read.
  bool has_weights = false;
  /// Cycles for a vector of results, if it is cheap enough to be run again in a backward pass.
  std::optional<int> cycles;
  bool takes_ragged = false;
  /// Whether the kernel for this node reads loose tensors as they are in each call. Other nodes
  /// that have any are planned again in each call.
  bool (*takes_loose)(const Node&) = nullptr;
  /// Its result is kept between calls, if it follows from parameters alone.
  bool is_kept = false;
  /// That result is the same on every processor, so a file may hold it in its parameter's place.
  bool is_portable = false;
  /// The operands of this node of which `plan` reads only the sizes and the dtype, because another
  /// holds their elements. A file may leave them out, and their strides are then zero.
  ArgumentPlaces (*read_for_sizes)(const Node&) = nullptr;
  /// Its first result may be in half precision where float32 is expected.
  bool writes_half = false;

  bool is_view() const { return view != View::none; }
  /// It has the optional arguments of an `ArithmeticArgument`.
  bool multiplies() const { return schema.has("arithmetic"); }
};

const std::vector<Op>& all_ops();
/// Throws if there is no such op.
const Op& op_named(std::string_view name);
/// For an output or a foreign node, it is an op with no arguments and no traits.
const Op& op_of(const Node& node);

/// The node's inputs, repeats included, less those that it reads only for their sizes.
std::vector<Value*> inputs_read(const Node& node);

/// Plans one native node. An error gains the node's path and op.
void plan_node(Planning& planning, const Node& node);

}  // namespace strop
