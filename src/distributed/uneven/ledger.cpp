#include "distributed/uneven/ledger.h"

#include <cstring>

#include "aten/internals.h"
#include "store/header.h"

namespace strop::distributed {
namespace {

at::Tensor elements_of(const at::Tensor& tensor) {
  return (tensor.is_sparse() ? tensor._values() : tensor.detach()).contiguous().view(-1);
}

bool has_values(const at::Tensor& tensor) {
  constexpr int64_t kGlance = 64;
  const at::Tensor elements = elements_of(tensor);
  return elements.slice(0, 0, kGlance).any().item<bool>() || elements.any().item<bool>();
}

uint32_t sum_of_bytes(const at::Tensor& tensor) {
  const at::Tensor data = elements_of(tensor).cpu();
  if (data.numel() == 0) return 0;
  return store::checksum({static_cast<const std::byte*>(data.const_data_ptr()), data.nbytes()});
}

}  // namespace

Ledger::Ledger(const std::vector<Parameter>& parameters, bool are_slices)
    : parameters_(&parameters),
      are_slices_(are_slices),
      marks_(parameters.size()),
      cleared_at_(parameters.size()) {
  mark(false);
}

void Ledger::mark(bool with_checksums) {
  const Unobserved unobserved;
  for (size_t i = 0; i < marks_.size(); ++i) {
    const at::Tensor& parameter = (*parameters_)[i].tensor;
    Mark& mark = marks_[i] = {};
    if (with_checksums && are_slices_ && parameter.requires_grad())
      mark.parameter_sum = sum_of_bytes(parameter);
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    mark.gradient = gradient.unsafeGetTensorImpl();
    mark.version = version_of(gradient);
    mark.has_values = has_values(gradient);
    if (with_checksums) mark.gradient_sum = sum_of_bytes(gradient);
  }
}

Ledger::Fate Ledger::fate_of(size_t parameter) const {
  const Mark& mark = marks_[parameter];
  const at::Tensor& gradient = (*parameters_)[parameter].tensor.grad();
  if (!gradient.defined()) return mark.gradient != nullptr ? Fate::cleared : Fate::unknown;
  const bool is_touched =
      gradient.unsafeGetTensorImpl() != mark.gradient || version_of(gradient) != mark.version;
  if (!has_values(gradient)) {
    // An empty slice is also all zeros after it has been scaled.
    return mark.has_values || (is_touched && gradient.numel() > 0) ? Fate::cleared : Fate::unknown;
  }
  const bool differs = mark.gradient_sum && mark.gradient_sum != sum_of_bytes(gradient);
  return is_touched || differs ? Fate::changed : Fate::kept;
}

void Ledger::look(int early) {
  const Unobserved unobserved;
  ++looks_;
  std::vector<Fate> fates;
  for (size_t i = 0; i < marks_.size(); ++i) {
    const Parameter& parameter = (*parameters_)[i];
    fates.push_back(std::cmp_equal(i, early) ? Fate::unknown : fate_of(i));
    if (!changed_.empty()) continue;
    if (fates[i] == Fate::changed) changed_ = str("the gradient of '", parameter.name, "'");
    if (marks_[i].parameter_sum && marks_[i].parameter_sum != sum_of_bytes(parameter.tensor))
      changed_ = str("'", parameter.name, "'");
  }
  const auto has = [&](Fate fate) { return std::ranges::find(fates, fate) != fates.end(); };
  // What shows nothing on this rank may have values on another. It goes with the rest.
  const bool is_all_cleared = has(Fate::cleared) && !has(Fate::kept) && !has(Fate::changed);
  for (size_t i = 0; i < marks_.size(); ++i) {
    const at::Tensor& gradient = (*parameters_)[i].tensor.grad();
    const bool is_zeroed_empty = gradient.defined() && gradient.numel() == 0 &&
                                 version_of(gradient) != marks_[i].version && !has(Fate::changed);
    if (fates[i] == Fate::cleared ||
        (fates[i] == Fate::unknown && (is_all_cleared || is_zeroed_empty)))
      cleared_at_[i] = gradient.defined() && std::cmp_not_equal(i, early) ? -looks_ : looks_;
  }
}

std::string Ledger::entries() const {
  return {reinterpret_cast<const char*>(cleared_at_.data()), cleared_at_.size() * sizeof(int32_t)};
}

void Ledger::follow(const std::string& entries) const {
  const Unobserved unobserved;
  for (size_t i = 0; i < marks_.size(); ++i) {
    int32_t look = 0;
    std::memcpy(&look, &entries.at(i * sizeof(look)), sizeof(look));
    at::Tensor& gradient = (*parameters_)[i].tensor.mutable_grad();
    if (std::abs(look) <= looks_ || !gradient.defined()) continue;
    if (look > 0) {
      gradient.reset();
    } else {
      gradient.zero_();
    }
  }
}

void Ledger::start_afresh() {
  looks_ = 0;
  std::ranges::fill(cleared_at_, 0);
  changed_.clear();
}

}  // namespace strop::distributed
