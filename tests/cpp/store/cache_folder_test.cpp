#include "store/cache_folder.h"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support.h"

namespace strop::testing {
namespace {

namespace fs = std::filesystem;

class CacheFolderTest : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  const fs::path root = fs::temp_directory_path() / str("strop-cache-", getpid());
  const store::CacheFolder folder{root, 3500};
  const std::string kilobyte = std::string(1000, 'x');
};

TEST_F(CacheFolderTest, TheLeastRecentlyUsedEntryGoesFirst) {
  for (const char* variant : {"a", "b", "c"}) ASSERT_TRUE(folder.write("key", variant, kilobyte));
  folder.note_use("key-a.capture");
  ASSERT_TRUE(folder.write("other", "d", kilobyte));
  EXPECT_EQ(folder.names("key"), std::vector<std::string>({"key-a.capture", "key-c.capture"}));
  EXPECT_FALSE(folder.write("key", "huge", std::string(4000, 'x')));
  EXPECT_EQ(folder.read("other-d.capture"), kilobyte);
}

TEST_F(CacheFolderTest, WhatIsCutRenamedOrOpenToOthersIsMissing) {
  const fs::path entry = root / "captures" / "key-a.capture";
  const auto is_missing_after = [&](const auto& change) {
    EXPECT_TRUE(folder.write("key", "a", kilobyte) && folder.read("key-a.capture") == kilobyte);
    change();
    return !folder.read("key-a.capture");
  };
  const auto open_up = [](const fs::path& path) {
    fs::permissions(path, fs::perms::others_write, fs::perm_options::add);
  };
  ASSERT_TRUE(folder.write("key", "b", kilobyte));
  EXPECT_TRUE(is_missing_after([&] { fs::resize_file(entry, 500); }));
  EXPECT_TRUE(is_missing_after([&] { fs::resize_file(entry, 0); }));
  EXPECT_TRUE(is_missing_after([&] { fs::rename(root / "captures" / "key-b.capture", entry); }));
  EXPECT_TRUE(is_missing_after([&] { open_up(entry); }));
  EXPECT_FALSE(is_missing_after([] {}));
  open_up(root / "captures");
  EXPECT_TRUE(folder.names("key").empty() && !folder.write("key", "c", kilobyte));
}

TEST_F(CacheFolderTest, AFullDiskKeepsTheOldEntry) {
  ASSERT_TRUE(folder.write("key", "a", "old"));
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{100, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const bool is_written = folder.write("key", "a", kilobyte);
  setrlimit(RLIMIT_FSIZE, &before);
  std::ignore = std::signal(SIGXFSZ, handler);
  EXPECT_FALSE(is_written);
  EXPECT_EQ(folder.read("key-a.capture"), "old");
}

TEST_F(CacheFolderTest, WritersThatStartTogetherLeaveOnlyWholeEntries) {
  std::vector<std::jthread> writers;
  for (const char letter : {'a', 'b', 'c', 'd'}) {
    writers.emplace_back([&, letter] {
      for (int i = 0; i < 10; ++i) {
        EXPECT_TRUE(folder.write("key", "a", std::string(1000, letter)));
        const std::string found = folder.read("key-a.capture").value_or("missing");
        EXPECT_EQ(found, std::string(1000, found[0]));
      }
    });
  }
}

}  // namespace
}  // namespace strop::testing
