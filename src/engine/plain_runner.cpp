#include "engine/plain_runner.h"

namespace strop::engine {

PlainRunner::PlainRunner(const store::Reader& file, const Options& options)
    : file_(file, options), package_(file_.load(file, Package::kKey)) {
  describe(package_->interface(), package_->variants());
}

std::vector<Tensor> PlainRunner::run(std::span<const Tensor* const> inputs) const {
  std::vector<View> given;
  for (const Tensor* input : inputs) given.push_back(View::of(*input));
  std::vector<View> views;
  package_->run(given, file_.pool(), views);
  std::vector<Tensor> results;
  results.reserve(views.size());
  for (View& view : views) results.push_back(std::move(view).take());
  return results;
}

}  // namespace strop::engine
