#pragma once

#include "runtime/frame.h"
#include "runtime/plan.h"

namespace strop {

/// Gives the loose symbols their values in this call, and checks the inputs that have them.
/// Returns roughly the cycles that reading those takes.
double place_loose_inputs(const Plan& plan, std::span<const Actual> inputs, Frame& frame);

/// What a plan leaves to each call, for one step.
class LateFacts final : public Late {
 public:
  LateFacts(Frame& frame, CallMemory& memory, const Team& team,
            kernels::Arithmetic float32_products)
      : frame_(frame), memory_(memory), team_(team), float32_products_(float32_products) {}

  Call call() { return {frame_.buffers.data(), team_, this, float32_products_}; }
  /// For a step that has no kernel of its own.
  void plan_and_run(const Plan::Step& step);

  std::span<Number> symbols() override { return frame_.symbols; }
  int64_t length(int buffer) const override { return frame_.lengths[buffer]; }
  uint64_t draw_seed() override { return memory_.draw_seed(); }
  std::byte* allocate(const Tensor& ragged, int64_t length) override;
  const Tensor& now(const Tensor& tensor) const override {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): its tensors outlive a kernel.
    return tensor.is_loose ? frame_.loose[tensor.address.buffer] : tensor;
  }
  const Tensor& rows_now(const Tensor& tensor) override;
  bool grow(const Tensor& cache, int64_t length, const Tensor* past) override;

 private:
  class Planner;

  Frame& frame_;
  CallMemory& memory_;
  const Team& team_;
  kernels::Arithmetic float32_products_;
};

}  // namespace strop
