#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace strop::ops {

using Definitions = std::vector<std::pair<std::string_view, Op>>;

/// What a text argument means. Programs come from files, so it may be none of the choices.
template <class T>
T one_of(const Argument& given, std::initializer_list<std::pair<std::string_view, T>> choices) {
  for (const auto& [name, meaning] : choices) {
    if (name == given.text()) return meaning;
  }
  fail("there is no kind '", given.text(), "'");
}

// One for each file of ops.
Definitions attention();
Definitions checks();
Definitions convolution();
Definitions convolution_gradients();
Definitions dropout();
Definitions elementwise();
Definitions feature_lists();
Definitions indexing();
Definitions lookup();
Definitions matmul();
Definitions movement();
Definitions narrow();
Definitions normalisation();
Definitions normalisation_gradients();
Definitions padding();
Definitions pooling();
Definitions recurrence();
Definitions reduction();
Definitions resampling();
Definitions views();

}  // namespace strop::ops
