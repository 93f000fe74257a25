#include "aten/cache_storage.h"

#include <c10/core/CPUAllocator.h>

#include <unordered_map>

#include "aten/internals.h"
#include "base/memory.h"
#include "runtime/call_memory.h"
#include "runtime/lock.h"

namespace strop {
namespace {

struct CacheBlock {
  Memory memory;
  int64_t used;  // By the longest cache that there has been in it.
};

/// Never destroyed: caches may outlive everything else.
std::unordered_map<const void*, CacheBlock>& cache_blocks() {
  static auto* blocks = new std::unordered_map<const void*, CacheBlock>();
  return *blocks;
}

void free_cache_block(void* data) {
  Memory dropped;
  const auto lock = lock_runtime();
  dropped = std::move(cache_blocks().extract(data).mapped().memory);
}

}  // namespace

c10::Storage cache_storage(int64_t bytes) {
  Memory memory(cache_capacity(bytes));
  void* data = memory.data();
  {
    const auto lock = lock_runtime();
    cache_blocks().emplace(data, CacheBlock{std::move(memory), bytes});
  }
  return copy_on_write({c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
                        c10::DataPtr(data, data, free_cache_block, c10::kCPU),
                        c10::GetCPUAllocator(), /*resizable=*/true});
}

c10::Storage extended_storage(const c10::Storage& storage, int64_t kept, int64_t bytes) {
  if (!storage || !storage.resizable() || !is_copy_on_write(storage)) return {};
  {
    const auto lock = lock_runtime();
    const auto found = cache_blocks().find(storage.data());
    if (found == cache_blocks().end() || found->second.used != kept ||
        bytes > found->second.memory.size())
      return {};
    found->second.used = bytes;
  }
  c10::Storage longer = copy_on_write(storage);
  longer.set_nbytes(bytes);
  return longer;
}

}  // namespace strop
