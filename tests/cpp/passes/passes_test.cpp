// What needs no torch. tests/python/test_passes.py checks each fusion and its near misses against
// eager.
#include "passes/passes.h"

#include "graph/print.h"
#include "passes/builder.h"
#include "runtime/harness.h"

namespace strop::testing {
namespace {

using Body = Value* (*)(Builder&, Value* x, Value* w);

Graph graph_of(Body body) {
  Graph graph;
  Builder b(graph);
  Value* x = graph.add_input("x", {DType::f32, {6, 8}});
  b.node("output", {{"x", body(b, x, graph.add_input("w", {DType::f32, {8, 8}}, true))}}, {});
  return graph;
}

/// The ops that are left, after checking that the values are unchanged.
std::string optimised(Body body) {
  Graph graph = graph_of(body);
  optimise(graph);
  std::string ops;
  for (const Node& node : graph.nodes()) ops += node.op + " ";
  const Inputs inputs{{6, 8}, {8, 8}};
  const Floats expected = call(graph_of(body), inputs);
  expect_close(call(std::move(graph), inputs), {expected.begin(), expected.end()});
  return ops;
}

TEST(Passes, FoldConstantsButNeverParameters) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value*) {
              return b.call("add", {x, b.mean(b.cast(b.arange(5), DType::f32), {0})});
            }),
            "map output ");
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              return b.call("add", {x, b.reduce("max", w, {0})});
            }),
            "reduce map output ");
}

TEST(Passes, DropWhatChangesNothing) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value*) {
              Value* same = b.call("mul", {b.transpose(b.transpose(x, 0, 1), 0, 1), b.real(1)});
              return b.reduce("sum", same, {1});
            }),
            "reduce output ");
  // Adding zero changes the sign of a negative zero.
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value*) {
              return b.reduce("sum", b.call("add", {x, b.real(0)}), {1});
            }),
            "map reduce output ");
}

TEST(Passes, MergeRepeatsAndDropDeadCode) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              b.linear(x, w);
              return b.call("mul", {b.reduce("sum", x, {1}), b.reduce("sum", x, {1})});
            }),
            "reduce map output ");
}

TEST(Passes, AGatedLayerWithAResidualIsTwoKernels) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              Value* gate = b.call("silu", {b.linear(x, w)});
              return b.call("add", {b.call("mul", {gate, b.linear(x, b.transpose(w, 0, 1))}), x});
            }),
            "linear permute linear output ");
}

TEST(Passes, SiblingsShareOneKernel) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              return b.concat({b.call("relu", {b.linear(x, w)}), b.linear(x, b.transpose(w, 0, 1))},
                              1);
            }),
            "permute linear concat output ");
}

TEST(Passes, ASpelledOutNormOfASumIsOneKernel) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              Value* y = b.call("add", {x, b.slice(w, 0, 1, 6)});
              return b.call(
                  "mul",
                  {y, b.call("rsqrt",
                             {b.call("add", {b.mean(b.call("mul", {y, y}), {1}), b.real(0.1)})})});
            }),
            "slice norm output ");
}

TEST(Passes, EmbeddingsArePooledIntoTheirConcatenation) {
  EXPECT_EQ(optimised([](Builder& b, Value* x, Value* w) {
              Value* ids = b.cast(b.call("mul", {x, b.real(100)}), DType::i64);
              Value* rows = b.take(w, 0, b.call("remainder", {ids, b.scalar(DType::i64, 8)}));
              return b.concat({x, b.reshape(b.reduce("sum", rows, {1}), {6, 8})}, 1);
            }),
            "map bags output ");
}

TEST(Lowering, AnArgumentThatNoRuleReadsKeepsTheOpForeign) {
  for (const bool with_decimals : {false, true}) {
    Graph graph;
    const Type type{DType::f32, {3}};
    Arguments arguments{{"self", graph.add_input("x", type)}};
    if (with_decimals) arguments.emplace_back("decimals", 2);
    graph.add_node("output", {{"x", graph.add_node("aten.round.any", arguments, {type}).result()}},
                   {});
    lower(graph);
    const Node& node = graph.nodes().front();
    EXPECT_EQ(node.op, with_decimals ? "aten.round.any" : "round") << describe(graph);
    EXPECT_EQ(node.reason, with_decimals ? "there is no kernel for its argument 'decimals'" : "");
  }
}

}  // namespace
}  // namespace strop::testing
