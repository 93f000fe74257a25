#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace strop {

/// A cache line, and the widest vector.
inline constexpr int64_t kAlignment = 64;

/// Aligned, uninitialised bytes. Large blocks ask for huge pages.
class Memory {
 public:
  Memory() = default;
  explicit Memory(int64_t size);

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return size_; }

 private:
  struct Free {
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
  int64_t size_ = 0;
};

/// The most that one cache, or one program's optional copies, may take: a sixteenth of the
/// machine's, or of the container's.
int64_t spare_memory();

}  // namespace strop
