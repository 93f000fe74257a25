// In `x @ weight`, as GPT-2 has it, a tile's weights lie a cache line to a page. With a few dozen
// rows and weights that come from memory, a copy laid out as nn.Linear's is half as fast again.
#include "passes/transpose_weights.h"

#include <algorithm>
#include <set>

#include "base/memory.h"
#include "ops/op.h"

namespace strop {
namespace {

/// Fewer rows read the weights in order as they are, and more pay for packing them in each call.
constexpr int64_t kFewestRows = 4;
constexpr int64_t kMostRows = 256;
// In elements.
constexpr int64_t kLeastEach = 64 << 10;
constexpr int64_t kLeastInAll = 2 << 20;

int64_t count_of(const Value* weight) { return product(weight->sizes()).constant().value_or(0); }

bool would_gain(const Node& linear, size_t index) {
  const Value* weight = linear["weights"][index].value();
  const Argument* packed = linear.find("packed");
  if (weight->producer != nullptr || count_of(weight) < kLeastEach ||
      (packed != nullptr && !packed->none() && !(*packed)[index].none())) {
    return false;
  }
  const Shape& sizes = linear["x"].value()->sizes();
  if (sizes.empty() || weight->rank() != 2) return false;
  const auto rows = product(std::span(sizes).first(sizes.size() - 1)).constant();
  return !rows || (*rows >= kFewestRows && *rows <= kMostRows);
}

/// Without a `Builder`, so that the engine's library needs no other file of this folder.
Value* add_before(Graph& graph, const Node& user, const char* op, const Arguments& arguments) {
  return graph.add_node(op, arguments, op_named(op).results({arguments}), user.path, &user)
      .result();
}

}  // namespace

std::vector<size_t> transposable_inputs(const Graph& graph) {
  std::vector<size_t> inputs;
  int64_t count = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    const Value* weight = graph.inputs()[i].value;
    const auto gains = [&](const Node* user) {
      if (user->op != "linear") return false;
      const auto weights = (*user)["weights"].values();
      const auto place = std::ranges::find(weights, weight);
      return place != weights.end() && would_gain(*user, place - weights.begin());
    };
    if (weight == nullptr || !graph.inputs()[i].is_parameter ||
        !std::ranges::any_of(weight->uses, gains))
      continue;
    inputs.push_back(i);
    count += count_of(weight);
    bytes += count_of(weight) * size_of(weight->dtype());
  }
  return count >= kLeastInAll && bytes <= spare_memory() ? inputs : std::vector<size_t>();
}

void transpose_weights(Graph& graph, Fusions& fusions) {
  std::set<const Value*> chosen;
  for (const size_t input : transposable_inputs(graph)) chosen.insert(graph.inputs()[input].value);
  for (Node* node : graph.snapshot()) {
    if (node->op != "linear") continue;
    std::vector<Value*> weights = (*node)["weights"].values();
    for (size_t i = 0; i < weights.size(); ++i) {
      if (!chosen.contains(weights[i]) || !would_gain(*node, i)) continue;
      Value* copy = add_before(graph, *node, "pack_transposed", {{"weight", weights[i]}});
      weights[i] = add_before(graph, *node, "permute", {{"x", copy}, {"dims", Dims{1, 0}}});
      ++fusions["transposed_weight"];
    }
    graph.set(*node, "weights", weights);
  }
}

}  // namespace strop
