#pragma once

#include "store/reader.h"

namespace strop::store {

/// Fills `to` with the bytes of the entry of this number, from `offset` on. Each entry is asked for
/// in order, a block at a time.
using Source = FunctionRef<void(size_t entry, int64_t offset, std::span<std::byte> to)>;

/// Replaces the file atomically. The header's entries need only names, types and sizes.
void write_file(const Path& path, Header header, Source source, Progress progress);

}  // namespace strop::store
