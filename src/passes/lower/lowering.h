#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "passes/builder.h"
#include "passes/passes.h"

namespace strop::lowering {

/// The first tensor that had each traced storage.
using Roots = std::unordered_map<int, Value*>;

/// One ATen node on its way to native nodes. A rule declines by throwing an `Error` with the
/// reason.
///
/// A rule must look at every argument that is not none, or say that it ignores it. Otherwise the
/// node stays foreign, so a new overload or argument of an op can cost speed but not correctness.
class Lowering : public Builder {
 public:
  Lowering(Graph& graph, const Node& node, std::span<const Value* const> traced, const Roots& roots,
           Purpose purpose);

  const Purpose purpose;

  /// The part of the op's name between the dots.
  std::string name() const;
  const Node& source() const { return node_; }
  const Roots& roots() const { return roots_; }
  /// One of the source's inputs as it was traced, with eager's strides.
  const Value* traced(size_t input) const { return traced_[input]; }

  /// None if this overload has no such argument.
  const Argument& operator[](const std::string& name);
  /// For an argument whose meaning is already in the result's type.
  void ignore(std::initializer_list<const char*> names);

  Value* tensor(const std::string& name) { return (*this)[name].value(); }
  /// A tensor of floats as float32, or null if the argument is none. It has the type of the op's
  /// first operand: eager refuses most mixtures, and tracing does not.
  Value* floats(const std::string& name);
  /// The same for a norm's parameters and for a mask, which may all be float32 instead.
  Value* parameter(const std::string& name);
  /// The same for an op that promotes its operands.
  Value* promoted(const std::string& name);
  /// The same for what a forward op has left for its gradient, as it was before it was rounded.
  Value* statistic(const std::string& name);
  /// A tensor or a number, converted to `type`.
  Value* operand(const std::string& name, DType type);
  /// Declines a number that `type` cannot hold, or fails the calls in which a symbolic one is so.
  void require_fit(const std::string& name, DType type);
  /// An operand of arithmetic that gives the first result. Nothing is rounded to half precision.
  Value* term(const std::string& name) { return operand(name, widened(dtype())); }
  /// A number, whether it is constant or not.
  Expr number(const std::string& name);
  bool flag(const std::string& name) { return !(*this)[name].none() && (*this)[name].flag(); }
  /// A dimension of a tensor of `rank`, counted from the front.
  int64_t dim(const std::string& name, int64_t rank) {
    return wrap_dim((*this)[name].integer(), rank);
  }
  static int64_t wrap_dim(int64_t dim, int64_t rank) {
    return dim < 0 ? dim + std::max<int64_t>(rank, 1) : dim;
  }

  /// Whether anything uses this result.
  bool wants(size_t result) const {
    return result < node_.results.size() && !node_.results[result]->uses.empty();
  }
  /// Of the first result.
  DType dtype() const { return node_.result()->dtype(); }
  const Shape& sizes() const { return node_.result()->sizes(); }

  /// Throws unless every argument has been looked at.
  void check_arguments() const;

  /// New nodes that must run even if nothing uses them, provided that the rule succeeds. If the
  /// source has bindings, the rule must copy them to one of these.
  std::vector<Node*> effects;

 private:
  const Node& node_;
  std::span<const Value* const> traced_;
  const Roots& roots_;
  std::set<std::string, std::less<>> seen_;
  std::optional<DType> parameter_type_;
};

/// Gives values for the node's first results; the others must be unused. Each is converted to its
/// result's type and reshaped to its sizes.
struct Results {
  Results(Value* value) : values{value} {}
  Results(std::vector<Value*> values) : values(std::move(values)) {}
  Results(std::initializer_list<Value*> values) : values(values) {}
  std::vector<Value*> values;
};

using Rule = std::function<Results(Lowering&)>;

/// By the op's name without its overload, and without "aten.". A rule for an op that may draw
/// random numbers declines when it would.
class Rules {
 public:
  void add(std::initializer_list<const char*> names, const Rule& rule) {
    for (const char* name : names) table[name] = rule;
  }
  /// For a rule that itself deals with ragged vectors, and with whatever else depends on data.
  void add_late(std::initializer_list<const char*> names, const Rule& rule) {
    add(names, rule);
    take_late.insert(names.begin(), names.end());
  }
  std::unordered_map<std::string, Rule> table;
  std::set<std::string> take_late;
};

// One for each file of rules.
void add_arithmetic(Rules& rules);
void add_activations(Rules& rules);
void add_views(Rules& rules);
void add_movement(Rules& rules);
void add_indexing(Rules& rules);
void add_reductions(Rules& rules);
void add_norms(Rules& rules);
void add_products(Rules& rules);
void add_transformer_layers(Rules& rules);
void add_images(Rules& rules);
void add_recurrent(Rules& rules);
void add_features(Rules& rules);
void add_assertions(Rules& rules);
void add_activation_gradients(Rules& rules);
void add_scattering(Rules& rules);
void add_batch_norms(Rules& rules);
void add_convolutions(Rules& rules);
void add_losses(Rules& rules);
void add_attention(Rules& rules);

/// Torch's gradient of a bag reads what its forward op leaves over, and ours needs none of that.
void drop_bag_leftovers(Graph& graph);

const Rules& rules();

Value* log_one_plus_exp(Lowering& l, Value* x);
Value* log_sigmoid(Lowering& l, Value* x);

/// A vector with an element for each channel of `x`, shaped to broadcast against it.
Value* per_channel(Lowering& l, Value* vector, const Value* x);
/// Instance norm, if there is a group for each channel. It reads weight, bias and eps.
Results normalise_groups(Lowering& l, Value* x, const Expr& groups);

/// The arguments of an "attention" node. With no `scale`, it is one over the root of the depth.
Arguments attention_arguments(Value* q, Value* k, Value* v, Value* mask, const Argument& scale,
                              bool causal, bool zero_masked_rows);

Value* at_least_vector(Lowering& l, Value* x);
/// What `gather` and `scatter_add` take as from, for `torch.gather`'s index along `dim`.
Argument::List along(int64_t dim, Value* positions);
/// The same for NumPy's indexing of `x`, by the argument indices, with a result of `rank`.
Argument::List numpy_index(Lowering& l, const Value* x, int64_t rank);

/// Sizes as batch x channel x height x width. One spatial dimension is two, with a height of 1.
Shape as_image(Shape sizes, int64_t sides);
/// The values for the height and the width, of one for each side. A single value stands for all.
Shape pair_of(const Argument& given, int64_t sides, int64_t neutral);
/// A volume, batch x channel x depth x height x width, as a batch of its planes.
Value* as_planes(Lowering& l, Value* volume);
/// The reverse.
Value* from_planes(Lowering& l, Value* planes, const Expr& batch, const Expr& depth);

/// Where a Python slice starts in a dimension of `size`.
Expr slice_start(const Argument& start, const Expr& size);
/// An index that may count from the end.
Expr from_front(const Expr& index, const Expr& size);

}  // namespace strop::lowering
