#include "aten/fingerprint.h"

#include "aten/bytes.h"
#include "aten/internals.h"
#include "aten/torch_pool.h"
#include "store/header.h"

namespace strop {
namespace {

/// From a tensor's first element to its last.
std::span<const std::byte> memory_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return {static_cast<const std::byte*>(tensor.const_data_ptr()),
          tensor.numel() == 0 ? 0 : (last + 1) * tensor.itemsize()};
}

uint32_t checksum_of_part(std::span<const std::byte> bytes, size_t part, size_t parts) {
  const size_t begin = bytes.size() * part / parts;
  return store::checksum(bytes.subspan(begin, bytes.size() * (part + 1) / parts - begin));
}

/// Up to 64, and one for every 16 KiB.
std::vector<uint32_t> checksums_of_parts(std::span<const std::byte> bytes) {
  std::vector<uint32_t> sums(std::clamp<size_t>(bytes.size() >> 14U, 1, 64));
  Team::gather(torch_pool(), sums.size() > 8 ? torch_pool().size() : 1, nullptr, 0,
               [&](const Team& team) {
                 team.parallel_for(std::ssize(sums), [&](int64_t i, const Team&) {
                   sums[i] = checksum_of_part(bytes, i, sums.size());
                 });
               });
  return sums;
}

bool has_elements(const at::Tensor& tensor) {
  return !tensor.is_meta() && tensor.layout() == c10::kStrided;
}

uint32_t checksum_of(const at::Tensor& tensor) {
  if (!has_elements(tensor)) return 0;
  const at::Tensor plain =
      tensor.is_cpu() && tensor.is_contiguous() ? tensor : tensor.detach().cpu().contiguous();
  return store::checksum({static_cast<const std::byte*>(plain.const_data_ptr()), plain.nbytes()});
}

/// A hash of a few places. Torch does not see a write through a pointer that it gave out
/// earlier, but one that renews the whole weight shows here.
uint64_t sample_of(const at::Tensor& parameter) {
  const auto memory = memory_of(parameter);
  uint64_t mixed = 0;
  if (memory.size() < sizeof mixed) return 0;
  for (size_t i = 0; i < 3; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, memory.data() + (memory.size() - sizeof word) * i / 2, sizeof word);
    mixed = (mixed ^ word) * 0x9e3779b97f4a7c15;
    mixed ^= mixed >> 32U;
  }
  return mixed;
}

}  // namespace

uint64_t stamp_of(const at::Tensor& parameter) {
  uint64_t stamp = watch(parameter);
  if (stamp != 0) return (stamp * 0x9e3779b97f4a7c15 + sample_of(parameter)) >> 1U | 1U;
  for (const uint32_t sum : checksums_of_parts(memory_of(parameter)))
    stamp = stamp * 0x100000001b3 + sum;
  return stamp | uint64_t{1} << 63U;  // Those of watched weights are smaller.
}

Fingerprint::Fingerprint(const at::Tensor& tensor, bool is_parameter, bool in_turns)
    : is_parameter_(is_parameter),
      in_turns_(in_turns),
      dtype_(tensor.scalar_type()),
      device_(tensor.device()),
      sizes_(tensor.sizes()),
      checksum_(read(tensor, signs_of(tensor))) {
  if (!tensor.is_cpu() && has_elements(tensor))
    copy_ = tensor.detach().clone(c10::MemoryFormat::Contiguous);
}

Fingerprint::Signs Fingerprint::signs_of(const at::Tensor& tensor) const {
  if (!is_parameter_ || !is_plain_cpu_tensor(tensor)) return {};
  return {watch(tensor), version_of(tensor), tensor.const_data_ptr(),
          c10::DimVector(tensor.strides())};
}

uint32_t Fingerprint::read(const at::Tensor& tensor, const Signs& signs) {
  signs_ = signs;
  parts_.clear();
  if (in_turns_ && signs.stamp == 0 && signs.data != nullptr)
    parts_ = checksums_of_parts(memory_of(tensor));
  return checksum_of(tensor);
}

bool Fingerprint::holds(const at::Tensor& tensor) {
  if (tensor.scalar_type() != dtype_ || tensor.device() != device_ ||
      tensor.sizes() != c10::IntArrayRef(sizes_))
    return false;
  if (copy_.defined())
    return has_elements(tensor) && has_same_bytes(tensor.detach().contiguous(), copy_);
  if (const Signs signs = signs_of(tensor); signs != signs_ || !looks_unchanged(tensor)) {
    if (read(tensor, signs) == checksum_) return true;
    signs_ = {};
    parts_.clear();
    return false;
  }
  return true;
}

bool Fingerprint::looks_unchanged(const at::Tensor& tensor) {
  if (parts_.empty()) return signs_.stamp != 0;
  const size_t part = turn_++ % parts_.size();
  return checksum_of_part(memory_of(tensor), part, parts_.size()) == parts_[part];
}

}  // namespace strop
