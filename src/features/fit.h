#pragma once

#include "features/batch.h"

namespace strop::features {

/// New contents for each table that the declaration leaves to be fitted, and nothing for the
/// others. A step is fitted to what the steps before it make of the batch. NaN and infinity are
/// left out.
std::vector<std::optional<Array>> fit(const Batch& batch);

}  // namespace strop::features
