#pragma once

#include <optional>

#include "aten/checkpoint.h"
#include "distributed/ranks/group.h"

namespace strop::distributed {

/// Writes the file that `save_tensors` would for the whole tensors, at rank 0's path, atomically.
///
/// Each rank writes its own `slices`, or sends them to rank 0 if it cannot reach the file. All
/// other tensors, and the metadata, are rank 0's.
void save_together(Group& group, const store::Path& path, const NamedTensors& tensors,
                   const Slices& slices, const std::map<std::string, std::string>& metadata,
                   store::Progress progress);

/// Rank 0's file, for every rank to read. One that lacks it, or has another under the same name,
/// gets a temporary copy. Folders are left as they are.
class SharedFile {
 public:
  SharedFile(Group& group, const store::Path& path);

  const store::Path& path() const { return copy_ ? copy_->temporary() : path_; }

 private:
  store::Path path_;
  std::optional<store::AtomicFile> copy_;
};

}  // namespace strop::distributed
