// A KV cache is an input that is joined with new positions, read by attention, and returned. It
// becomes an `append`, which adds those positions in place where it can. The result keeps its own
// layout, and callers that show it to users make it contiguous, as it is in eager.
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

constexpr int64_t kPositions = 2;

bool is_attended_to(const Value* value, int depth = 0) {
  return std::ranges::any_of(value->uses, [&](const Node* user) {
    if (user->op == "attention") return operand(user, "q") != value;
    const bool passes_on = is_logical_view(user) || user->op == "cast";
    return user->op == "matmul" ||
           (passes_on && depth < 8 && is_attended_to(user->result(), depth + 1));
  });
}

/// The start and the length of the positions that an output gives, if it gives just some of those.
std::optional<Shape> window_of(const Node& output) {
  const Shape& sizes = operand(&output, "x")->sizes();
  const Argument* view = output.find("view");
  if (output.find("strides") == nullptr) return std::nullopt;
  const Shape strides = output["strides"].shape();
  if (strides[kPositions] != sizes[3] || strides[3] != 1) return std::nullopt;
  if (view == nullptr) return Shape{0, sizes[kPositions]};
  const Shape seen = (*view)[0].shape();
  if (seen.size() != 4 || seen != with_size(sizes, kPositions, seen[kPositions]) ||
      (*view)[1].shape() != strides || sizes[3] == 0)
    return std::nullopt;
  return Shape{Expr::apply("floordiv", {(*view)[2].expr(), sizes[3]}), seen[kPositions]};
}

bool is_cache(const Node& concat) {
  const std::vector<Value*> parts = concat["parts"].values();
  const Value* result = concat.result();
  const auto is_output = [](const Node* user) { return user->op == "output"; };
  const bool has_past =
      parts.size() == 2 && parts[0]->producer == nullptr && !parts[0]->constant &&
      parts[0]->sizes() == with_size(result->sizes(), kPositions, parts[0]->sizes()[kPositions]);
  return (has_past || parts.size() == 1) && is_attended_to(result) &&
         std::ranges::any_of(result->uses, is_output) &&
         std::ranges::all_of(
             result->uses, [&](const Node* user) { return !is_output(user) || window_of(*user); });
}

}  // namespace

void grow_caches(Graph& graph, Fusions& fusions) {
  for (const Node* node : graph.snapshot()) {
    if (node->op != "concat" || node->result()->rank() != 4 ||
        (*node)["dim"].integer() != kPositions)
      continue;
    const std::vector<Value*> parts = (*node)["parts"].values();
    if (!is_cache(*node)) {
      if (parts.size() == 1) graph.replace(node->result(), parts[0]);
      continue;
    }
    Builder b(graph, node);
    Value* cache =
        b.add("append", {{"past", parts.size() == 2 ? parts[0] : nullptr}, {"x", parts.back()}},
              node->result()->dtype(), node->result()->sizes());
    graph.replace(node->result(), cache);
    for (Node* user : std::vector(cache->uses)) {
      const auto window = user->op == "output" ? window_of(*user) : std::nullopt;
      if (!window) continue;
      if (const Argument* view = user->find("view")) {
        const Expr rest = Expr::apply("mod", {(*view)[2].expr(), cache->sizes()[3]});
        b.node("check",
               {{"condition", Expr::apply("eq", {rest, 0})},
                {"message", "a view of a cache starts inside a position"}},
               {})
            .has_effects = true;
      }
      graph.set(*user, "window", *window);
      for (const char* name : {"strides", "view", "storage"}) graph.unset(*user, name);
    }
    ++fusions["kv_cache"];
  }
}

}  // namespace strop::passes
