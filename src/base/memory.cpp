#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/quota.h"

namespace strop {

Memory::Memory(int64_t size) : size_(size) {
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = size >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kAlignment, std::max<int64_t>(size, 1)) != 0)
    throw OutOfMemory(size);
  data_.reset(static_cast<std::byte*>(data));
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, size / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Memory::Free::operator()(std::byte* data) const { std::free(data); }

int64_t spare_memory() {
  static const int64_t all = [] {
    const int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return std::min(bytes, Quota::read().memory.value_or(bytes));
  }();
  return all / 16;
}

}  // namespace strop
