#pragma once

#include "engine/mapped_file.h"

namespace strop::engine {

/// Runs a file without libtorch.
class PlainRunner final : public Runner {
 public:
  PlainRunner(const store::Reader& file, const Options& options);

  std::vector<Tensor> run(std::span<const Tensor* const> inputs) const override;

 private:
  MappedFile file_;
  std::unique_ptr<const PlainPackage> package_;
};

}  // namespace strop::engine
