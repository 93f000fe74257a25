#pragma once

#include <mutex>

namespace strop {

/// Guards the runtime's pools and caches. It is never held while anything computes. It is one
/// lock so that `fork` can take it, and leave the child with all of them in order.
std::unique_lock<std::mutex> lock_runtime();

}  // namespace strop
