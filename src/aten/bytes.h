#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>

namespace strop {

/// The memory of a contiguous tensor, on any device. Autograd does not see a write to it.
inline at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.variable_data().as_strided({tensor.numel()}, {1}).view(at::kByte);
}

/// Of two contiguous tensors of one type and size, on one device.
inline bool has_same_bytes(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0) return true;
  if (a.is_cpu()) return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
  return as_bytes(a).equal(as_bytes(b));
}

}  // namespace strop
