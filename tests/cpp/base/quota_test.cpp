#include "base/quota.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "support.h"

namespace strop::testing {
namespace {

/// The quota on a machine that has these files, by their paths under /sys/fs/cgroup.
Quota quota_of(const std::string& groups, const std::string& mounts,
               const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / str("strop-quota-", getpid());
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  };
  write("proc/self/cgroup", groups);
  write("proc/self/mountinfo", "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n" + mounts);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  const Quota quota = Quota::read(root);
  std::filesystem::remove_all(root);
  return quota;
}

constexpr const char* kUnified = "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw";

TEST(Quota, TheTightestAncestorWins) {
  const Quota quota = quota_of("0::/pod/app/worker", kUnified,
                               {{"pod/cpu.max", "250000 100000"},
                                {"pod/memory.max", "9000"},
                                {"pod/app/cpu.max", "800000 100000"},
                                {"pod/app/memory.max", "7000"},
                                {"pod/app/worker/cpu.max", "max 100000"},
                                {"pod/app/worker/memory.max", "max"},
                                {"other/cpu.max", "1 100000"}});
  EXPECT_EQ(quota.processors, 3);
  EXPECT_EQ(quota.memory, 7000);
}

TEST(Quota, AContainerSeesItsGroupAsTheRoot) {
  const Quota quota =
      quota_of("0::/", kUnified,
               {{"cpu.max", "10000 100000"}, {"memory.max", "9000"}, {"memory.high", "8000"}});
  EXPECT_EQ(quota.processors, 1);
  EXPECT_EQ(quota.memory, 8000);
}

TEST(Quota, VersionOneHasAMountForEachController) {
  const Quota quota =
      quota_of("5:cpuset:/other\n4:memory:/a b/c\n3:cpu,cpuacct:/docker/1/job\n0::/",
               "31 22 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
               "32 22 0:28 /docker/1 /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
               "33 22 0:29 /a\\040b /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
               {{"cpuset/other/cpu.cfs_quota_us", "1"},
                {"cpuset/other/cpu.cfs_period_us", "1"},
                {"cpu/cpu.cfs_quota_us", "200000"},
                {"cpu/cpu.cfs_period_us", "50000"},
                {"cpu/job/cpu.cfs_quota_us", "-1"},
                {"cpu/job/cpu.cfs_period_us", "100000"},
                {"memory/memory.limit_in_bytes", "9000"},
                {"memory/c/memory.stat", "cache 1\nhierarchical_memory_limit 6000"}});
  EXPECT_EQ(quota.processors, 4);
  EXPECT_EQ(quota.memory, 6000);
}

TEST(Quota, WhatIsMissingDamagedOrAnothersIsNoLimit) {
  for (const Quota& quota :
       {Quota::read("/nowhere"), quota_of("", "", {}), quota_of("0::/gone", kUnified, {}),
        quota_of("0::/", kUnified, {{"cpu.max", "100000 0"}, {"memory.max", "lots"}}),
        quota_of("0::/../outside", kUnified, {{"cpu.max", "1 1"}}),
        quota_of("0::/ab", "30 22 0:26 /a /sys/fs/cgroup rw - cgroup2 none rw",
                 {{"cpu.max", "1 1"}}),
        quota_of("4:memory:/", "33 22 0:29 / /sys/fs/cgroup rw - cgroup cgroup rw,memory",
                 {{"memory.limit_in_bytes", "9223372036854771712"}})}) {
    EXPECT_FALSE(quota.processors || quota.memory);
  }
}

}  // namespace
}  // namespace strop::testing
