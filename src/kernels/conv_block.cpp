#include "kernels/conv_block.h"

#include <array>

#include "base/layout.h"
#include "kernels/depthwise.h"

namespace strop::kernels {
namespace {

int64_t weights_of(const std::optional<Convolution>& conv) {
  return conv ? conv->depth() * conv->filters : 0;
}

}  // namespace

/// One thread's way down the images. The expanded lines go round a ring, so each is computed once.
class ConvBlock::Band {
 public:
  Band(const ConvBlock& block, const float* in, const Layer (&layers)[3], float* out)
      : block_(block), w_(block.depthwise), in_(in), layers_(layers), out_(out) {}

  /// Lines of one image's result. The ring holds what the lines before them needed if `goes_on`.
  void run(int64_t line, int64_t count, bool goes_on, float* ring) const {
    const int64_t image = line / w_.y.out;
    const int64_t y = line % w_.y.out;
    const int64_t pitch = w_.x.out * w_.channels;
    const float* source = ring;
    if (block_.expand) {
      const int64_t top = std::max<int64_t>(w_.y.position(y, 0), 0);
      expand(*block_.expand, image, goes_on && y > 0 ? std::max(top, bottom(y - 1)) : top,
             bottom(y + count - 1), ring);
    } else {
      source = in_ + image * w_.y.in * w_.x.in * w_.channels;
    }
    float* middle = block_.project ? ring + block_.ring_floats() : out_ + line * pitch;
    for (int64_t i = 0; i < count; ++i) {
      depthwise_line(w_, line + i, source, block_.expand ? block_.ring_lines() : w_.y.in,
                     layers_[1].packed, middle + i * pitch, layers_[1].finish);
    }
    if (!block_.project) return;
    block_.project->run_pixels(line * w_.x.out, count * w_.x.out, middle, line * pitch,
                               layers_[2].packed, out_ + line * w_.x.out * block_.project->filters,
                               layers_[2].finish);
  }

 private:
  /// The line after the last that a line of the result reads.
  int64_t bottom(int64_t y) const { return std::min(w_.y.position(y, w_.y.size - 1) + 1, w_.y.in); }

  void expand(const Convolution& conv, int64_t image, int64_t y, int64_t end, float* ring) const {
    const int64_t lines = block_.ring_lines();
    while (y < end) {
      const int64_t count = std::min(end - y, lines - y % lines);
      conv.run_pixels((image * w_.y.in + y) * w_.x.in, count * w_.x.in, in_, 0, layers_[0].packed,
                      ring + y % lines * w_.x.in * w_.channels, layers_[0].finish);
      y += count;
    }
  }

  const ConvBlock& block_;
  const Window& w_;
  const float* in_;
  const Layer (&layers_)[3];
  float* out_;
};

/// Enough pixels to pay for reading the filters.
int64_t ConvBlock::step_lines() const { return ceil_div(56, depthwise.x.out); }

int64_t ConvBlock::ring_lines() const {
  Slide step = depthwise.y;
  step.out = step_lines();
  return std::min(step.reach(), step.in);
}

int64_t ConvBlock::ring_floats() const {
  return expand ? round_up(ring_lines() * depthwise.x.in * depthwise.channels, 16) : 0;
}

int64_t ConvBlock::scratch_bytes() const {
  return 4 * (ring_floats() + (project ? step_lines() * depthwise.x.out * depthwise.channels : 0));
}

bool ConvBlock::pays() const {
  constexpr int64_t kCacheBytes = 512 << 10;
  const Window& w = depthwise;
  const int64_t between = 4 * w.channels * (expand ? w.batch * w.y.in * w.x.in : w.pixels());
  return between > kCacheBytes && w.y.out >= 4 * w.y.size &&
         scratch_bytes() + 4 * (weights_of(expand) + weights_of(project)) <= 2 * kCacheBytes;
}

void ConvBlock::run(const float* in, const Layer (&layers)[3], float* out, const Team& team) const {
  const Window& w = depthwise;
  const int64_t lines = w.batch * w.y.out;
  const double cycles =
      static_cast<double>(w.pixels()) / 16 *
      static_cast<double>(weights_of(expand) + w.taps() * w.channels + weights_of(project));
  const int64_t members = std::min(team.worth(cycles), lines);
  const int64_t step = std::clamp<int64_t>(lines / members, 1, step_lines());
  const int64_t steps = ceil_div(w.y.out, step);
  std::array<int64_t, Team::kMaxSize> next;  // For each member, the task after its last.
  std::fill_n(next.begin(), members, -1);
  const Band band(*this, in, layers, out);
  team.parallel_for(w.batch * steps, members, [&](int64_t task, const Team& member) {
    const int64_t y = task % steps * step;
    band.run(task / steps * w.y.out + y, std::min(step, w.y.out - y),
             std::exchange(next[member.index()], task + 1) == task, member.scratch<float>());
  });
}

}  // namespace strop::kernels
