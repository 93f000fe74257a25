#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "ops/op.h"

namespace strop::ops {

using Definitions = std::vector<std::pair<std::string_view, Op>>;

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
Definitions views();

}  // namespace strop::ops
