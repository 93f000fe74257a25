#pragma once

#include "kernels/attention.h"

// Attention for the few queries of a decoder's step, which is bound by reading the KV cache. Heads
// that share keys read them once, and threads take different runs of keys, as in Flash-Decoding.
// It has no dropout, statistics or spans.
namespace strop::kernels {

inline bool is_step(const Attention& problem) { return problem.queries <= 4 && !problem.causal; }

/// Only the sizes are read. Fewer keys need no more.
int64_t step_partial_floats(const Attention& problem);
int64_t step_scratch_bytes(const Attention& problem);

/// The result does not depend on the size of the team.
void attend_step(const Attention& problem, float* partials, const Team& team);

}  // namespace strop::kernels
