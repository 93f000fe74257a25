#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

// Dispatch state and the weight watcher, which rely on torch's private C++ API.
namespace strop {

/// Why this thread's ops must reach torch one by one (a tracer, a dispatch mode, vmap); or null.
const char* thread_needs_eager();

/// Whether the engine may read this tensor's memory directly.
bool is_plain_cpu_tensor(const at::Tensor& tensor);

/// Tells autograd that the tensor was written to behind its back.
void note_write(const at::Tensor& tensor);

/// Another storage of the same memory. Torch copies it when either is about to be written to,
/// unless the other has gone. Only the first call for some memory changes `storage`.
c10::Storage copy_on_write(const c10::Storage& storage);
bool is_copy_on_write(const c10::Storage& storage);

// Callers of the rest take turns. In Python, the GIL sees to that.

/// A number that changes whenever the parameter's elements may have; zero if there is no telling.
///
/// Version counters miss writes through `.data` and by fused optimizers. So the storage is marked
/// copy-on-write with no other owner: torch clears that mark, without copying, whenever anything
/// asks to write. Shared memory and memory that numpy can reach are never marked, and there is no
/// telling for the mapping of a file that has been written to.
uint64_t watch(const at::Tensor& parameter);

/// Whether a watched parameter's memory may have been lent, as through DLPack, before it was
/// marked: something has held it ever since, besides its owner and the one call that asks. Lending
/// it later clears the mark.
bool may_be_lent(const at::Tensor& parameter);

/// Clears the mark.
void unwatch(const at::Tensor& parameter);

/// In bytes. Asking whether a file has changed takes a system call, so a smaller parameter is
/// copied.
constexpr size_t kLeastLeftInFile = size_t{1} << 20;

/// Gives a parameter that is privately mapped from a file, as `from_pretrained` leaves it, memory
/// that can be watched: a mapping of its own, or a copy. Does nothing to any other.
void own_mapped_memory(const at::Tensor& parameter);

/// Autograd's count of writes. A tensor made under inference mode has none, and gives 0.
inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace strop
