// What needs libtorch, but no Python. Link to strop::torch.
//
// Loading the library also registers the ops of docs/features.md with torch's dispatcher, as
// "strop::sigrid_hash" and so on.
#pragma once

#include "strop/engine.h"

namespace strop::engine {

/// As `Model::open`, but libtorch runs the ops that the engine has no kernel for. The weights are
/// read into memory, and a thread count in `options` becomes torch's. The model keeps that count
/// whatever torch's is later. With 0 it follows torch's, within the quota of the process's cgroups.
STROP_API Model open_with_torch(const std::filesystem::path& path, const Options& options = {});

}  // namespace strop::engine
