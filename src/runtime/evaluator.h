#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "base/memory.h"
#include "ops/planning.h"

namespace strop {

/// Computes values of fixed size on the spot, without a plan: for constants and derived weights.
class Evaluator final : private Planning {
 public:
  /// Without a pool, it works on the calling thread.
  explicit Evaluator(ThreadPool* pool = nullptr) : pool_(pool) {}

  /// Says where an input lies. The memory must outlive the evaluator.
  void provide(const Value* input, Layout layout, std::byte* data);

  /// The contiguous elements of `value`. Whatever it depends on is computed first.
  std::shared_ptr<const Memory> compute(const Value* value);

 private:
  std::span<const Number> symbols() const override { return {}; }
  Tensor read(const Value* value) override;
  Tensor allocate(DType dtype, Layout layout) override;
  Tensor ragged_result(const Value* /*value*/) override { fail("a constant cannot be ragged"); }
  void emit(Kernel kernel, double cycles, int64_t scratch_bytes) override;
  void record(const Value* value, Tensor tensor) override { tensors_[value] = std::move(tensor); }

  Tensor adopt(DType dtype, Layout layout, std::byte* data, std::shared_ptr<const Memory> owner);

  ThreadPool* pool_;
  std::unordered_map<const Value*, Tensor> tensors_;
  std::vector<std::byte*> buffers_;
  std::vector<std::shared_ptr<const Memory>> owners_;
};

/// Whether the node is native, has no effects, and nothing in it is ragged or depends on a symbol.
bool is_static(const Node& node);

}  // namespace strop
