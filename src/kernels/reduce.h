#pragma once

#include <cstdint>

#include "base/team.h"

namespace strop::kernels {

/// A contiguous tensor seen as three dimensions. Kernels here work along the middle one.
struct Axis {
  int64_t outer;
  int64_t length;
  int64_t inner;
};

enum class Reduction : uint8_t { sum, max, min };

/// `out` is `outer` x `inner`. A NaN wins a maximum or a minimum, which need `length` > 0.
void reduce(Reduction kind, Axis axis, const float* x, float* out, const Team& team);
void reduce(Reduction kind, Axis axis, const int64_t* x, int64_t* out, const Team& team);

/// The position of the first maximum or minimum.
void locate(Reduction kind, Axis axis, const float* x, int64_t* out, const Team& team);
void locate(Reduction kind, Axis axis, const int64_t* x, int64_t* out, const Team& team);

void running_sum(Axis axis, const float* x, float* out, const Team& team);
void running_sum(Axis axis, const int64_t* x, int64_t* out, const Team& team);

}  // namespace strop::kernels
