#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/program.h"

namespace strop {

/// An immutable snapshot of what a program derives from one set of parameters. A call pins one, so
/// a newer snapshot can replace it at any time.
class Weights {
 public:
  /// `previous`, which may be null, if it is still current; otherwise a new snapshot that shares
  /// whatever has not changed, with it and with the `others`, which may be other programs'.
  /// Once it has made `most_bytes` it makes no more, and the snapshot is not yet current.
  static std::shared_ptr<const Weights> refresh(const Program& program,
                                                std::span<const Actual> inputs,
                                                std::shared_ptr<const Weights> previous,
                                                ThreadPool& pool,
                                                std::span<const Weights* const> others = {},
                                                int64_t most_bytes = INT64_MAX);

  bool is_current(const Program& program, std::span<const Actual> inputs) const;

  std::byte* data(size_t index) const { return entries_[index].memory->data(); }
  /// What is shared counts once.
  static int64_t bytes(std::span<const Weights* const> snapshots);

 private:
  struct Entry {
    std::shared_ptr<const Memory> memory;
    std::string recipe;
    std::vector<int64_t> origin;  // Each source's stamp, address and strides.
  };

  static bool is_current(const Entry& entry, const Program::Derived& derived,
                         std::span<const Actual> inputs);

  static const Entry* find(std::span<const Weights* const> snapshots,
                           const Program::Derived& derived, std::span<const Actual> inputs);

  std::vector<Entry> entries_;
};

}  // namespace strop
