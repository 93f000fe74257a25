#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "aten/executable.h"
#include "runtime/profile.h"
#include "runtime/weights.h"

namespace strop {

/// What belongs to one compiled module, since programs are shared between modules: its counters,
/// and the weights derived from its parameters. Callers take turns; in Python, the GIL sees to
/// that.
class ModuleCache {
 public:
  int64_t engine_calls = 0;
  std::map<std::string, int64_t> eager_calls;  ///< By reason.
  std::shared_ptr<Profile> profile;            ///< While it is being timed.
  /// Copies of weights that a program can do without are then made a few in each call.
  bool paces_copies = false;

  void note(const std::shared_ptr<const Executable>& executable);
  /// Those that it has run and that still exist, in the order of their first use.
  std::vector<std::shared_ptr<const Executable>> executables() const;

  /// Where the snapshot is kept that `executable` derives from the parameters of which `first` is
  /// one. A module's layers may share a program, so the program alone does not identify it.
  std::shared_ptr<const Weights>& weights(const std::shared_ptr<const Executable>& executable,
                                          const c10::Storage& first);
  std::vector<const Weights*> snapshots() const;
  int64_t weight_bytes() const;

  /// From now on, these parameters are to be read in fewer bits, and no others.
  void set_precisions(const std::vector<std::pair<at::Tensor, Quantization>>& precisions);
  void set_zeroes_padding(bool zeroes);
  /// Whether a program has read this parameter so.
  bool has_quantized(const at::Tensor& parameter) const;
  /// What to run in place of `executable` on these inputs, of which numbers are null.
  std::shared_ptr<const Executable> variant(const std::shared_ptr<const Executable>& executable,
                                            std::span<const at::Tensor* const> inputs,
                                            bool may_lay_out = true);

 private:
  struct Kept {
    std::weak_ptr<const Executable> executable;
    c10::weak_intrusive_ptr<c10::StorageImpl> first;
    std::shared_ptr<const Weights> weights;
  };

  struct Choice {
    at::Tensor parameter;  // Keeps the address from being reused.
    Quantization precision;
    bool is_used = false;
  };

  struct Variant {
    std::weak_ptr<const Executable> original;
    Executable::Variation variation;
    std::shared_ptr<const Executable> executable;
  };

  std::shared_ptr<const Executable> varied(const std::shared_ptr<const Executable>& original,
                                           const Executable::Variation& variation);

  std::unordered_map<const c10::TensorImpl*, Choice> choices_;
  bool zeroes_padding_ = false;
  std::vector<Variant> variants_;
  std::vector<std::weak_ptr<const Executable>> executables_;
  std::vector<Kept> kept_;
};

}  // namespace strop
