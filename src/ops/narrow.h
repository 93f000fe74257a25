#pragma once

#include <string>

#include "kernels/narrow.h"

namespace strop {

using kernels::Precision;

/// "fp32", "int8" or "bf16". Throws on any other.
Precision precision_named(const std::string& name);
const char* name_of(Precision precision);

}  // namespace strop
