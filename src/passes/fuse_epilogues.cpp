// A linear layer or a convolution takes in the elementwise chain that alone reads its result and is
// of the same size: a bias, a batch norm, an activation, a gate, a residual. A linear layer also
// looks past a reshape of its rows.
#include "ops/conv_epilogue.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

std::optional<Chain> epilogue_of(const Node& node) {
  const Argument& epilogue = node["epilogues"][0];
  return epilogue.none() ? std::nullopt : std::optional(Chain::from_argument(epilogue));
}

/// The epilogue that does what `user` does too, if there is one.
std::optional<Chain> extended(const Node& node, const Node& user) {
  const auto chain = Chain::of(user);
  const Value* result = node.result();
  if (!chain || user.result()->sizes() != result->sizes() || !is_real(user.result()->dtype()))
    return std::nullopt;
  return chain->inlining(result, epilogue_of(node).value_or(Chain{{nullptr}, {}}));
}

bool only_regroups_rows(const Node& node, const Node& user) {
  if (node.op != "linear" || user.op != "reshape") return false;
  const Shape& sizes = user.result()->sizes();
  const auto epilogue = epilogue_of(node);
  const auto ignores_rows = [](const Value* input) {
    return input == nullptr || input->rank() <= 1;
  };
  return !sizes.empty() && sizes.back() == node.result()->sizes().back() &&
         (!epilogue || std::ranges::all_of(epilogue->inputs, ignores_rows));
}

void take_in(Graph& graph, Node& node, Node& user, const Chain& epilogue) {
  graph.set(node, "epilogues", Argument::List{epilogue.to_argument()});
  graph.move_before(node, user);
  node.result()->type.dtype = user.result()->dtype();
}

}  // namespace

// Where two convolutions meet in a sum, one chain would otherwise have the batch norms of both.
void fuse_conv_affines(Graph& graph, Fusions& /*fusions*/) {
  auto nodes = graph.snapshot();
  std::erase_if(nodes, [](const Node* node) { return node->op != "conv"; });
  for (Node* conv : nodes) {
    while (Node* user = only_user(conv->result())) {
      if (user->op != "add" && user->op != "mul") break;
      const auto epilogue = extended(*conv, *user);
      if (!epilogue || !is_channel_vector(operand(user, "b"), conv->result())) break;
      take_in(graph, *conv, *user, *epilogue);
      graph.replace(user->result(), conv->result());
      graph.erase(*user);
    }
  }
}

void fuse_epilogues(Graph& graph, Fusions& fusions) {
  auto nodes = graph.snapshot();
  std::erase_if(nodes, [](const Node* node) {
    return !op_of(*node).schema.has("epilogues") || node->results.size() != 1;
  });
  // Where two products meet in one chain, the later takes it, and neither has to move far.
  std::ranges::reverse(nodes);
  for (Node* node : nodes) {
    while (Node* user = only_user(node->result())) {
      if (only_regroups_rows(*node, *user)) {
        node->result()->type = user->result()->type;
      } else if (const auto epilogue = extended(*node, *user)) {
        take_in(graph, *node, *user, *epilogue);
      } else {
        break;
      }
      graph.replace(user->result(), node->result());
      graph.erase(*user);
    }
    if (epilogue_of(*node)) ++fusions[node->op == "conv" ? "conv_epilogue" : "gemm_epilogue"];
  }
}

}  // namespace strop::passes
