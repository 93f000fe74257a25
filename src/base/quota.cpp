#include "base/quota.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

namespace strop {
namespace {

/// The empty name stands for cgroups v2, whose one hierarchy lists no controller.
bool lists(const std::string& controllers, const std::string& name) {
  return ("," + controllers + ",").find("," + name + ",") != std::string::npos;
}

/// In mountinfo, a space or a backslash is a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (size_t at = path.find('\\'); at != std::string::npos && at + 3 < path.size();
       at = path.find('\\', at + 1)) {
    const int code = (path[at + 1] - '0') * 64 + (path[at + 2] - '0') * 8 + (path[at + 3] - '0');
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

std::optional<std::string> own_group(const std::string& root, const std::string& controller) {
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

/// The folders of the process's group, and of the ancestors that it can see.
std::vector<std::string> group_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  const auto group = own_group(root, controller);
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string word;
    std::string top;
    std::string place;
    std::string type;
    std::string options;
    fields >> word >> word >> word >> top >> place;
    while (word != "-" && fields >> word) continue;
    fields >> type >> word >> options;
    if (controller.empty() ? type != "cgroup2" : type != "cgroup" || !lists(options, controller))
      continue;
    // A container's mount may start at its own group.
    top = top == "/" ? "" : unescaped(top);
    if (!(*group + "/").starts_with(top + "/") || group->starts_with("/..")) continue;
    const std::string folder = root + unescaped(place);
    for (std::string path = group->substr(top.size());; path.erase(path.rfind('/'))) {
      folders.push_back(folder + path);
      if (path.empty()) break;
    }
  }
  return folders;
}

/// Zero for what is missing, and for "max".
int64_t number_from(std::istream&& file) {
  int64_t number = 0;
  return file >> number ? number : 0;
}

void limit_memory(Quota& quota, int64_t bytes) {
  constexpr int64_t kUnlimited = int64_t{1} << 62;  // Version 1 says so with a huge number.
  if (bytes > 0 && bytes < quota.memory.value_or(kUnlimited)) quota.memory = bytes;
}

void limit_processors(Quota& quota, int64_t time, int64_t period) {
  if (time <= 0 || period <= 0) return;
  const int64_t whole = (time - 1) / period + 1;
  if (whole < quota.processors.value_or(INT_MAX)) quota.processors = static_cast<int>(whole);
}

}  // namespace

Quota Quota::read(const std::string& root) {
  Quota quota;
  for (const std::string& folder : group_folders(root, "")) {
    int64_t time = 0;
    int64_t period = 0;
    std::ifstream(folder + "/cpu.max") >> time >> period;
    limit_processors(quota, time, period);
    for (const char* name : {"/memory.max", "/memory.high"})
      limit_memory(quota, number_from(std::ifstream(folder + name)));
  }
  for (const std::string& folder : group_folders(root, "cpu")) {
    limit_processors(quota, number_from(std::ifstream(folder + "/cpu.cfs_quota_us")),
                     number_from(std::ifstream(folder + "/cpu.cfs_period_us")));
  }
  for (const std::string& folder : group_folders(root, "memory")) {
    limit_memory(quota, number_from(std::ifstream(folder + "/memory.limit_in_bytes")));
    std::ifstream statistics(folder + "/memory.stat");  // It tells of hidden ancestors too.
    std::string name;
    for (int64_t bytes = 0; statistics >> name >> bytes;) {
      if (name == "hierarchical_memory_limit") limit_memory(quota, bytes);
    }
  }
  return quota;
}

int usable_processors() {
  cpu_set_t set;
  const int allowed = sched_getaffinity(0, sizeof(set), &set) == 0
                          ? CPU_COUNT(&set)
                          : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(std::min(allowed, Quota::read().processors.value_or(allowed)), 1);
}

}  // namespace strop
