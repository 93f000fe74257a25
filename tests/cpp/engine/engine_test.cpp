#include "strop/engine.h"

#include <cstring>
#include <latch>

#include "kernels/targets.h"
#include "store/reader.h"
#include "support.h"

namespace strop::testing {
namespace {

store::Path data(const std::string& name) {
  return store::Path(STROP_TEST_DATA) / "format-1" / (name + ".safetensors");
}

engine::Tensors tensors_in(const std::string& name) {
  const store::Reader file(data(name));
  engine::Tensors tensors;
  for (const store::Entry& entry : file.header().entries) {
    const auto dtype =
        static_cast<engine::DType>(dtype_named(entry.type->name).value_or(DType::u8));
    engine::Tensor& tensor = tensors.try_emplace(entry.name, dtype, entry.sizes).first->second;
    file.read_part(entry, 0,
                   std::span(static_cast<std::byte*>(tensor.mutable_data()), entry.bytes));
  }
  return tensors;
}

TEST(Threads, EightShareEachFileOfFormatOne) {
  for (const std::string name : {"images", "text", "ranking", "narrow", "training"}) {
    const auto model = engine::Model::open(data(name), {.threads = 12});
    const engine::Tensors inputs = tensors_in(name + ".input");
    const engine::Tensors expected = tensors_in(name + ".output");
    std::latch start(8);
    const auto serve = [&] {
      start.arrive_and_wait();
      const engine::Tensors results = model.run(inputs);
      model.run(inputs);
      ASSERT_EQ(results.size(), expected.size());
      for (const auto& [key, want] : expected) {
        const engine::Tensor& got = results.at(key);
        ASSERT_EQ(got.sizes(), want.sizes());
        if (want.dtype() != engine::DType::float32) {
          EXPECT_EQ(std::memcmp(got.data(), want.data(), want.bytes()), 0);
          continue;
        }
        const auto values = got.values<float>();
        expect_close({values.begin(), values.end()},
                     {want.values<float>().begin(), want.values<float>().end()});
      }
    };
    std::array<std::jthread, 8> threads;
    for (std::jthread& thread : threads) thread = std::jthread(serve);
  }
}

// These fix the layouts of what the portable ops make.
TEST(Engine, FilesWithoutOriginalsRunOnEveryTarget) {
  const store::Path folder = store::Path(STROP_TEST_DATA) / "format-2";
  const auto generated = [](const store::Path& path) {
    const auto generator = engine::Generator::open(path, {.threads = 1});
    engine::GenerationSettings settings = generator.settings();
    settings.max_new_tokens = 3;
    return generator.generate(Dims{5, 6, 7}, settings).ids;
  };
  const engine::Tensors inputs = tensors_in("narrow.input");
  const engine::Tensors expected = tensors_in("narrow.output");
  on_every_unit([&] {
    const auto model = engine::Model::open(folder / "narrow.safetensors", {.threads = 1});
    for (const auto& [key, got] : model.run(inputs)) {
      const auto values = got.values<float>();
      const auto want = expected.at(key).values<float>();
      expect_close({values.begin(), values.end()}, {want.begin(), want.end()});
    }
  });
  EXPECT_EQ(generated(folder / "mixtral-int4.safetensors"),
            generated(folder / "../generating/mixtral-int4.safetensors"));
}

TEST(Engine, StoredInt8ConvolutionsRunOnEveryTarget) {
  const engine::Tensors inputs = tensors_in("../format-2/convolutions.input");
  const engine::Tensors expected = tensors_in("../format-2/convolutions.output");
  const auto want = expected.at("output").values<float>();
  on_every_unit([&] {
    const auto model = engine::Model::open(data("../format-2/convolutions"), {.threads = 1});
    const engine::Tensors results = model.run(inputs);
    const auto got = results.at("output").values<float>();
    // Another target may round an activation to the next byte.
    expect_close({got.begin(), got.end()}, {want.begin(), want.end()}, 2e-3);
  });
}

TEST(Engine, ATensorConvertsToAndFromHalfPrecision) {
  const Floats given{1.00390625F, -3, 70000};
  const auto through = [&](engine::DType dtype) {
    const auto back = engine::Tensor::view(given, {3}).to(dtype).to(engine::DType::float32);
    return Floats(back.values<float>().begin(), back.values<float>().end());
  };
  EXPECT_EQ(through(engine::DType::bfloat16), (Floats{1, -3, 70144}));
  EXPECT_EQ(through(engine::DType::float16), (Floats{1.00390625F, -3, INFINITY}));
  EXPECT_THROW(through(engine::DType::int32), engine::Error);
}

TEST(Engine, ErrorsSayWhatIsAtFault) {
  using Kind = engine::Error::Kind;
  const auto kind_of = [](const auto& body) {
    try {
      body();
    } catch (const engine::Error& error) {
      return std::optional(error.kind());
    }
    return std::optional<Kind>();
  };
  EXPECT_EQ(kind_of([] { engine::Model::open(data("absent")); }), Kind::file);
  EXPECT_EQ(kind_of([] { engine::Model::open(data("text.input")); }), Kind::file);
  const auto model = engine::Model::open(data("text"));
  EXPECT_EQ(model.inputs().at(0).sizes, (Dims{-1, -1}));
  const Dims ids{1, 1000};
  EXPECT_EQ(kind_of([&] { model.run({}); }), Kind::input);
  EXPECT_EQ(kind_of([&] { model.run({{"ids", engine::Tensor::view(ids, {1, 2})}}); }), Kind::input);
  EXPECT_EQ(kind_of([&] { engine::Tensor::view(ids, {3}); }), Kind::input);
}

}  // namespace
}  // namespace strop::testing
