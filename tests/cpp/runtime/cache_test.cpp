#include "engine/plain_package.h"
#include "passes/builder.h"
#include "support.h"

namespace strop::testing {
namespace {

/// Attends to a cache that has one more position, with a bias that is planned in each call.
engine::Package decoder_step() {
  Graph graph;
  Builder b(graph);
  const Expr length = graph.add_symbol(int64_t{3});
  Value* x = graph.add_input("x", {DType::f32, {1, 2, 1, 4}});
  Value* past = graph.add_input("past", {DType::f32, {1, 2, length, 4}});
  Value* cache = b.add("append", {{"past", past}, {"x", x}}, DType::f32, {1, 2, length + 1, 4});
  Value* bias = b.call("log", {b.cast(b.arange(length + 1, 1), DType::f32)});
  Value* mixed = b.make("attention", {{"q", x},
                                      {"k", cache},
                                      {"v", cache},
                                      {"mask", bias},
                                      {"scale", Expr::real(0)},
                                      {"causal", false},
                                      {"zero_masked_rows", true}});
  b.node("output", {{"x", mixed}}, {}).has_effects = true;
  b.node("output", {{"x", cache}, {"window", Shape{0, length + 1}}}, {}).has_effects = true;
  engine::Package package{{{"x", "past"}, {"mixed", "cache"}}};
  package.programs.push_back({std::move(graph), {size_t{0}, size_t{1}}});
  return package;
}

TEST(Cache, ThreadsGrowTheirOwnInPlaceOnOnePlan) {
  const engine::PlainPackage package(decoder_step(),
                                     [](const std::string&, DType) { return engine::View(); });
  const auto converse = [&](int steps) {
    FreshThreads pool(1);
    std::vector inputs{engine::View(), engine::View::of({engine::DType::float32, {1, 2, 0, 4}})};
    std::vector<engine::View> results;
    const std::byte* first = nullptr;
    for (int n = 1; n <= steps; ++n) {
      const Floats x(8, static_cast<float>(n));
      inputs[0] = engine::View::of(engine::Tensor::view(x, {1, 2, 1, 4}));
      package.run(inputs, pool, results);
      inputs[1] = results[1];
      if (n == 1) first = inputs[1].data.get();
      ASSERT_EQ(inputs[1].data.get(), first);
      // Position i has the value i and the weight i.
      ASSERT_NEAR(reinterpret_cast<float*>(results[0].data.get())[7], (2.0 * n + 1) / 3, 1e-3);
    }
  };
  converse(1);
  {
    const std::jthread other(converse, 70);
    converse(70);
  }
  EXPECT_EQ(package.plans_made(), 1);
}

}  // namespace
}  // namespace strop::testing
