#include "engine/purity.h"

#include <algorithm>

namespace strop::engine {
namespace {

using Words = std::initializer_list<std::string_view>;

bool among(std::string_view word, Words words) { return std::ranges::count(words, word) > 0; }

/// Private ops check less than public ones do. These are the ones that public ops are traced to,
/// and that check all the same.
bool is_checked_private_op(std::string_view name) {
  return among(name, {"_adaptive_avg_pool2d",
                      "_adaptive_avg_pool3d",
                      "_assert_async",
                      "_cdist_forward",
                      "_embedding_bag",
                      "_embedding_bag_forward_only",
                      "_euclidean_dist",
                      "_fft_c2c",
                      "_fft_c2r",
                      "_fft_r2c",
                      "_fused_rms_norm",
                      "_linalg_check_errors",
                      "_linalg_det",
                      "_linalg_eigh",
                      "_linalg_slogdet",
                      "_linalg_solve_ex",
                      "_linalg_svd",
                      "_local_scalar_dense",
                      "_log_softmax",
                      "_native_batch_norm_legit",
                      "_native_batch_norm_legit_no_training",
                      "_native_multi_head_attention",
                      "_pdist_forward",
                      "_prelu_kernel",
                      "_safe_softmax",
                      "_scaled_dot_product_flash_attention_for_cpu",
                      "_softmax",
                      "_to_copy",
                      "_transformer_encoder_layer_fwd",
                      "_trilinear",
                      "_unique2",
                      "_unsafe_view",
                      "_upsample_bicubic2d_aa",
                      "_upsample_bilinear2d_aa",
                      "_upsample_nearest_exact1d",
                      "_upsample_nearest_exact2d",
                      "_upsample_nearest_exact3d",
                      "_weight_norm_interface",
                      "__and__",
                      "__or__",
                      "__xor__",
                      "__lshift__",
                      "__rshift__"});
}

/// Most ops behind gradients check too little. These check sizes, and follow no unchecked index.
bool is_checked_gradient(std::string_view name) {
  return among(name, {"_adaptive_avg_pool2d_backward",
                      "_adaptive_avg_pool3d_backward",
                      "_log_softmax_backward_data",
                      "_prelu_kernel_backward",
                      "_softmax_backward_data",
                      "avg_pool2d_backward",
                      "avg_pool3d_backward",
                      "binary_cross_entropy_backward",
                      "convolution_backward",
                      "diagonal_backward",
                      "elu_backward",
                      "gelu_backward",
                      "glu_backward",
                      "hardshrink_backward",
                      "hardsigmoid_backward",
                      "hardswish_backward",
                      "hardtanh_backward",
                      "huber_loss_backward",
                      "leaky_relu_backward",
                      "log_sigmoid_backward",
                      "logit_backward",
                      "masked_scatter_backward",
                      "mish_backward",
                      "mse_loss_backward",
                      "native_dropout_backward",
                      "native_group_norm_backward",
                      "nll_loss2d_backward",
                      "nll_loss_backward",
                      "reflection_pad1d_backward",
                      "reflection_pad2d_backward",
                      "replication_pad1d_backward",
                      "replication_pad2d_backward",
                      "select_backward",
                      "sigmoid_backward",
                      "silu_backward",
                      "slice_backward",
                      "smooth_l1_loss_backward",
                      "softplus_backward",
                      "softshrink_backward",
                      "tanh_backward",
                      "threshold_backward",
                      "upsample_bicubic2d_backward",
                      "upsample_bilinear2d_backward",
                      "upsample_linear1d_backward",
                      "upsample_nearest1d_backward",
                      "upsample_nearest2d_backward"});
}

/// Text can only choose among an op's ways of computing.
bool may_be_text(std::string_view argument) {
  return among(argument, {"dtype", "out_dtype", "layout", "memory_format", "approximate",
                          "rounding_mode", "mode", "reduce", "side", "interpolation", "UPLO",
                          "driver", "ord", "api_name", "assert_msg", "pipeline"});
}

}  // namespace

void require_pure(const Node& node) {
  const std::string_view op = node.op;
  const std::string_view name = op.substr(0, op.rfind('.'));
  if (name != "strop.transforms") {
    require(name.starts_with("aten."), "a file may only name ATen's ops");
    const std::string_view own = name.substr(5);
    const auto has = [&](std::string_view part) {
      return own.find(part) != std::string_view::npos;
    };
    const bool is_public = !own.starts_with('_') && !own.ends_with('_');
    // Those with "empty" would show memory that is not the caller's.
    const Words unsafe{"file",   "backward", "unsafe", "sparse",   "empty",  "resize", "storage",
                       "stream", "dnn",      "fbgemm", "quantize", "miopen", "."};
    require(is_checked_private_op(own) || is_checked_gradient(own) ||
                (is_public && std::ranges::none_of(unsafe, has) &&
                 !among(own, {"set", "set_data", "save", "print", "warn"})),
            "a file may only name pure tensor ops");
  }
  for (const auto& entry : node.arguments()) {
    entry.second.for_each<std::string>([&](const std::string& text) {
      require(may_be_text(entry.first) || (entry.first == "device" && text == "cpu"),
              "a file may only name pure tensor ops on the CPU, and this has ", entry.first, "=",
              text);
    });
  }
}

}  // namespace strop::engine
