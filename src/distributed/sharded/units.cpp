#include "distributed/sharded/units.h"

#include <algorithm>
#include <map>
#include <set>

namespace strop::distributed {

std::vector<int> modules_of_size(const Tree& tree, int64_t count) {
  std::vector<int> chosen;
  std::vector<int64_t> left(tree.places.size());
  for (size_t i = tree.places.size(); i-- > 1;) {
    const Tree::Place& place = tree.places[i];
    for (const auto& [name, parameter] : place.parameters) left[i] += tree.counts[parameter];
    if (place.is_callable && left[i] >= count) {
      chosen.push_back(place.module);
    } else {
      left[place.parent] += left[i];
    }
  }
  return chosen;
}

std::vector<int> default_modules(const Tree& tree) {
  constexpr int64_t kSmallest = 1 << 18;  // Elements. An exchange of fewer is mostly waiting.
  const size_t count = tree.places.size();
  std::vector<std::set<int>> parameters(count);
  std::vector<int64_t> elements(count);
  for (size_t i = count; i-- > 0;) {
    for (const auto& own : tree.places[i].parameters) parameters[i].insert(own.second);
    for (const int parameter : parameters[i]) elements[i] += tree.counts[parameter];
    if (i > 0) parameters[tree.places[i].parent].merge(parameters[i]);
  }
  std::vector<std::map<int, int64_t>> chosen(count);  // Inside each place, with their elements.
  for (size_t i = count; i-- > 1;) {
    const Tree::Place& place = tree.places[i];
    int64_t inside = 0;
    for (const auto& each : chosen[i]) inside += each.second;
    // A list of experts is no stack of layers: each rank may call other members.
    const bool is_stack =
        place.container == Tree::Container::sequence || 2 * elements[i] > elements[place.parent];
    if (tree.places[place.parent].container != Tree::Container::none && place.is_callable &&
        elements[i] >= kSmallest && !(is_stack && 2 * inside > elements[i]))
      chosen[i] = {{place.module, elements[i]}};
    chosen[place.parent].merge(chosen[i]);
  }
  std::vector<int> modules;
  for (const auto& each : chosen.at(0)) modules.push_back(each.first);
  return modules;
}

std::vector<Unit> divide(const Tree& tree, const std::vector<int>& chosen) {
  const std::set<int> is_chosen(chosen.begin(), chosen.end());
  std::vector<Unit> units;
  std::map<int, int> unit_of;  // By module.
  // For each place, the units around it from the root in, and their places.
  std::vector<std::vector<std::pair<int, const Tree::Place*>>> around;
  // For each parameter, the units around all its names so far.
  std::vector<std::vector<int>> common(tree.counts.size());
  for (const Tree::Place& place : tree.places) {
    auto chain = place.parent < 0 ? decltype(around)::value_type() : around[place.parent];
    if (place.parent < 0 || is_chosen.contains(place.module)) {
      const auto [found, is_new] = unit_of.emplace(place.module, units.size());
      if (is_new) units.push_back({place.module});
      chain.emplace_back(found->second, &place);
    }
    std::vector<int> numbers;
    numbers.reserve(chain.size());
    for (const auto& [unit, start] : chain) numbers.push_back(unit);
    for (const auto& [name, parameter] : place.parameters) {
      units[numbers.back()].uses.push_back(parameter);
      if (common[parameter].empty()) common[parameter] = numbers;
      std::erase_if(common[parameter], [&](int u) { return std::ranges::count(numbers, u) == 0; });
    }
    around.push_back(std::move(chain));
  }

  std::vector<bool> is_named(tree.counts.size());
  for (size_t i = 0; i < tree.places.size(); ++i) {
    const Tree::Place& place = tree.places[i];
    for (const auto& [name, parameter] : place.parameters) {
      const auto holder = std::ranges::find_if(
          around[i], [u = common[parameter].back()](const auto& each) { return each.first == u; });
      Unit& unit = units[holder->first];
      std::string inner = place.path.substr(holder->second->path.size());
      if (inner.starts_with('.')) inner.erase(0, 1);
      const auto at = is_named[parameter] ? std::ssize(unit.names) : std::ssize(unit.holds);
      unit.names.emplace(unit.names.begin() + at,
                         place.path.empty() ? name : place.path + "." + name, name, inner);
      if (!is_named[parameter]) unit.holds.push_back(parameter);
      is_named[parameter] = true;
    }
  }
  return units;
}

}  // namespace strop::distributed
