#pragma once

#include <span>
#include <string>
#include <vector>

namespace strop::store {

using Names = std::span<const std::string>;

/// For each of `paths`, the number of the longest of `keys` that covers it by whole segments, or
/// -1. Throws, suggesting the nearest, if a key is not "", one of `paths`, or above one.
std::vector<int64_t> cover_paths(Names keys, Names paths);

/// For each of a file's keys, the number of the name among `targets` that it stands for, or -1.
///
/// A segment that is one of `wrappers` may be a wrapper's or a real child's. It is read whichever
/// way matches more names. Throws if two ways match as many, or if two keys come to one name.
std::vector<int64_t> match_keys(Names keys, Names targets, Names wrappers);

}  // namespace strop::store
