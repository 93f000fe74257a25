#pragma once

#include <string>
#include <string_view>

namespace strop {

/// Whether `inner` is `outer` or lies below it, by whole segments. "" is the root.
constexpr bool path_covers(std::string_view outer, std::string_view inner) {
  return outer.empty() ||
         (inner.starts_with(outer) && (inner.size() == outer.size() || inner[outer.size()] == '.'));
}

/// The path one level up; the root is its own parent.
constexpr std::string_view path_parent(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == std::string_view::npos ? 0 : dot);
}

inline std::string join_paths(std::string_view outer, std::string_view inner) {
  return std::string(outer).append(outer.empty() || inner.empty() ? "" : ".").append(inner);
}

/// The deepest path that covers both.
inline std::string common_path(std::string_view a, std::string_view b) {
  while (!path_covers(a, b)) a = path_parent(a);
  return std::string(a);
}

}  // namespace strop
