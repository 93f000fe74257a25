#include "runtime/weights.h"

#include <algorithm>
#include <unordered_set>

#include "runtime/evaluator.h"

namespace strop {
namespace {

template <class Visit>
void visit_origin(const Actual& source, const Visit& visit) {
  visit(static_cast<int64_t>(source.stamp));
  visit(reinterpret_cast<intptr_t>(source.data));
  for (const int64_t stride : source.strides) visit(stride);
}

}  // namespace

bool Weights::is_current(const Entry& entry, const Program::Derived& derived,
                         std::span<const Actual> inputs) {
  size_t at = 0;
  bool same = true;
  for (const size_t source : derived.sources) {
    same = same && inputs[source].stamp != 0;
    visit_origin(inputs[source], [&](int64_t word) {
      same = same && at < entry.origin.size() && entry.origin[at] == word;
      ++at;
    });
  }
  return same;
}

bool Weights::is_current(const Program& program, std::span<const Actual> inputs) const {
  return std::ranges::equal(
      entries_, program.derived(),
      [&](const Entry& entry, const auto& derived) { return is_current(entry, derived, inputs); });
}

const Weights::Entry* Weights::find(std::span<const Weights* const> snapshots,
                                    const Program::Derived& derived,
                                    std::span<const Actual> inputs) {
  if (derived.recipe.empty()) return nullptr;
  for (const Weights* snapshot : snapshots) {
    for (const Entry& entry : snapshot->entries_) {
      if (is_current(entry, derived, inputs) && entry.recipe == derived.recipe) return &entry;
    }
  }
  return nullptr;
}

std::shared_ptr<const Weights> Weights::refresh(
    const Program& program, std::span<const Actual> inputs, std::shared_ptr<const Weights> previous,
    ThreadPool& pool, std::span<const Weights* const> others, int64_t most_bytes) {
  std::shared_ptr<Weights> fresh;
  for (size_t i = 0; i < program.derived().size(); ++i) {
    const Program::Derived& derived = program.derived()[i];
    if (previous && is_current(previous->entries_[i], derived, inputs)) continue;
    if (!fresh) {
      fresh = previous ? std::make_shared<Weights>(*previous) : std::make_shared<Weights>();
      fresh->entries_.resize(program.derived().size());
    }
    Entry& entry = fresh->entries_[i];
    if (const Entry* known = find(others, derived, inputs)) {
      entry = *known;
      continue;
    }
    if (most_bytes <= 0) continue;
    entry.recipe = derived.recipe;
    entry.origin.clear();
    Evaluator evaluator(&pool);
    for (const size_t source : derived.sources) {
      const Actual& actual = inputs[source];
      evaluator.provide(program.graph().inputs()[source].value,
                        {{actual.sizes.begin(), actual.sizes.end()},
                         {actual.strides.begin(), actual.strides.end()}},
                        actual.data);
      visit_origin(actual, [&](int64_t word) { entry.origin.push_back(word); });
    }
    entry.memory = evaluator.compute(derived.value);
    most_bytes -= entry.memory->size();
  }
  return fresh ? fresh : std::move(previous);
}

int64_t Weights::bytes(std::span<const Weights* const> snapshots) {
  std::unordered_set<const Memory*> seen;
  int64_t total = 0;
  for (const Weights* snapshot : snapshots) {
    for (const Entry& entry : snapshot->entries_)
      total += entry.memory && seen.insert(entry.memory.get()).second ? entry.memory->size() : 0;
  }
  return total;
}

}  // namespace strop
