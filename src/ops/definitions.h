#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace strop::ops {

/// Each file of src/ops/native has a function of the file's name, which returns its ops. The build
/// finds them.
using Definitions = std::vector<Op>;

/// What a text argument means. Programs come from files, so it may be none of the choices.
template <class T>
T one_of(const Argument& given, std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& [name, meaning] : choices) {
    if (name == given.text()) return meaning;
  }
  fail("there is no kind '", given.text(), "'");
}

// What many ops have as their `results`, their `first_inner_dim` or their `takes_loose`.

inline Types like_x(const ArgumentView& arguments) { return {arguments.type("x")}; }
inline Types floats_like_x(const ArgumentView& arguments) {
  return {{DType::f32, arguments.sizes("x")}};
}
inline int64_t last_dim(const Node& node) { return node.result()->rank() - 1; }
inline int64_t no_dim(const Node& node) { return node.result()->rank(); }
inline int64_t argument_dim(const Node& node) { return node["dim"].integer(); }
inline bool always(const Node& /*node*/) { return true; }

/// The end of the schema of an op that has an `ArithmeticArgument`.
inline std::string with_arithmetic(const std::string& start) {
  return start + ", [str arithmetic], [str precision])";
}

}  // namespace strop::ops
