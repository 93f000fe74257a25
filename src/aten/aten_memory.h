#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <vector>

#include "runtime/call_memory.h"

namespace strop {

c10::ScalarType to_torch(DType dtype);
std::optional<DType> from_torch(c10::ScalarType type);

/// Holds one call's buffers as torch's own storages, so that whatever ATen or the caller keeps of
/// them stays valid.
class AtenMemory final : public CallMemory {
 public:
  /// Forgets everything, but keeps its own memory for the next call.
  void clear() { slots_.clear(); }
  void resize(size_t buffers) { slots_.resize(buffers); }

  std::byte* allocate(int buffer, int64_t bytes) override;
  std::byte* allocate_cache(int buffer, int64_t bytes) override;
  std::byte* extend_cache(int buffer, int past, int64_t kept, int64_t bytes) override;
  void release(int buffer) override { slots_[buffer] = {}; }
  uint64_t draw_seed() override;
  kernels::Arithmetic float32_products() const override;

  /// Holds a tensor's memory as `buffer`, which starts at the tensor's first element.
  std::byte* hold_memory(int buffer, const at::Tensor& tensor);
  void hold_opaque(int buffer, c10::IValue value) { slots_[buffer].opaque = std::move(value); }

  /// The opaque value, or a new tensor that views the buffer.
  c10::IValue get(const Held& held) const;

 private:
  struct Slot {
    c10::Storage storage;
    int64_t start = 0;  // In bytes.
    c10::IValue opaque;
  };
  std::vector<Slot> slots_;
};

}  // namespace strop
