#include "store/header.h"
#include "store/names.h"
#include "support.h"

namespace strop::testing {
namespace {

TEST(Store, AHeaderMustCoverItsDataExactly) {
  const auto refusal = [](const std::string& entries, int64_t bytes) {
    return error_of([&] { store::Header::parse("{" + entries + "}", bytes); });
  };
  const std::string a = R"("a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  EXPECT_EQ(refusal(a, 4), "no error");
  EXPECT_EQ(refusal(a, 5), "it has 1 bytes after its last tensor");
  EXPECT_EQ(refusal(a + "," + a, 4), "its tensors overlap or leave a gap, at byte 0 of the data");
  EXPECT_EQ(
      refusal(R"("a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]})", 0),
      "a tensor has too many elements");
  EXPECT_EQ(refusal(R"("__metadata__":{"strop.version":"2"})", 0),
            "it is damaged, or it has format version 2, and this release of Strop reads up to 1");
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
