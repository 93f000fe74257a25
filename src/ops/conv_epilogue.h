#pragma once

#include <optional>

#include "kernels/finish.h"
#include "ops/chain.h"

namespace strop {

/// A convolution's epilogue, as the steps of a `kernels::Finish` and the rest.
struct CommonSteps {
  /// The channels are dimension `dim` of the result.
  CommonSteps(const Argument& epilogue, const Value* result, int64_t dim);
  explicit CommonSteps(const Node& conv) : CommonSteps(conv["epilogues"][0], conv.result(), 1) {}

  Value* bias = nullptr;
  Value* scale = nullptr;
  Value* shift = nullptr;
  Value* residual = nullptr;
  float low = kernels::Finish().low;
  float high = kernels::Finish().high;
  std::optional<Chain> rest;
};

/// Whether `value`, broadcast to `result`, has one float32 for each place along `dim`.
bool is_channel_vector(const Value* value, const Value* result, int64_t dim = 1);

/// The same, planned.
class ConvEpilogue {
 public:
  /// `out` is dense in `order`, and has no address if the kernel keeps the result to itself.
  ConvEpilogue(Planning& planning, const CommonSteps& steps, const Tensor& out, const Dims& order);

  /// Where the kernel writes, in float32.
  Address raw() const { return rest_.raw().address; }

  /// For one call.
  class Bound {
   public:
    Bound(const ConvEpilogue& epilogue, const Call& call);
    Bound(const Bound&) = delete;
    Bound& operator=(const Bound&) = delete;

    void operator()(const kernels::Rectangle& area, float* raw, int64_t stride) const {
      epilogue_.rest_.apply(call_, area, {raw, stride, 1});
    }

    kernels::Finish finish;

   private:
    const ConvEpilogue& epilogue_;
    const Call& call_;
  };

 private:
  Address bias_;
  Address scale_;
  Address shift_;
  Address residual_;
  float low_;
  float high_;
  bool has_rest_;
  Epilogue rest_;
};

}  // namespace strop
