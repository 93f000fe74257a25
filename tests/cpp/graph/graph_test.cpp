#include "graph/graph.h"

#include "graph/print.h"
#include "graph/verify.h"
#include "support.h"

namespace strop::testing {
namespace {

TEST(Expr, SumsAndProductsHaveOneForm) {
  const Expr a = Expr::symbol(0);
  const Expr b = Expr::symbol(1);
  EXPECT_EQ((a * 2) * (b * 3), b * (6 * a));
  EXPECT_EQ(a + 1 - 1, a);
  EXPECT_NE(a + b, a * b);
  EXPECT_EQ(Expr::apply("max", {3, 4}).constant(), 4);
}

TEST(Expr, EvaluatesAsPythonDoes) {
  const std::vector<Number> symbols{int64_t{-7}, int64_t{2}};
  const auto value = [&](const char* op) {
    return Expr::apply(op, {Expr::symbol(0), Expr::symbol(1)}).evaluate(symbols);
  };
  EXPECT_EQ(value("floordiv"), Number(int64_t{-4}));
  EXPECT_EQ(value("mod"), Number(int64_t{1}));
  EXPECT_EQ(value("div"), Number(-3.5));
  EXPECT_EQ(value("pow"), Number(int64_t{49}));
}

TEST(Expr, RefusesWhatHasNoValue) {
  EXPECT_THROW(Expr::symbol(0).evaluate({}), Error);
  EXPECT_THROW(Expr::apply("floordiv", {1, 0}), Error);
  EXPECT_THROW(Expr(INT64_MAX) * 2, Error);
  EXPECT_THROW(Expr::apply("nonesuch", {1}), Error);
}

class SmallGraph : public ::testing::Test {
 public:
  Graph graph;
  Type type{DType::f32, {graph.add_symbol(int64_t{2}), 4}};
  Value* x = graph.add_input("x", type);
  Node& split = graph.add_node("aten.pair.default", {{"self", x}, {"dims", Dims{0, 1}}},
                               {type, {.opaque = "on cuda"}}, "a.b");
  Node& relu = graph.add_node("relu", {{"a", split.result()}}, {type}, "a.c");
};

TEST_F(SmallGraph, Prints) {
  EXPECT_EQ(describe(graph),
            "%0 = input x -> float32[s0, 4]\n"
            "%1, %2 = aten.pair.default(self=%0, dims=[0, 1]) -> float32[s0, 4], <on cuda>  @ a.b\n"
            "%3 = relu(a=%1) -> float32[s0, 4]  @ a.c\n");
}

TEST_F(SmallGraph, KeepsItsUsesUpToDate) {
  EXPECT_THROW(graph.erase(split), Error);
  graph.replace(split.result(), x);
  graph.erase(split);
  EXPECT_EQ(x->uses, std::vector{&relu});
  verify(graph);
}

TEST_F(SmallGraph, TheVerifierNamesANodeThatRunsTooEarly) {
  graph.move_before(relu, split);
  EXPECT_EQ(error_of([&] { verify(graph); }),
            "a.c: relu(a=%1) -> float32[s0, 4]: %1 is used before it is defined");
}

TEST_F(SmallGraph, TheVerifierKeepsOpaqueValuesAndLateSizesFromKernels) {
  graph.set(relu, "a", split.results[1]);
  EXPECT_NE(error_of([&] { verify(graph); }).find("%2 is opaque"), std::string::npos);
  graph.set(relu, "a", graph.add_late_symbol());
  EXPECT_NE(error_of([&] { verify(graph); }).find("s1 is not known in time"), std::string::npos);
}

}  // namespace
}  // namespace strop::testing
