#pragma once

#include <memory>
#include <vector>

#include "base/memory.h"
#include "ops/planning.h"

namespace strop {

/// Everything that one call changes. Frames are pooled across all programs, so there are only as
/// many arenas as there have been calls at one time.
class Frame {
 public:
  struct Return {
    void operator()(Frame* frame) const;
  };
  using Lease = std::unique_ptr<Frame, Return>;

  /// A frame with at least `bytes` of memory. It goes back to the pool with its lease.
  static Lease take(int64_t bytes);
  /// The memory of the frames in the pool.
  static int64_t pooled_bytes();

  std::byte* memory() const { return memory_.data(); }

  std::vector<std::byte*> buffers;
  std::vector<int64_t> lengths;  ///< Of the buffers that are ragged.
  std::vector<Number> symbols;
  /// By buffer, for those that are loose. An owner is null where something else holds the memory.
  std::vector<Tensor> loose;
  std::vector<std::shared_ptr<std::byte>> owners;

 private:
  void fit(int64_t bytes);

  Memory memory_;
  int64_t recent_peak_ = 0;
  int recent_calls_ = 0;
};

}  // namespace strop
