#pragma once

#include <c10/core/Storage.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/profile.h"
#include "runtime/weights.h"
#include "torch/executable.h"

namespace strop {

/// What belongs to one compiled module, since programs are shared between modules: its counters,
/// and the weights derived from its parameters. Callers take turns; in Python, the GIL sees to
/// that.
class Ledger {
 public:
  int64_t engine_calls = 0;
  std::map<std::string, int64_t> eager_calls;  ///< By reason.
  std::shared_ptr<Profile> profile;            ///< While it is being timed.

  void note(const std::shared_ptr<const Executable>& executable);
  /// Those that it has run and that still exist, in the order of their first use.
  std::vector<std::shared_ptr<const Executable>> executables() const;

  /// Where the snapshot is kept that `executable` derives from the parameters of which `first` is
  /// one. A module's layers may share a program, so the program alone does not identify it.
  std::shared_ptr<const Weights>& weights(const std::shared_ptr<const Executable>& executable,
                                          const c10::Storage& first);
  int64_t weight_bytes() const;

 private:
  struct Kept {
    std::weak_ptr<const Executable> executable;
    c10::weak_intrusive_ptr<c10::StorageImpl> first;
    std::shared_ptr<const Weights> weights;
  };

  std::vector<std::weak_ptr<const Executable>> executables_;
  std::vector<Kept> kept_;
};

}  // namespace strop
