#include <fstream>

#include "store/file.h"
#include "store/header.h"
#include "store/names.h"
#include "support.h"

namespace strop::testing {
namespace {

TEST(Store, ASaveRemovesWhatKilledWritersLeftAndNothingElse) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / str("strop-leftovers-", getpid());
  fs::create_directory(folder);
  const store::AtomicFile living(folder / "last", true);
  living.write(0, std::as_bytes(std::span("data")));
  const auto leave = [&](const std::string& name, int minutes_ago) {
    std::ofstream(folder / name) << "data";
    fs::last_write_time(folder / name,
                        fs::file_time_type::clock::now() - std::chrono::minutes(minutes_ago));
    return folder / name;
  };
  const fs::path killed = leave(living.temporary().stem().string() + "0.partial", 0);
  const fs::path old = leave(".strop-1-1.partial", 60);
  const fs::path recent = leave(".strop-1-2.partial", 0);
  store::AtomicFile(folder / "last").commit();
  EXPECT_TRUE(fs::exists(living.temporary()) && fs::exists(recent) && fs::exists(folder / "last"));
  EXPECT_FALSE(fs::exists(killed) || fs::exists(old));
  fs::remove_all(folder);
}

TEST(Store, AHeaderMustCoverItsDataExactly) {
  const auto refusal = [](const std::string& entries, int64_t bytes) {
    return error_of([&] { store::Header::parse("{" + entries + "}", bytes); });
  };
  const std::string a = R"("a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_EQ(refusal(a, 4), "no error");
  const auto with = [&](const std::string& field) {
    return a.substr(0, a.size() - 1) + field + "}";
  };
  EXPECT_EQ(refusal(with(R"(,"more":{"shape":[1,[2]]})"), 4), "no error");
  EXPECT_EQ(refusal(with(R"(,"shape":[1])"), 4), "its header's entry for 'a' has 'shape' twice");
  EXPECT_EQ(refusal(a + std::string("}\0", 2), 4), "its header is not valid JSON, at byte 54");
  EXPECT_EQ(refusal(a, 5), "it has 1 bytes after its last tensor");
  EXPECT_EQ(refusal(a + "," + a, 4), "its tensors overlap or leave a gap, at byte 0 of the data");
  EXPECT_EQ(
      refusal(R"("a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]})", 0),
      "a tensor has too many elements");
  EXPECT_EQ(refusal(R"("__metadata__":{"strop.version":"3"})", 0),
            "it is damaged, or it has format version 3, and this release of Strop reads up to 2");
}

TEST(Store, TheLongestKeyCoversAPath) {
  const std::vector<std::string> paths{"layer1.w", "layer10.w", "inner.layer1.w"};
  EXPECT_EQ(store::cover_paths(std::vector<std::string>{"layer1"}, paths), (Dims{0, -1, -1}));
  EXPECT_EQ(store::cover_paths(std::vector<std::string>{"inner.layer1", "", "inner"}, paths),
            (Dims{1, 1, 0}));
}

TEST(Store, KeysInsideAnUnknownFieldAreNotTheTensors) {
  const std::string text =
      R"({"a":{"dtype":"U8","shape":[2],"x":{"shape":3},"data_offsets":[0,2]}})";
  EXPECT_EQ(store::Header::parse(text, 2).entries.at(0).sizes, Dims{2});
}

}  // namespace
}  // namespace strop::testing
