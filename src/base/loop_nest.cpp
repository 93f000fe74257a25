#include "base/loop_nest.h"

#include "base/error.h"

namespace strop {

LoopNest::LoopNest(std::span<const Layout> layouts) : tensors_(layouts.size()) {
  require(tensors_ <= kMaxTensors, "one loop takes at most ", kMaxTensors, " tensors");
  const Layout& lead = layouts.front();
  for (const Layout& layout : layouts) {
    require(layout.sizes == lead.sizes, "found sizes ", layout.sizes, ", expected ", lead.sizes);
  }
  for (const int64_t dim : lead.order()) {
    Level level{lead.sizes[dim], {}};
    if (level.size == 1) continue;
    bool continues = !levels_.empty();
    for (size_t t = 0; t < tensors_; ++t) {
      level.strides[t] = layouts[t].strides[dim];
      continues = continues && levels_.back().strides[t] == level.strides[t] * level.size;
    }
    if (continues) {
      level.size *= levels_.back().size;
      levels_.pop_back();
    }
    levels_.push_back(level);
  }
  while (levels_.size() < 2) levels_.insert(levels_.begin(), Level{1, {}});
  if (lead.count() > 0) lines_ = lead.count() / cols();
}

LoopNest::Offsets LoopNest::locate(int64_t line, int64_t col) const {
  Offsets offsets;
  for (size_t t = 0; t < tensors_; ++t) offsets[t] = col * col_stride(t);
  for (size_t l = levels_.size() - 1; line > 0;) {
    const Level& level = levels_[--l];
    const int64_t index = line % level.size;
    line /= level.size;
    for (size_t t = 0; t < tensors_; ++t) offsets[t] += index * level.strides[t];
  }
  return offsets;
}

}  // namespace strop
