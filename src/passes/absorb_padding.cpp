// Zeros put around an image, as ports of TensorFlow's "same" convolutions do, become the padding of
// the convolution that reads it. What comes after the image follows from the result's sizes.
#include "passes/match.h"
#include "passes/passes.h"

namespace strop::passes {

void absorb_padding(Graph& graph, Fusions& fusions) {
  for (Node* conv : graph.snapshot()) {
    if (conv->op != "conv") continue;
    const Shape& filters = operand(conv, "filters")->sizes();
    if (filters[2] == 1 && filters[3] == 1 && (*conv)["groups"].integer() == 1) continue;
    const Value* x = operand(conv, "x");
    const Node* pad = made_by(widened_from(x) != nullptr ? widened_from(x) : x, "pad");
    if (constant_of<float>(operand(pad, "border")) != 0) continue;
    Value* image = operand(pad, "x");
    const Shape& sizes = pad->result()->sizes();
    if (sizes[0] != image->sizes()[0] || sizes[1] != image->sizes()[1]) continue;
    const Shape before = (*pad)["before"].shape();
    const Shape padding = (*conv)["padding"].shape();
    graph.set(*conv, "x", image);
    graph.set(*conv, "padding", Shape{padding[0] + before[2], padding[1] + before[3]});
    ++fusions["absorbed_padding"];
  }
}

}  // namespace strop::passes
