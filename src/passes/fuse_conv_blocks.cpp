// A depthwise convolution runs together with the one that feeds only it, and with the 1x1 one that
// alone reads it. All but the last of them are marked, and the last plans them all.
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {
namespace {

bool is_conv_by(const Node* node, std::string_view method) {
  return node != nullptr && node->op == "conv" && (*node)["method"].text() == method &&
         node->result()->rank() == 4 && arithmetic_of(*node).empty();
}

/// The convolution whose image is the only use of this one's result.
Node* next_conv(const Node& conv) {
  const Value* result = conv.result();
  Node* user = result->uses.size() == 1 ? result->uses[0] : nullptr;
  const bool follows = user != nullptr && user->op == "conv" && operand(user, "x") == result;
  return follows && result->dtype() == DType::f32 ? user : nullptr;
}

bool is_pointwise(const Node& conv) {
  const Shape& filters = operand(&conv, "filters")->sizes();
  return filters[2] == 1 && filters[3] == 1 && conv["stride"].shape() == Shape{1, 1} &&
         conv["padding"].shape() == Shape{0, 0};
}

}  // namespace

void fuse_conv_blocks(Graph& graph, Fusions& fusions) {
  const auto ends_block = [](const Node& conv) {
    const Node* before = made_by(operand(&conv, "x"), "conv");
    return before != nullptr && before->find("is_deferred") != nullptr;
  };
  for (Node* depthwise : graph.snapshot()) {
    if (!is_conv_by(depthwise, "depthwise")) continue;
    Node* expand = made_by(operand(depthwise, "x"), "conv");
    const Node* project = next_conv(*depthwise);
    const bool expands =
        is_conv_by(expand, "direct") && next_conv(*expand) == depthwise && !ends_block(*expand);
    const bool projects = is_conv_by(project, "direct") && is_pointwise(*project);
    if (expands) graph.set(*expand, "is_deferred", true);
    if (projects) graph.set(*depthwise, "is_deferred", true);
    if (expands || projects) ++fusions["conv_block"];
  }
}

}  // namespace strop::passes
