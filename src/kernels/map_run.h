#pragma once

#include "kernels/map.h"

namespace strop::kernels {

/// Stack space for all of a map's registers.
inline constexpr int64_t kRegisterFileBytes = 24 << 10;
inline constexpr int kMaxRegisters = 56;

/// The vector half of `Map`; map.cpp translates calls into the code that this runs.
void run_map(const Map::Code& code, int64_t rows, int64_t cols, const Block* inputs, Block output);

/// The function that does `first`, and then `second` with that as its first argument; or null.
const Function* find_run(const Function& first, const Function& second);

}  // namespace strop::kernels
