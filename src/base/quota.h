#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace strop {

/// What a process's control groups allow it: the tightest limit of any, ancestors included.
struct Quota {
  std::optional<int> processors;  ///< Their time, rounded up to whole ones.
  std::optional<int64_t> memory;

  /// Of cgroups v1 and v2. `root` is the folder that has `proc` and `sys`. What cannot be read is
  /// no limit.
  static Quota read(const std::string& root = "");
};

/// Those that this process may run on, or its quota if that is less.
int usable_processors();

}  // namespace strop
