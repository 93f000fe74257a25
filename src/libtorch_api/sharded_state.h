#pragma once

#include "aten/checkpoint.h"
#include "distributed/ranks/group.h"
#include "strop/state.h"

// What state.cpp and job.cpp need of each other.
namespace strop {

struct Sharded {
  Slice slice;
  std::shared_ptr<distributed::Group> group;
};
/// Empty unless this is a parameter that shows a slice.
std::optional<Sharded> sharded(const at::Tensor& parameter);
/// Whether it is sharded, and whole for now.
bool is_gathered(const at::Tensor& parameter);

void save_on(distributed::Group& group, const State& state, const store::Path& path,
             bool with_random_state);
void load_on(distributed::Group& group, const State& state, const store::Path& path, bool strict);

}  // namespace strop
