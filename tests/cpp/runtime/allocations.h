#pragma once

#include <cstdint>

namespace strop::testing {

/// How often this thread has called operator new.
int64_t allocations();

}  // namespace strop::testing
