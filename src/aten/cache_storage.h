#pragma once

#include <c10/core/Storage.h>

// The memory of KV caches. A cache that is one token longer shares the memory of the one before,
// copy-on-write, so that whoever has kept either can read it and write to it as a tensor of its
// own.
namespace strop {

/// With room after it.
c10::Storage cache_storage(int64_t bytes);

/// A storage of `bytes` that starts with the same `kept` bytes. It is empty unless `storage` is a
/// cache that has not been written to, has room, and has not been extended beyond `kept` before.
c10::Storage extended_storage(const c10::Storage& storage, int64_t kept, int64_t bytes);

}  // namespace strop
