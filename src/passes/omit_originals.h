#pragma once

#include <map>
#include <set>
#include <variant>

#include "base/team.h"
#include "graph/graph.h"
#include "runtime/call_memory.h"

namespace strop {

/// A finished graph for inference, and for each input the number of one of the caller's, or the
/// name of a stored tensor.
struct StoredProgram {
  Graph* graph;
  std::vector<std::variant<size_t, std::string>>* sources;
};

struct Omission {
  struct Copy {
    DType dtype;
    Dims sizes;
    std::shared_ptr<const Memory> elements;
  };
  std::set<std::string> originals;     ///< The tensors that no program takes any more.
  std::map<std::string, Copy> copies;  ///< Those that they take instead.
};

/// Makes all the programs of one file take the narrowed copies of a weight as inputs, in place of
/// the weight, if none of them reads its elements in any other way.
Omission omit_originals(std::span<const StoredProgram> programs,
                        FunctionRef<Actual(const std::string&)> weight_named, ThreadPool& pool);

}  // namespace strop
