#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "features/pipeline.h"

namespace strop::features {

/// What is known about an input before its sizes are.
struct Operand {
  DType dtype;
  int64_t rank;
  std::optional<std::pair<DType, int64_t>> offsets;  ///< A list's: their type and rank.
};

/// The type of a feature's values, and how their sizes follow from those of one input.
struct Form {
  enum class Extent : uint8_t {
    same,    ///< The sizes of that input's values.
    rows,    ///< One value for each of its rows.
    varies,  ///< A list whose length depends on the data.
  };
  DType dtype;
  bool is_list;
  size_t input;
  Extent extent = Extent::same;
  Dims more;  ///< Sizes that come after those.
};

/// One for each feature. Throws, naming it, if a step cannot take what it is given.
std::vector<Form> forms_of(const Pipeline& pipeline, std::span<const Operand> inputs);

}  // namespace strop::features
