// The copies of weights that the engine makes of a file's, and those that a file holds.
#include "engine/mapped_file.h"
#include "graph/print.h"
#include "passes/builder.h"
#include "passes/omit_originals.h"
#include "passes/quantize.h"
#include "runtime/harness.h"
#include "store/writer.h"

namespace strop::testing {
namespace {

/// x @ w, where x has any number of rows if `rows` is 0.
Graph one_product(int64_t rows, int64_t depth, int64_t cols) {
  Graph graph;
  Builder b(graph);
  Value* x =
      graph.add_input("x", {DType::f32, {rows > 0 ? Expr(rows) : graph.add_symbol(8), depth}});
  Value* w = graph.add_input("w", {DType::f32, {depth, cols}}, true);
  b.node("output", {{"x", b.linear(x, w)}}, {});
  return graph;
}

TEST(Engine, WeightsStoredByInputGetATransposedCopy) {
  constexpr int64_t kDepth = 1024, kCols = 2048;
  const Inputs inputs{{4, kDepth}, {kDepth, kCols}};
  engine::Package package{{{"x"}, {"y"}, ""}};
  for (const int64_t rows : {1, 0})
    package.programs.push_back({one_product(rows, kDepth, kCols), {size_t{0}, "w"}});
  engine::Package::Constants constants;
  const store::Path path =
      std::filesystem::temp_directory_path() / str("strop-by-input-", getpid());
  store::write_file(
      path,
      {.entries = {{"w", &store::ElementType::with_name("float32"), {kDepth, kCols}}},
       .metadata = {{engine::Package::kKey, package.encode("strop", constants)}}},
      [&](size_t, int64_t offset, std::span<std::byte> to) {
        std::copy_n(inputs.actuals[1].data + offset, to.size(), to.data());
      },
      [](int64_t) {});
  const store::Reader file(path);
  std::filesystem::remove(path);
  engine::MappedFile mapped(file, {.threads = 1, .verify = false});
  const auto loaded = mapped.load(file, engine::Package::kKey);
  EXPECT_EQ(describe(loaded->variants()[0].graph()).find("pack_transposed"), std::string::npos);
  EXPECT_NE(describe(loaded->variants()[1].graph()).find("pack_transposed"), std::string::npos);

  const engine::View x = engine::View::of(engine::Tensor::view(inputs.data[0], {4, kDepth}));
  std::vector<engine::View> results;
  loaded->run({&x, 1}, mapped.pool(), results);
  const auto* y = reinterpret_cast<const float*>(results.at(0).data.get());
  Doubles expected(16);
  for (int64_t i = 0; i < 16 * kDepth; ++i)
    expected[i % 16] += inputs.data[0][i / 16] * inputs.data[1][i / 16 * kCols + i % 16];
  expect_close({y, y + 16}, expected, 1e-4);
}

TEST(Engine, AnOriginalStaysIfAnyProgramReadsIt) {
  const Inputs inputs{{4, 32}, {32, 32}};
  FreshThreads pool(1);
  for (const Precision second : {Precision::int8, Precision::int4, Precision::full}) {
    std::array graphs{one_product(4, 32, 32), one_product(0, 32, 32)};
    std::array<std::vector<engine::Source>, 2> sources;
    sources.fill({size_t{0}, "w"});
    Fusions fusions;
    quantize_weights(graphs[0], std::array<Quantization, 2>{{{}, {Precision::int8}}}, fusions);
    quantize_weights(graphs[1], std::array<Quantization, 2>{{{}, {second}}}, fusions);
    const std::array<StoredProgram, 2> programs{
        {{&graphs[0], &sources[0]}, {&graphs[1], &sources[1]}}};
    const Omission omission =
        omit_originals(programs, [&](const std::string&) { return inputs.actuals[1]; }, pool);
    EXPECT_EQ(omission.originals.contains("w"), second != Precision::full);
    EXPECT_EQ(omission.copies.size(),
              second == Precision::full ? 0 : 1 + static_cast<size_t>(second == Precision::int4));
    if (second == Precision::full) continue;
    dequantize_weights(graphs[0]);
    EXPECT_NE(error_of([&] { Program(std::move(graphs[0])); }).find("keep_originals=False"),
              std::string::npos);
  }
}

}  // namespace
}  // namespace strop::testing
