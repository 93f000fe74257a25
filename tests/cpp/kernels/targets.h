#pragma once

#include <hwy/targets.h>

#include "kernels/matrix.h"
#include "support.h"

namespace strop::testing {

/// Runs `body` once for each SIMD target that was built and that this machine has.
template <class Body>
void on_every_target(const Body& body) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().DeInit();
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
  hwy::GetChosenTarget().DeInit();
}

/// An epilogue that shows whether each element is reported exactly once, after it is complete.
inline void add_one(Floats& out, int64_t stride, const kernels::Rectangle& area) {
  for (int64_t r = area.row; r < area.row + area.rows; ++r) {
    for (int64_t c = area.col; c < area.col + area.cols; ++c) out[r * stride + c] += 1;
  }
}

}  // namespace strop::testing
