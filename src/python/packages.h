#pragma once

#include <ATen/core/Tensor.h>

#include "engine/package.h"

namespace strop {

using TensorsByName = std::map<std::string, at::Tensor>;

engine::Package parse_package(std::string_view text, const TensorsByName& constants);

}  // namespace strop
