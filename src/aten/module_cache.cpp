#include "aten/module_cache.h"

#include <algorithm>
#include <utility>

#include "aten/aten_memory.h"
#include "aten/internals.h"
#include "kernels/instructions.h"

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
    const std::shared_ptr<const Executable>& executable, std::span<const at::Tensor* const> inputs,
    bool may_lay_out) {
  // A copy of a weight that cannot be watched would cost a checksum in every call.
  const auto can_keep_copy = [&](size_t input) {
    return inputs[input]->is_contiguous() && watch(*inputs[input]) != 0;
  };
  const auto is_tuned = [&](size_t input) {
    return choices_.contains(inputs[input]->unsafeGetTensorImpl());
  };
  const bool lays_out = may_lay_out && !std::ranges::all_of(executable->to_lay_out(), is_tuned) &&
                        std::ranges::all_of(executable->to_lay_out(), can_keep_copy);
  // And a call looks up only a few rows of a table.
  const auto can_keep_tables = [&](const Executable& each) {
    return std::ranges::all_of(each.tables(), [&](size_t i) { return watch(*inputs[i]) != 0; });
  };
  if (choices_.empty() && !zeroes_padding_ && !lays_out && can_keep_tables(*executable))
    return executable;
  thread_local Executable::Variation variation;
  variation.zeroes_padding = zeroes_padding_;
  variation.layouts.reset();
  if (lays_out) {
    const auto is_lent = [&](size_t i) { return !is_tuned(i) && may_be_lent(*inputs[i]); };
    // Panels are for FMA, which is slower than products in bfloat16.
    const bool rounds = kernels::instructions().pair_dots &&
                        AtenMemory().float32_products() == kernels::Arithmetic::medium;
    variation.layouts = rounds || std::ranges::any_of(executable->to_lay_out(), is_lent)
                            ? Layouts::without_panels
                            : Layouts::all;
  }
  variation.reads_tables_in_place = false;
  variation.precisions.clear();
  for (const at::Tensor* input : inputs) {
    const auto found = choices_.find(input != nullptr ? input->unsafeGetTensorImpl() : nullptr);
    variation.precisions.push_back(found != choices_.end() ? found->second.precision
                                                           : Quantization());
  }
  std::shared_ptr<const Executable> chosen = varied(executable, variation);
  if (!can_keep_tables(*chosen)) {
    variation.reads_tables_in_place = true;
    const size_t known = variants_.size();
    const auto replaced = std::exchange(chosen, varied(executable, variation));
    const auto is_replaced = [&](const Kept& kept) {
      return same(kept.executable, replaced) || same(kept.executable, executable);
    };
    // Only once: another layer may still be running those programs.
    if (variants_.size() != known) std::erase_if(kept_, is_replaced);
  }
  for (const size_t input : chosen->quantized())
    choices_.at(inputs[input]->unsafeGetTensorImpl()).is_used = true;
  return chosen;
}

std::shared_ptr<const Executable> ModuleCache::varied(
    const std::shared_ptr<const Executable>& original, const Executable::Variation& variation) {
  for (const Variant& each : variants_) {
    if (same(each.original, original) && each.variation == variation) return each.executable;
  }
  std::erase_if(variants_, [](const Variant& each) { return each.original.expired(); });
  variants_.push_back(
      {original, variation, std::make_shared<const Executable>(*original, variation)});
  return variants_.back().executable;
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
