#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace strop::distributed {

/// A model's outline, in which modules and parameters are numbers.
struct Tree {
  /// What kind of container a module is: an `nn.ModuleList`, an `nn.Sequential`, or neither.
  enum class Container : uint8_t { none, list, sequence };

  /// One path to a module. A shared module has several.
  struct Place {
    std::string path;
    int parent;  ///< Among the places, and before this one. Negative for the root.
    int module;
    bool is_callable;
    std::vector<std::pair<std::string, int>> parameters;
    Container container = Container::none;
  };

  std::vector<Place> places;    ///< Depth first.
  std::vector<int64_t> counts;  ///< Each parameter's elements.
};

/// A module whose calls gather parameters.
struct Unit {
  int module;
  /// The parameters for which this is the innermost unit around all their names.
  std::vector<int> holds;
  /// Those that have a name in it, outside further units. A unit above may hold them.
  std::vector<int> uses;
  /// Each name of those that it holds: from the root, in its module, and the module's from here.
  /// Further names of a parameter come last.
  std::vector<std::tuple<std::string, std::string, std::string>> names;
};

/// From the leaves up, each module that has this many elements outside the ones chosen below it.
std::vector<int> modules_of_size(const Tree& tree, int64_t count);

/// The outermost members of lists and sequences that are worth an exchange. One that is mostly a
/// further list, such as a stage of a ResNet, gives way to its members.
std::vector<int> default_modules(const Tree& tree);

/// The root's unit, and then those of the `chosen` modules, in the tree's order.
std::vector<Unit> divide(const Tree& tree, const std::vector<int>& chosen);

}  // namespace strop::distributed
