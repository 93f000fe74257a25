#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace strop {

/// A number, never zero, that changes with a plain CPU parameter's elements: what `watch` says
/// and a sample of them, or else a checksum of its memory.
uint64_t stamp_of(const at::Tensor& parameter);

/// Tells whether a tensor still has the values that it had. That is a few comparisons while its
/// memory is watched and untouched; otherwise its checksum is taken again. A tensor on another
/// device is compared there, with a copy. One that has moved has changed. Callers take turns.
class Fingerprint {
 public:
  /// Only a parameter may be watched; see `watch`. One that cannot be is read whole by each check,
  /// or with `in_turns` a 64th of it: a write to only a part may then take 64 checks to be seen.
  Fingerprint(const at::Tensor& tensor, bool is_parameter, bool in_turns);

  /// `tensor` need not be the same object.
  bool holds(const at::Tensor& tensor);
  /// Of its type, sizes and values, whatever its strides.
  uint32_t checksum() const { return checksum_; }

 private:
  /// What is known to change with the values, short of reading them.
  struct Signs {
    uint64_t stamp = 0;
    int64_t version = 0;
    const void* data = nullptr;
    c10::DimVector strides;

    bool operator==(const Signs&) const = default;
  };
  Signs signs_of(const at::Tensor& tensor) const;
  /// Takes the checksum, and those of the parts if it is to be checked in turns.
  uint32_t read(const at::Tensor& tensor, const Signs& signs);
  bool looks_unchanged(const at::Tensor& tensor);

  bool is_parameter_;
  bool in_turns_;
  c10::ScalarType dtype_;
  c10::Device device_;
  c10::DimVector sizes_;
  at::Tensor copy_;
  Signs signs_;
  std::vector<uint32_t> parts_;
  size_t turn_ = 0;
  uint32_t checksum_;
};

}  // namespace strop
