#pragma once

#include "base/team.h"
#include "features/batch.h"
#include "features/forms.h"

namespace strop::features {

/// The sizes of a dense feature.
Dims dense_sizes(const Form& form, std::span<const int64_t> input_sizes, int64_t rows);

/// The cost of a feature whose input has `count` values, roughly.
double cycles_of(const Chain& chain, int64_t count);

/// Checks the batch, and computes every feature. Its values go, contiguous, where `place(feature,
/// count)` says, which is called on this thread. A list's int64 offsets, or else its int32 lengths,
/// go to its entry of `bounds`. Throws, naming the feature, on bad input.
void apply(const Batch& batch, std::span<const Form> forms, std::span<std::byte* const> bounds,
           bool use_offsets, FunctionRef<std::byte*(size_t, int64_t)> place, const Team& team);

}  // namespace strop::features
