// An exported model as a module of libtorch. Link to strop::torch. Errors are std::exception.
#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "strop/engine.h"

namespace strop {

/// It has the original's parameters and buffers under their own names, and runs on them as they are
/// at each call, in fp32 on the CPU. A file exported with `train=True` gives gradients, follows
/// `train()` and `eval()`, and starts in the mode that the original was in.
///
/// The further names of a tied parameter are buffers, so that an optimizer steps it once.
class STROP_API OpenedModule : public torch::nn::Module {
 public:
  explicit OpenedModule(const std::filesystem::path& path);
  ~OpenedModule() override;

  /// The names of the tensors that `forward` takes and gives, in its order.
  const std::vector<std::string>& inputs() const;
  const std::vector<std::string>& outputs() const;

  std::vector<at::Tensor> forward(std::vector<at::Tensor> tensors);

 private:
  struct Programs;
  std::unique_ptr<Programs> programs_;
};

}  // namespace strop
