#include "torch/ledger.h"

#include <algorithm>
#include <utility>

namespace strop {
namespace {

bool same(const std::weak_ptr<const Executable>& a, const std::shared_ptr<const Executable>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

}  // namespace

void Ledger::note(const std::shared_ptr<const Executable>& executable) {
  if (std::ranges::any_of(executables_, [&](const auto& known) { return same(known, executable); }))
    return;
  std::erase_if(executables_, [](const auto& known) { return known.expired(); });
  executables_.push_back(executable);
}

std::vector<std::shared_ptr<const Executable>> Ledger::executables() const {
  std::vector<std::shared_ptr<const Executable>> all;
  for (const auto& known : executables_) {
    if (auto executable = known.lock()) all.push_back(std::move(executable));
  }
  return all;
}

std::shared_ptr<const Weights>& Ledger::weights(const std::shared_ptr<const Executable>& executable,
                                                const c10::Storage& first) {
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

void Ledger::set_precisions(const std::vector<std::pair<at::Tensor, Precision>>& precisions) {
  choices_.clear();
  variants_.clear();
  executables_.clear();
  kept_.clear();
  for (const auto& [parameter, precision] : precisions)
    choices_[parameter.unsafeGetTensorImpl()] = {parameter, precision};
}

void Ledger::set_zeroes_padding(bool zeroes) {
  if (std::exchange(zeroes_padding_, zeroes) != zeroes) variants_.clear();
}

bool Ledger::has_narrowed(const at::Tensor& parameter) const {
  const auto found = choices_.find(parameter.unsafeGetTensorImpl());
  return found != choices_.end() && found->second.is_used;
}

std::shared_ptr<const Executable> Ledger::variant(
    const std::shared_ptr<const Executable>& executable,
    std::span<const at::Tensor* const> inputs) {
  if (choices_.empty() && !zeroes_padding_) return executable;
  thread_local std::vector<Precision> precisions;
  precisions.clear();
  for (const at::Tensor* input : inputs) {
    const auto found = choices_.find(input != nullptr ? input->unsafeGetTensorImpl() : nullptr);
    precisions.push_back(found != choices_.end() ? found->second.precision : Precision::full);
  }
  auto known = std::ranges::find_if(variants_, [&](const Variant& each) {
    return same(each.original, executable) && each.precisions == precisions;
  });
  if (known == variants_.end()) {
    std::erase_if(variants_, [](const Variant& each) { return each.original.expired(); });
    known = variants_.insert(variants_.end(), {executable, precisions,
                                               std::make_shared<const Executable>(
                                                   *executable, precisions, zeroes_padding_)});
  }
  for (const size_t input : known->executable->narrowed())
    choices_.at(inputs[input]->unsafeGetTensorImpl()).is_used = true;
  return known->executable;
}

int64_t Ledger::weight_bytes() const {
  int64_t total = 0;
  for (const Kept& kept : kept_) total += kept.weights ? kept.weights->bytes() : 0;
  return total;
}

}  // namespace strop
