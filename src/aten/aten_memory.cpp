#include "aten/aten_memory.h"

#include <algorithm>
#include <array>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "aten/cache_storage.h"
#include "aten/result_memory.h"

namespace strop {
namespace {

// In the order of DType.
constexpr std::array kTorchTypes{c10::kFloat, c10::kDouble, c10::kHalf, c10::kBFloat16, c10::kLong,
                                 c10::kInt,   c10::kShort,  c10::kChar, c10::kByte,     c10::kBool};

}  // namespace

c10::ScalarType to_torch(DType dtype) { return kTorchTypes[static_cast<size_t>(dtype)]; }

std::optional<DType> from_torch(c10::ScalarType type) {
  const auto* found = std::ranges::find(kTorchTypes, type);
  if (found == kTorchTypes.end()) return std::nullopt;
  return static_cast<DType>(found - kTorchTypes.begin());
}

std::byte* AtenMemory::allocate(int buffer, int64_t bytes) {
  Slot& slot = slots_[buffer];
  slot = {c10::Storage(c10::Storage::use_byte_size_t(), bytes, result_allocator(),
                       /*resizable=*/true)};
  return static_cast<std::byte*>(slot.storage.mutable_data());
}

std::byte* AtenMemory::allocate_cache(int buffer, int64_t bytes) {
  const Slot& slot = slots_[buffer] = {cache_storage(bytes)};
  return static_cast<std::byte*>(const_cast<void*>(slot.storage.data()));
}

std::byte* AtenMemory::extend_cache(int buffer, int past, int64_t kept, int64_t bytes) {
  const int64_t start = slots_[past].start;
  c10::Storage longer = extended_storage(slots_[past].storage, start + kept, start + bytes);
  if (!longer) return nullptr;
  const Slot& slot = slots_[buffer] = {std::move(longer), start};
  return static_cast<std::byte*>(const_cast<void*>(slot.storage.data())) + start;
}

kernels::Arithmetic AtenMemory::float32_products() const {
  // `set_float32_matmul_precision` sets this, which is what eager's products on the CPU heed.
  const at::Float32Precision allowed =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
  return allowed == at::Float32Precision::BF16   ? kernels::Arithmetic::medium
         : allowed == at::Float32Precision::TF32 ? kernels::Arithmetic::high
                                                 : kernels::Arithmetic::highest;
}

uint64_t AtenMemory::draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

std::byte* AtenMemory::hold_memory(int buffer, const at::Tensor& tensor) {
  Slot& slot = slots_[buffer];
  slot.storage = tensor.storage();
  slot.start = tensor.storage_offset() * static_cast<int64_t>(tensor.itemsize());
  // Asking for a mutable pointer would count as a write to a watched weight. No kernel writes here.
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
}

c10::IValue AtenMemory::get(const Held& held) const {
  const Tensor& view = held.tensor;
  const Slot& slot = slots_[view.address.buffer];
  if (held.opaque) return slot.opaque;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(slot.storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(to_torch(view.dtype)));
  const int64_t length = static_cast<int64_t>(slot.storage.nbytes()) / size_of(view.dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      view.is_ragged ? c10::IntArrayRef(length) : c10::IntArrayRef(view.sizes), view.strides,
      (slot.start + view.address.bytes) / size_of(view.dtype));
  return tensor;
}

}  // namespace strop
