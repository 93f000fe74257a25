#include "aten/module_cache.h"

#include <algorithm>
#include <utility>

#include "aten/internals.h"

namespace strop {
namespace {

bool same(const std::weak_ptr<const Executable>& a, const std::shared_ptr<const Executable>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

}  // namespace

void ModuleCache::note(const std::shared_ptr<const Executable>& executable) {
  if (std::ranges::any_of(executables_, [&](const auto& known) { return same(known, executable); }))
    return;
  std::erase_if(executables_, [](const auto& known) { return known.expired(); });
  executables_.push_back(executable);
}

std::vector<std::shared_ptr<const Executable>> ModuleCache::executables() const {
  std::vector<std::shared_ptr<const Executable>> all;
  for (const auto& known : executables_) {
    if (auto executable = known.lock()) all.push_back(std::move(executable));
  }
  return all;
}

std::shared_ptr<const Weights>& ModuleCache::weights(
    const std::shared_ptr<const Executable>& executable, const c10::Storage& first) {
  for (Kept& kept : kept_) {
    if (same(kept.executable, executable) &&
        kept.first._unsafe_get_target() == first.unsafeGetStorageImpl()) {
      return kept.weights;
    }
  }
  std::erase_if(kept_,
                [](const Kept& kept) { return kept.executable.expired() || kept.first.expired(); });
  return kept_.emplace_back(Kept{executable, first.getWeakStorageImpl(), nullptr}).weights;
}

void ModuleCache::set_precisions(
    const std::vector<std::pair<at::Tensor, Quantization>>& precisions) {
  choices_.clear();
  variants_.clear();
  executables_.clear();
  kept_.clear();
  for (const auto& [parameter, precision] : precisions)
    choices_[parameter.unsafeGetTensorImpl()] = {parameter, precision};
}

void ModuleCache::set_zeroes_padding(bool zeroes) {
  if (std::exchange(zeroes_padding_, zeroes) != zeroes) variants_.clear();
}

bool ModuleCache::has_quantized(const at::Tensor& parameter) const {
  const auto found = choices_.find(parameter.unsafeGetTensorImpl());
  return found != choices_.end() && found->second.is_used;
}

std::shared_ptr<const Executable> ModuleCache::variant(
    const std::shared_ptr<const Executable>& executable,
    std::span<const at::Tensor* const> inputs) {
  // A copy of a weight that cannot be watched would cost a checksum in every call.
  const auto can_keep_copy = [&](size_t input) {
    return inputs[input]->is_contiguous() && watch(*inputs[input]) != 0;
  };
  const bool transposes = !executable->transposable().empty() &&
                          std::ranges::all_of(executable->transposable(), can_keep_copy);
  if (choices_.empty() && !zeroes_padding_ && !transposes) return executable;
  thread_local Executable::Variation variation;
  variation.zeroes_padding = zeroes_padding_;
  variation.transposes = transposes;
  variation.precisions.clear();
  for (const at::Tensor* input : inputs) {
    const auto found = choices_.find(input != nullptr ? input->unsafeGetTensorImpl() : nullptr);
    variation.precisions.push_back(found != choices_.end() ? found->second.precision
                                                           : Quantization());
    if (found != choices_.end()) variation.precisions.back().is_watched = watch(*input) != 0;
  }
  auto known = std::ranges::find_if(variants_, [&](const Variant& each) {
    return same(each.original, executable) && each.variation == variation;
  });
  if (known == variants_.end()) {
    std::erase_if(variants_, [](const Variant& each) { return each.original.expired(); });
    known = variants_.insert(
        variants_.end(),
        {executable, variation, std::make_shared<const Executable>(*executable, variation)});
  }
  for (const size_t input : known->executable->quantized())
    choices_.at(inputs[input]->unsafeGetTensorImpl()).is_used = true;
  return known->executable;
}

int64_t ModuleCache::weight_bytes() const { return Weights::bytes(snapshots()); }

std::vector<const Weights*> ModuleCache::snapshots() const {
  std::vector<const Weights*> all;
  for (const Kept& kept : kept_) {
    if (kept.weights) all.push_back(kept.weights.get());
  }
  return all;
}

}  // namespace strop
