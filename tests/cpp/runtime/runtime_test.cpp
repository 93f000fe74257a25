#include <latch>

#include "ops/conv_method.h"
#include "passes/builder.h"
#include "passes/passes.h"
#include "runtime/allocations.h"
#include "runtime/arena.h"
#include "runtime/block_cache.h"
#include "runtime/frame.h"
#include "runtime/harness.h"

namespace strop::testing {
namespace {

/// A convolution, whose filters are packed, and then `layers` transformer blocks over its pixels.
Graph model(int layers, bool with_passes = true) {
  Graph graph;
  Builder b(graph);
  const Expr batch = graph.add_symbol(int64_t{1});
  Value* x = graph.add_input("image", {DType::f32, {batch, 4, 8, 8}});
  Value* filters = graph.add_input("filters", {DType::f32, {32, 4, 3, 3}}, true);
  Value* weight = graph.add_input("weight", {DType::f32, {32, 32}}, true);
  Value* bias = graph.add_input("bias", {DType::f32, {32}}, true);
  Value* packed = b.add("pack_filters", {{"filters", filters}, {"method", "direct"}, {"groups", 1}},
                        DType::f32, {ConvMethod::named("direct", {32, 4, 3, 3}, 1).packed_floats});
  const Dims ones{1, 1};
  x = b.add("conv",
            {{"x", x},
             {"filters", filters},
             {"packed", packed},
             {"method", "direct"},
             {"stride", ones},
             {"dilation", ones},
             {"padding", ones},
             {"groups", 1},
             {"epilogues", Argument::List(1)}},
            DType::f32, {batch, 32, 8, 8});
  x = b.reshape(b.permute(b.call("tanh", {x}), {0, 2, 3, 1}), {batch, 64, 32});
  for (int layer = 0; layer < layers; ++layer) {
    Value* q = b.linear(x, b.transpose(weight, 0, 1), bias);
    Value* scores = b.add("matmul", {{"a", q}, {"b", b.transpose(b.linear(x, weight), 1, 2)}},
                          DType::f32, {batch, 64, 64});
    scores = b.add("softmax", {{"x", b.call("div", {scores, b.real(64)})}, {"kind", "plain"}},
                   DType::f32, scores->sizes());
    Value* mixed = b.add("matmul", {{"a", scores}, {"b", x}}, DType::f32, x->sizes());
    x = b.norm(b.call("add", {mixed, x}), nullptr, bias, 1e-5, true);
  }
  b.node("output", {{"x", b.concat({b.mean(x, {1}), b.slice(x, 1, 0, 1)}, 2)}}, {});
  if (with_passes) optimise(graph);
  return graph;
}

Inputs inputs_of(int64_t batch) { return {{batch, 4, 8, 8}, {32, 4, 3, 3}, {32, 32}, {32}}; }

TEST(Runtime, OneProgramServesEverySizeAsTheUnoptimisedOneDoes) {
  const Program program(model(2));
  PlanCache plans(program);
  for (const int64_t batch : {1, 3, 0}) {
    const Inputs inputs = inputs_of(batch);
    const Floats expected = call(model(2, false), inputs);
    ASSERT_EQ(std::ssize(expected), batch * 64);
    expect_close(call(program, plans, inputs, 3), {expected.begin(), expected.end()}, 1e-4);
  }
}

TEST(Runtime, AWarmCallAllocatesOnlyItsResult) {
  const Program program(model(2));
  PlanCache plans(program);
  const Inputs inputs = inputs_of(2);
  FreshThreads pool(1);
  auto weights = Weights::refresh(program, inputs.actuals, nullptr, pool);
  call(program, plans, inputs, 1, weights);

  PlainMemory memory;
  const int64_t pooled = Frame::pooled_bytes();
  const int64_t before = allocations();
  weights = Weights::refresh(program, inputs.actuals, weights, pool);
  run(*plans.plan_for(inputs.actuals), inputs.actuals, {memory, pool, weights.get()}, [](auto) {});
  EXPECT_EQ(allocations(), before);
  EXPECT_GT(before, 0);
  EXPECT_EQ(memory.allocated, 1);
  EXPECT_EQ(Frame::pooled_bytes(), pooled);
}

TEST(Runtime, TheArenaDoesNotGrowWithDepth) {
  const auto arena = [](int layers) {
    return Plan(Program(model(layers)), inputs_of(2).actuals).arena_bytes;
  };
  EXPECT_EQ(arena(4), arena(12));
}

TEST(Runtime, ViewsCostNothing) {
  Graph graph;
  Builder b(graph);
  Value* x = graph.add_input("x", {DType::f32, {4, 6}});
  x = b.expand(b.slice(b.permute(b.reshape(x, {4, 2, 3}), {2, 0, 1}), 1, 1, 2), {5, 3, 2, 2});
  b.node("output", {{"x", b.call("neg", {x})}, {"strides", Dims{12, 1, 6, 3}}}, {});
  const Program program(std::move(graph));
  const Plan plan(program, Inputs{{4, 6}}.actuals);
  EXPECT_EQ(plan.steps.size(), 1U);
  EXPECT_EQ(plan.arena_bytes, 0);
}

TEST(Runtime, PlansAndFramesStayBounded) {
  const Program program(model(1));
  PlanCache plans(program);
  for (int64_t batch = 1; batch < 50; ++batch) plans.plan_for(inputs_of(batch).actuals);
  EXPECT_EQ(plans.plans().size(), PlanCache::kCapacity);

  constexpr int64_t kHuge = 200 << 20;
  Frame::take(kHuge);
  EXPECT_GE(Frame::pooled_bytes(), kHuge);
  for (int i = 0; i < 600; ++i) Frame::take(1000);
  EXPECT_LT(Frame::pooled_bytes(), kHuge);
}

TEST(Runtime, AWrongInputIsNamed) {
  EXPECT_EQ(error_of([] { call(model(1), {{1, 4, 8, 8}, {32, 4, 3, 3}, {32, 31}, {32}}); }),
            "input 'weight' is float32[32, 31], expected float32[32, 32]");
}

TEST(Runtime, ABadIndexNamesItsModuleAndOp) {
  Graph graph;
  Builder b(graph);
  Value* taken = b.take(graph.add_input("x", {DType::f32, {3}}), 0, b.arange(4));
  taken->producer->path = "tables.0";
  b.node("output", {{"x", taken}}, {});
  EXPECT_EQ(error_of([&] { call(std::move(graph), {{3}}); }),
            "tables.0: gather: index 3 is out of range for a dimension of size 3");
}

/// Negates a vector.
class Negate final : public ForeignOp {
 public:
  void run(const ForeignCall& call, CallMemory& memory, std::span<std::byte*> buffers,
           std::span<Number> /*symbols*/) const override {
    const Tensor& x = call.inputs[0].tensor;
    const int out = call.results[0].tensor.address.buffer;
    const auto* from = reinterpret_cast<const float*>(
        static_cast<PlainMemory&>(memory).buffers.at(x.address.buffer).data());
    buffers[out] = memory.allocate(out, x.count() * 4);
    std::transform(from, from + x.count(), reinterpret_cast<float*>(buffers[out]), std::negate());
  }
};

TEST(Runtime, TheHostRunsForeignOpsOnItsOwnMemory) {
  const auto build = [] {
    Graph graph;
    Builder b(graph);
    Value* x = b.call("abs", {graph.add_input("x", {DType::f32, {5}})});
    b.node("output",
           {{"x", b.call("add", {b.add("host.negate.default", {{"x", x}}, DType::f32, {5}), x})}},
           {});
    return graph;
  };
  const Program program(build(), [](const Node&) { return std::make_unique<Negate>(); });
  PlanCache plans(program);
  EXPECT_EQ(call(program, plans, {{5}}), Floats(5, 0));
  EXPECT_EQ(error_of([&] { call(build(), {{5}}); }),
            "(root): host.negate.default: it needs libtorch");
}

TEST(Weights, ASnapshotIsReplacedOnlyWhenItsSourceMayHaveChanged) {
  const Program program(model(0));
  Inputs inputs = inputs_of(1);
  FreshThreads pool(1);
  const auto first = Weights::refresh(program, inputs.actuals, nullptr, pool);
  const float before = *reinterpret_cast<float*>(first->data(0));
  inputs.actuals[2].stamp = 2;
  EXPECT_EQ(Weights::refresh(program, inputs.actuals, first, pool), first);
  for (const uint64_t stamp : {2, 0}) {
    inputs.data[1][0] += 1;
    inputs.actuals[1].stamp = stamp;
    const auto next = Weights::refresh(program, inputs.actuals, first, pool);
    EXPECT_EQ(*reinterpret_cast<float*>(next->data(0)), inputs.data[1][0]);
    EXPECT_EQ(Weights::refresh(program, inputs.actuals, next, pool) == next, stamp != 0);
  }
  EXPECT_EQ(*reinterpret_cast<float*>(first->data(0)), before);
}

TEST(Arena, BuffersThatLiveTogetherNeverOverlap) {
  std::vector<Lifetime> lives;
  lives.reserve(200);
  for (size_t i = 0; i < 200; ++i)
    lives.push_back({static_cast<int64_t>(i * 7919 % 1000), i / 2, i / 2 + i * 31 % 9});
  const ArenaLayout arena = lay_out_arena(lives);
  for (size_t i = 0; i < lives.size(); ++i) {
    EXPECT_EQ(arena.offsets[i] % kAlignment, 0);
    for (size_t j = i + 1; j < lives.size() && lives[j].first <= lives[i].last; ++j) {
      EXPECT_TRUE(arena.offsets[i] + lives[i].bytes <= arena.offsets[j] ||
                  arena.offsets[j] + lives[j].bytes <= arena.offsets[i]);
    }
  }
  EXPECT_LT(arena.bytes, 15'000);
}

TEST(BlockCache, ReusesWhatIsFreedAndForgetsWhatIsNot) {
  std::byte* large = BlockCache::take(1 << 20);
  BlockCache::give_back(large);
  EXPECT_EQ(BlockCache::take((1 << 20) - 100), large);
  BlockCache::give_back(large);
  for (int i = 0; i < 100; ++i) BlockCache::give_back(BlockCache::take(1 << 16));
  EXPECT_EQ(BlockCache::kept_bytes(), 1 << 16);
}

TEST(Threads, EightMakeTheirFirstCallAtOnce) {
  constexpr int kThreads = 8;
  const Program program(model(2));
  PlanCache plans(program);
  std::deque<Inputs> inputs;
  for (int i = 0; i < kThreads; ++i) inputs.push_back(inputs_of(1 + i % 3));
  std::array<Floats, kThreads> results;
  std::latch start(kThreads);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, i] {
        start.arrive_and_wait();
        for (int round = 0; round < 3; ++round)
          results[i] = call(program, plans, inputs[i], 2 * kThreads);
      });
    }
  }
  for (int i = 0; i < kThreads; ++i) {
    const Floats expected = call(model(2, false), inputs[i]);
    expect_close(results[i], {expected.begin(), expected.end()}, 1e-4);
  }
}

}  // namespace
}  // namespace strop::testing
