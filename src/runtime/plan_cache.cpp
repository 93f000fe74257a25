#include "runtime/plan_cache.h"

#include <algorithm>
#include <bit>

#include "runtime/lock.h"

namespace strop {
namespace {

template <class Visit>
void visit_signature(const Program& program, std::span<const Actual> inputs, const Visit& visit) {
  auto ragged = program.ragged_inputs().begin();
  auto loose = program.loose().inputs().begin();
  for (const Actual& input : inputs) {
    visit(static_cast<int64_t>(input.dtype) | std::ssize(input.sizes) << 8 |
          static_cast<int64_t>(input.number.index()) << 16);
    if (ragged != program.ragged_inputs().end() && &input == inputs.data() + ragged->position) {
      visit(static_cast<int64_t>(is_contiguous_vector(input)));
      ++ragged;
      continue;
    }
    if (loose != program.loose().inputs().end() && &input == inputs.data() + loose->position) {
      for (size_t d = 0; d < std::min(input.sizes.size(), kMaxRank); ++d) {
        visit(loose->dims[d] ? 0 : input.sizes[d]);
        if (loose->planned_strides[d]) visit(input.strides[d]);
      }
      ++loose;
      continue;
    }
    for (const int64_t size : input.sizes) visit(size);
    for (const int64_t stride : input.strides) visit(stride);
    if (const auto* integer = std::get_if<int64_t>(&input.number)) visit(*integer);
    if (const auto* real = std::get_if<double>(&input.number)) visit(std::bit_cast<int64_t>(*real));
  }
}

}  // namespace

std::shared_ptr<const Plan> PlanCache::plan_for(std::span<const Actual> inputs) {
  thread_local std::vector<int64_t> signature;
  signature.clear();
  visit_signature(program_, inputs, [](int64_t word) { signature.push_back(word); });
  {
    const auto lock = lock_runtime();
    const auto found = std::ranges::find(entries_, signature, &Entry::signature);
    if (found != entries_.end()) {
      std::rotate(entries_.begin(), found, found + 1);
      return entries_.front().plan;
    }
  }
  // Threads that meet a new shape together each make the plan; none waits for another.
  Entry entry{signature, std::make_shared<const Plan>(program_, inputs)};
  Entry evicted;
  const auto lock = lock_runtime();
  ++made_;
  if (std::ranges::count(entries_, signature, &Entry::signature) > 0) return entry.plan;
  if (entries_.size() == kCapacity) {
    evicted = std::move(entries_.back());
    entries_.pop_back();
  }
  return entries_.insert(entries_.begin(), std::move(entry))->plan;
}

int64_t PlanCache::made() const {
  const auto lock = lock_runtime();
  return made_;
}

std::vector<std::shared_ptr<const Plan>> PlanCache::plans() const {
  const auto lock = lock_runtime();
  std::vector<std::shared_ptr<const Plan>> all;
  all.reserve(entries_.size());
  for (const Entry& entry : entries_) all.push_back(entry.plan);
  return all;
}

}  // namespace strop
