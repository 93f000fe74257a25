// The C++ library strop::torch, which the command also loads for files that need libtorch.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>

#include "aten/aten_memory.h"
#include "aten/checkpoint.h"
#include "aten/feature_ops.h"
#include "aten/opened.h"
#include "aten/torch_pool.h"
#include "base/quota.h"
#include "engine/runner.h"
#include "strop/torch.h"

namespace strop {
namespace {

// Linking to this library makes the feature ops known to the dispatcher.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const bool kRegistered = (register_feature_ops(), true);

class TorchRunner final : public engine::Runner {
 public:
  TorchRunner(const Checkpoint& file, const engine::Options& options)
      : threads_(options.threads), opened_(load(file, options)) {
    const TorchPool::Scope threads = use_threads();
    describe(opened_.interface(), opened_.variants());
    NamedTensors targets;
    for (const std::string& name : opened_.weights()) {
      const store::Entry& entry = file.entry(name);
      weights_.push_back(
          at::empty(Checkpoint::sizes_of(entry), at::dtype(Checkpoint::dtype_of(entry))));
      targets.emplace_back(name, weights_.back());
    }
    file.read_into(targets, [](int64_t) {});
  }

  std::vector<engine::Tensor> run(std::span<const engine::Tensor* const> given) const override {
    const c10::NoGradGuard no_gradients;
    const TorchPool::Scope threads = use_threads();
    std::vector<at::Tensor> inputs;
    for (const engine::Tensor* x : given)
      inputs.push_back(at::from_blob(const_cast<void*>(x->data()), x->sizes(),
                                     at::dtype(to_torch(engine::inner_type(x->dtype())))));
    std::vector<engine::Tensor> results;
    for (const c10::IValue& result : opened_.run(inputs, weights_, cache_)) {
      if (!result.isTensor()) {
        results.push_back(engine::tensor_of(
            result.isDouble() ? Number(result.toDouble()) : Number(result.toScalar().toLong())));
        continue;
      }
      const auto dtype = from_torch(result.toTensor().scalar_type());
      if (!dtype) fail("a result has the dtype ", result.toTensor().scalar_type());
      engine::Tensor& copy =
          results.emplace_back(engine::outer_type(*dtype), result.toTensor().sizes().vec());
      at::from_blob(copy.mutable_data(), copy.sizes(), result.toTensor().options())
          .copy_(result.toTensor());
    }
    return results;
  }

 private:
  TorchPool::Scope use_threads() const {
    if (threads_ > 0) return {pool_, threads_};
    return {torch_pool(), std::min(at::get_num_threads(), processors_)};
  }

  engine::Package load(const Checkpoint& file, const engine::Options& options) const {
    if (options.threads > 0) at::set_num_threads(options.threads);
    const TorchPool::Scope threads = use_threads();
    std::vector<std::string> names;
    for (const store::Entry& entry : file.reader().header().entries) names.push_back(entry.name);
    if (options.verify) file.verify(names, [](int64_t) {});
    return engine::Package::read(file.reader());
  }

  int threads_;
  int processors_ = usable_processors();
  mutable TorchPool pool_;
  Opened opened_;
  std::vector<at::Tensor> weights_;
  mutable ModuleCache cache_;
};

}  // namespace

engine::Model engine::open_with_torch(const std::filesystem::path& path, const Options& options) {
  return opening([&] { return std::make_shared<const TorchRunner>(Checkpoint(path), options); });
}

}  // namespace strop

/// For the command, which finds it by name.
extern "C" STROP_API void strop_open_with_torch(const char* path,
                                                const strop::engine::Options* options,
                                                std::optional<strop::engine::Model>* model) {
  model->emplace(strop::engine::open_with_torch(path, *options));
}
