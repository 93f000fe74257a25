// The ops of a decoder's step: its KV cache, and rotary position embeddings.
#include "kernels/move.h"
#include "kernels/rotate.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// Copies `from` to the positions of `cache` from `first` on.
void copy_positions(const Call& call, const Tensor& from, const Tensor& cache, int64_t first) {
  const int64_t size = size_of(from.dtype);
  const int64_t heads = from.sizes[1];
  const int64_t length = from.sizes[2];
  const int64_t depth = from.sizes[3];
  const auto copy = [&](int64_t begin, int64_t end, const Team&) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t source = i / heads * from.strides[0] + i % heads * from.strides[1];
      const int64_t target = first * cache.strides[2] + i * depth;
      kernels::copy(
          size, length, depth,
          {call.at<std::byte>(from.address, source * size), from.strides[2], from.strides[3]},
          {call.at<std::byte>(cache.address, target * size), cache.strides[2], 1});
    }
  };
  if (length * depth > 0)
    call.team.split(from.sizes[0] * heads, static_cast<double>(length * depth) / 4, copy);
}

/// append(past, x): the two joined along the positions of batch x head x position x feature. The
/// positions of the result are outermost in memory, so that it can be `past` with more at its end.
void append(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Dims sizes = p.sizes(node.result());
  require(sizes.size() == 4 && x.rank() == 4, "a cache has four dimensions");
  const auto with_length = [&](int64_t length) {
    return Dims{sizes[0], sizes[1], length, sizes[3]};
  };
  x.expect(node.result()->dtype(), with_length(x.sizes[2]));
  Tensor past;
  if (!node["past"].none()) {
    const Shape& declared = node["past"].value()->sizes();
    require(declared.size() == 4 && declared == with_size(node.result()->sizes(), 2, declared[2]) &&
                node["past"].value()->producer == nullptr,
            "a cache must be an input, of the result's other sizes");
    past = p.read(node["past"]).expect(x.dtype, 4);
  }
  const Dims strides{sizes[1] * sizes[3], sizes[3], sizes[0] * sizes[1] * sizes[3], 1};
  const Tensor cache = p.cache_result(node.result(), {sizes, strides});
  p.emit(
      [=, total = node.result()->sizes()[2]](const Call& call) {
        const Tensor& old = call.late->now(past);
        const int64_t kept = old.rank() == 0 ? 0 : old.sizes[2];
        const int64_t length = as_integer(total.evaluate(call.late->symbols()));
        require(kept + x.sizes[2] == length, "the parts do not fill ", length, " positions");
        bool lies_alike = kept > 0;
        for (size_t d = 0; d < old.rank(); ++d)
          lies_alike = lies_alike && (old.sizes[d] == 1 || old.strides[d] == cache.strides[d]);
        if (!call.late->grow(cache, length, lies_alike ? &old : nullptr) && kept > 0)
          copy_positions(call, old, cache, 0);
        copy_positions(call, x, cache, kept);
      },
      static_cast<double>(x.count()) / 4);
}

/// rotate(x, cos, sin): x cos + [-x2, x1] sin, where x1 and x2 are the halves of the last of four
/// dimensions. The factors broadcast in the others.
void rotate(Planning& p, const Node& node) {
  const Tensor x = p.with_rows(p.read(node["x"]).expect_real(4));
  const auto factor = [&](const char* name) {
    const Tensor given = p.read(node[name]).expect_real();
    require(given.rank() > 0 && given.sizes.back() == x.sizes[3] && x.sizes[3] % 2 == 0,
            "cannot rotate ", x.sizes, " by ", given.sizes);
    const Tensor rows = p.with_rows(given);
    return rows.view(rows.broadcast_to(x.sizes));
  };
  const std::array tensors{x, factor("cos"), factor("sin"),
                           p.result(node.result(), {0, 2, 1, 3}).expect_real(x.sizes)};
  if (x.count() == 0) return;
  p.emit(
      [tensors](const Call& call) {
        const Dims& sizes = tensors[0].sizes;
        const auto run = [&](int64_t begin, int64_t end, const Team&) {
          for (int64_t i = begin; i < end; ++i) {
            const auto heads = [&](size_t which) {
              const Tensor& t = tensors[which];
              const int64_t at = i / sizes[2] * t.strides[0] + i % sizes[2] * t.strides[2];
              return kernels::Matrix{(call.reals(t) + at).data, t.strides[1], 1, t.dtype};
            };
            kernels::rotate(heads(0), heads(1), heads(2), sizes[1], sizes[3], heads(3));
          }
        };
        call.team.split(sizes[0] * sizes[2], static_cast<double>(sizes[1] * sizes[3]) / 2, run);
      },
      static_cast<double>(x.count()) / 2);
}

}  // namespace

Definitions generation() {
  return {{.schema = "append(Tensor? past, Tensor x)", .plan = append, .takes_loose = always},
          {.schema = "rotate(Real x, Real cos, Real sin)",
           .plan = rotate,
           .results = floats_like_x,
           .writes_half = true}};
}

}  // namespace strop::ops
