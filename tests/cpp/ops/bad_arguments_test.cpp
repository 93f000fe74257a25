// Programs come from files, so an op refuses arguments that no rule would give it.
#include "passes/builder.h"
#include "runtime/harness.h"

namespace strop::testing {
namespace {

Floats unfolded(const Dims& starts, int64_t step, int64_t groups, const Shape& sizes) {
  Graph graph;
  Builder b(graph);
  Value* x = graph.add_input("x", {DType::f32, {1, 2, 3, 1, 1}});
  x = b.add("unfold_depth", {{"x", x}, {"starts", starts}, {"step", step}, {"groups", groups}},
            DType::f32, sizes);
  b.node("output", {{"x", x}}, {});
  return call(std::move(graph), Inputs{{1, 2, 3, 1, 1}});
}

TEST(UnfoldDepth, ReadsNothingOutsideItsVolume) {
  EXPECT_EQ(unfolded({-kMaxElements, 3}, 2, 2, {1, 4, 2, 1, 1}), Floats(8, 0));
  EXPECT_THROW(unfolded({INT64_MIN}, 1, 1, {1, 2, 3, 1, 1}), Error);
  EXPECT_THROW(unfolded({0}, 0, 1, {1, 2, 3, 1, 1}), Error);
  EXPECT_THROW(unfolded({0}, 1, 0, {1, 2, 3, 1, 1}), Error);
  EXPECT_THROW(unfolded({0, 1}, 1, 1, {1, 2, 3, 1, 1}), Error);
  EXPECT_THROW(unfolded({0}, 1, 1, {1, 2, 3, 2, 1}), Error);
  EXPECT_THROW(unfolded({0}, 1, 1, {1, 2}), Error);
}

TEST(Scatters, RefuseOperandsThatDoNotFit) {
  const auto scattered = [](const char* op, const auto& arguments) {
    Graph graph;
    Builder b(graph);
    Value* x = graph.add_input("x", {DType::f32, {4}});
    Arguments all = arguments(b);
    all.insert(all.end(), {{"x", x}, {"values", x}});
    b.node("output", {{"x", b.add(op, all, DType::f32, {4})}}, {});
    return call(std::move(graph), Inputs{Dims{4}});
  };
  const auto masked = [&](DType type, int64_t length) {
    return scattered("masked_scatter", [&](Builder& b) {
      return Arguments{{"mask", b.expand(b.scalar(type, 1), {length})}, {"takes_all", true}};
    });
  };
  const auto reduced = [&](const char* kind, int64_t length) {
    return scattered("scatter_reduce", [&](Builder& b) {
      return Arguments{{"from", Argument::List{b.arange(length)}}, {"wrap", false}, {"kind", kind}};
    });
  };
  EXPECT_EQ(masked(DType::boolean, 4).size(), 4U);
  EXPECT_THROW(masked(DType::boolean, 3), Error);
  EXPECT_THROW(masked(DType::f32, 4), Error);
  EXPECT_EQ(reduced("max", 4).size(), 4U);
  EXPECT_THROW(reduced("max", 3), Error);
  EXPECT_THROW(reduced("median", 4), Error);
}

}  // namespace
}  // namespace strop::testing
