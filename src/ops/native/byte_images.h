#pragma once

#include "ops/planning.h"

namespace strop {

/// Plans a `conv` that has the argument int8, with a result in floats.
void plan_int8_conv(Planning& planning, const Node& conv);

}  // namespace strop
