// Entries picked from each of a batch of products x x^T, by a vector of flat positions or by one of
// rows and one of columns, become one node that stores no product.
#include "passes/builder.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

/// Beyond this, a product leaves the cache that the kernel keeps it in.
constexpr int64_t kMostRows = 256;

/// x, if `products` is x x^T and has no other use.
Value* squared(const Value* products) {
  const Node* matmul = made_once_by(products, "matmul");
  const Node* permute = made_by(operand(matmul, "b"), "permute");
  Value* x = operand(matmul, "a");
  const bool matches = permute != nullptr && operand(permute, "x") == x &&
                       (*permute)["dims"].integers() == Dims{0, 2, 1} &&
                       x->sizes()[1].constant().value_or(kMostRows + 1) <= kMostRows;
  return matches ? x : nullptr;
}

}  // namespace

void fuse_interaction(Graph& graph, Fusions& fusions) {
  for (const Node* node : graph.snapshot()) {
    if (node->op != "gather" || node->result()->rank() != 2) continue;
    const Value* source = operand(node, "x");
    const Node* flatten = source->rank() == 2 ? made_once_by(source, "reshape") : nullptr;
    Value* x = squared(flatten != nullptr ? operand(flatten, "x") : source);
    const Shape& sizes = node->result()->sizes();
    const Argument::List& from = (*node)["from"].list();
    const auto lists_pairs = [&](const Argument& entry) {
      return entry.get<Value*>() != nullptr && entry.value()->sizes() == Shape{sizes[1]};
    };
    if (x == nullptr || x->sizes()[0] != sizes[0] || source->sizes()[0] != sizes[0] ||
        from[0].get<Expr>() == nullptr || from[0].expr() != 0 ||
        !std::all_of(from.begin() + 1, from.end(), lists_pairs)) {
      continue;
    }
    graph.replace(node->result(), Builder(graph, node)
                                      .add("pair_dots",
                                           {{"x", x},
                                            {"first", from[1]},
                                            {"second", from.size() > 2 ? from[2] : Argument()},
                                            {"wrap", (*node)["wrap"]}},
                                           DType::f32, sizes));
    ++fusions["dot_interaction"];
  }
}

}  // namespace strop::passes
