#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "store/reader.h"

namespace strop {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Writes a file atomically. Tensors that are the very same view of the same memory are stored
/// once. Any strides and device will do, and no tensor is copied whole.
void save_tensors(const store::Path& path, const NamedTensors& tensors,
                  const std::map<std::string, std::string>& metadata, store::Progress progress);

/// A file's entries as torch's tensors. Its methods take tied names too.
class Checkpoint {
 public:
  explicit Checkpoint(const store::Path& path) : reader_(path) {}

  const store::Reader& reader() const { return reader_; }
  const store::Entry& entry(const std::string& name) const;
  static c10::ScalarType dtype_of(const store::Entry& entry);
  static Dims sizes_of(const store::Entry& entry);

  void verify(const std::vector<std::string>& names, store::Progress progress) const;
  /// Overwrites tensors of the entries' sizes, of any dtype, strides and device. It checks nothing.
  void read_into(const NamedTensors& targets, store::Progress progress) const;
  /// A tensor that is read from the file only as it is touched. It checks nothing.
  at::Tensor view(const std::string& name);

 private:
  store::Reader reader_;
  std::shared_ptr<std::byte> mapped_;
};

}  // namespace strop
