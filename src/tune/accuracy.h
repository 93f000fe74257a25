#pragma once

#include <span>
#include <vector>

#include "base/function_ref.h"

namespace strop::tune {

/// The L2 norm of the difference over that of `expected`. Values that are not finite must be the
/// same in both, or it is infinite.
double relative_error(std::span<const double> actual, std::span<const double> expected);

/// The error of the whole model when the layers of these numbers are lossy.
using ErrorWith = FunctionRef<double(const std::vector<size_t>&)>;

/// Chooses the layers to make lossy, so as to save the most within `tolerance`.
///
/// Errors of different layers add roughly as squares. So each layer's is measured alone, layers are
/// ranked by that square over their saving, and the longest run of them that passes is found by
/// bisection; all on `searched`. The choice must then pass on `held_out`, or it is cut back. It
/// measures fewer layers alone once `has_time` says no.
std::vector<size_t> choose_layers(std::span<const double> savings, double tolerance,
                                  ErrorWith searched, ErrorWith held_out,
                                  FunctionRef<bool()> has_time);

}  // namespace strop::tune
