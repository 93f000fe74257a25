#include "kernels/pad_image.h"

#include <cstring>

#include "kernels/convert.h"

namespace strop::kernels {
namespace {

/// Transposing whole vectors would cost a picture's few planes more than moving single floats.
void interleave_three(Matrix from, int64_t pixels, float* to) {
  const float* red = from.at(0, 0);
  const float* green = from.at(0, 1);
  const float* blue = from.at(0, 2);
  for (int64_t x = 0; x < pixels; ++x, to += 3) {
    to[0] = red[x];
    to[1] = green[x];
    to[2] = blue[x];
  }
}

}  // namespace

Window with_padding_inside(Window window) {
  for (Slide* slide : {&window.y, &window.x})
    slide->in = std::max(slide->in + std::exchange(slide->padding, 0), slide->reach());
  return window;
}

void pad_images(const Window& w, const StridedImages& in, Reals out, const Team& team) {
  const Window padded = with_padding_inside(w);
  const int64_t pitch = padded.x.in * w.channels;
  const auto clear = [&](Reals from, int64_t pixels) {
    std::memset(from.data, 0, pixels * w.channels * size_of(out.type));
  };
  const bool is_picture = w.channels == 3 && in.line.row_stride == 1 &&
                          in.line.type == DType::f32 && out.type == DType::f32;
  const auto pad_line = [&](int64_t line) {
    const Reals to = out + line * pitch;
    const int64_t y = line % padded.y.in - w.y.padding;
    if (y < 0 || y >= w.y.in) return clear(to, padded.x.in);
    const Matrix from = in.line.after(line / padded.y.in * in.image_stride + y * in.line_stride);
    const Reals inside = to + w.x.padding * w.channels;
    clear(to, w.x.padding);
    if (is_picture) {
      interleave_three(from, w.x.in, inside.as<float>());
    } else {
      convert(from, w.x.in, w.channels, {inside.data, w.channels, 1, out.type});
    }
    clear(inside + w.x.in * w.channels, padded.x.in - w.x.padding - w.x.in);
  };
  team.split(w.batch * padded.y.in, static_cast<double>(pitch) / 4,
             [&](int64_t begin, int64_t end, const Team&) {
               for (int64_t line = begin; line < end; ++line) pad_line(line);
             });
}

}  // namespace strop::kernels
