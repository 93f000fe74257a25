// Ops that read, write or add at positions given by data.
#include <algorithm>
#include <functional>

#include "base/loop_nest.h"
#include "kernels/scatter.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// Pairs each element of `listed` with one of `indexed`. `from` has an entry for each dimension of
/// `indexed`. It is either the dimension of `listed` whose coordinate to use, or int64 positions
/// that broadcast to `listed`.
class Pairing {
 public:
  Pairing(Planning& p, const Argument& from, const Tensor& indexed, const Tensor& listed)
      : indexed_(indexed.address),
        listed_(listed.expect(indexed.dtype).address),
        size_(size_of(indexed.dtype)),
        layouts_(layouts(p, from, indexed, listed)),
        nest_(layouts_) {}

  /// For one element.
  double cycles() const {
    for (size_t i = 0; i < lookups_.size(); ++i) {
      if (nest_.col_stride(i + 2) != 0) return 3;
    }
    return 0.5;
  }

  /// Calls `body(rows, cols, indexed, lookups, listed)` on blocks that cover all the pairs.
  template <class Body>
  void for_each(const Call& call, const Team& team, const Body& body) const {
    nest_.for_each(team, cycles(), [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
      const auto block = [&](size_t i, Address address, int64_t bytes) {
        return kernels::Block{call.at<std::byte>(address, at[i] * bytes), nest_.row_stride(i),
                              nest_.col_stride(i)};
      };
      std::array<kernels::Lookup, kMaxRank> placed;
      for (size_t i = 0; i < lookups_.size(); ++i) {
        placed[i] = lookups_[i].second;
        placed[i].positions = block(i + 2, lookups_[i].first, sizeof(int64_t));
      }
      body(rows, cols, block(1, indexed_, size_), std::span(placed).first(lookups_.size()),
           block(0, listed_, size_));
    });
  }

  /// Pairings that together have all the pairs, and of which no two reach the same element of
  /// `indexed`. They are cut along a dimension that no position has a say in.
  std::vector<Pairing> disjoint_parts() const {
    constexpr int64_t kMostParts = 16;
    constexpr int64_t kLeastPairs = 4096;
    constexpr int64_t kLeastApart = 256;  // Closer parts would share cache lines.
    const Layout& listed = layouts_[0];
    if (listed.count() == 0) return {*this};
    for (const int64_t dim : listed.order()) {
      const int64_t size = listed.sizes[dim];
      const int64_t count = std::min({kMostParts, size, listed.count() / kLeastPairs,
                                      size * layouts_[1].strides[dim] / kLeastApart});
      if (count < 2) continue;
      std::vector<Pairing> parts(count, *this);
      for (int64_t i = 0; i < count; ++i)
        parts[i].narrow(dim, size * i / count, size * (i + 1) / count);
      return parts;
    }
    return {*this};
  }

 private:
  void narrow(int64_t dim, int64_t begin, int64_t end) {
    listed_.bytes += begin * layouts_[0].strides[dim] * size_;
    indexed_.bytes += begin * layouts_[1].strides[dim] * size_;
    for (size_t i = 0; i < lookups_.size(); ++i)
      lookups_[i].first.bytes += begin * layouts_[i + 2].strides[dim] * size_of(DType::i64);
    for (Layout& layout : layouts_) layout.sizes[dim] = end - begin;
    nest_ = LoopNest(layouts_);
  }

  std::vector<Layout> layouts(Planning& p, const Argument& from, const Tensor& indexed,
                              const Tensor& listed) {
    require(from.list().size() == indexed.rank(), "expected an entry for each dimension of ",
            indexed.sizes);
    std::vector<Layout> all{listed, {listed.sizes, Dims(listed.rank(), 0)}};
    for (size_t d = 0; d < indexed.rank(); ++d) {
      if (from[d].get<Value*>() != nullptr) {
        const Tensor positions = p.read(from[d]).expect(DType::i64);
        all.push_back(positions.broadcast_to(listed.sizes));
        lookups_.push_back({positions.address, {{}, indexed.sizes[d], indexed.strides[d]}});
        continue;
      }
      const int64_t dim = from[d].integer();
      require(dim >= 0 && dim < std::ssize(listed.sizes) &&
                  (listed.sizes[dim] <= indexed.sizes[d] || listed.count() == 0),
              "cannot pair ", listed.sizes, " with ", indexed.sizes);
      all[1].strides[dim] += indexed.strides[d];
    }
    return all;
  }

  Address indexed_;
  Address listed_;
  int64_t size_;
  std::vector<std::pair<Address, kernels::Lookup>> lookups_;
  std::vector<Layout> layouts_;  // Of `listed`, `indexed` and each lookup.
  LoopNest nest_;
};

/// Emits `put(rows, cols, values, lookups, wrap, out)` for all of `values`. One thread does all the
/// writing to an element, so that the order is always the same.
template <class Put>
void emit_scatter(Planning& p, const Node& node, const Tensor& values, const Tensor& out,
                  const Put& put) {
  const Pairing whole(p, node["from"], out, values);
  const double cycles = whole.cycles() * static_cast<double>(values.count());
  p.emit(
      [=, parts = whole.disjoint_parts(),
       wrap = node.find("wrap") != nullptr && node["wrap"].flag()](const Call& call) {
        call.team.split(std::ssize(parts), cycles / static_cast<double>(parts.size()),
                        [&](int64_t begin, int64_t end, const Team&) {
                          for (int64_t i = begin; i < end; ++i) {
                            parts[i].for_each(call, Team(),
                                              [&](int64_t rows, int64_t cols, auto target,
                                                  auto lookups, auto source) {
                                                put(rows, cols, source, lookups, wrap, target);
                                              });
                          }
                        });
      },
      cycles);
}

/// gather(x, from, wrap)
void gather(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Tensor out = p.result(node.result());
  const Pairing pairing(p, node["from"], x, out);
  p.emit(
      [pairing, size = size_of(x.dtype), wrap = node["wrap"].flag()](const Call& call) {
        pairing.for_each(call, call.team,
                         [&](int64_t rows, int64_t cols, auto source, auto lookups, auto target) {
                           kernels::gather(size, rows, cols, source, lookups, wrap, target);
                         });
      },
      pairing.cycles() * static_cast<double>(out.count()));
}

/// scatter(x, values, from, wrap): `x`, with each of the values where `gather` would have read it.
/// Of those along one dimension that go to the same place, the last stays.
void scatter(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Tensor out = p.result(node.result(), x.order()).expect(x.dtype);
  p.copy(x, out);
  emit_scatter(p, node, p.read(node["values"]), out,
               std::bind_front(kernels::scatter, size_of(x.dtype)));
}

void emit_combining(Planning& p, const Node& node, const Tensor& values, const Tensor& out,
                    kernels::Combination combination) {
  const bool is_float = out.dtype == DType::f32;
  if (!is_float) out.expect(DType::i64);
  emit_scatter(p, node, values, out,
               std::bind_front(
                   is_float ? &kernels::scatter_reduce<float> : &kernels::scatter_reduce<int64_t>,
                   combination));
}

/// scatter_reduce(x, values, from, wrap, kind): the same in float32 or int64, but each place gets
/// the "sum", "product", "max" or "min" of its element of `x` and all its values.
void scatter_reduce(Planning& p, const Node& node) {
  using enum kernels::Combination;
  const Tensor x = p.read(node["x"]);
  const Tensor out = p.result(node.result(), x.order()).expect(x.dtype);
  p.copy(x, out);
  emit_combining(
      p, node, p.read(node["values"]), out,
      one_of<kernels::Combination>(
          node["kind"], {{"sum", sum}, {"product", product}, {"max", max}, {"min", min}}));
}

/// scatter_add(x, values, from, wrap): that sum, for an `x` and a result of any real type.
///
/// The sums are float32. For a large result in half precision, only the elements that are added to
/// are widened; `x` is then rounded first.
void scatter_add(Planning& p, const Node& node) {
  const Tensor values = p.read(node["values"]).expect(DType::f32);
  const Tensor out = p.result(node.result()).expect_real();
  const Tensor sums = out.dtype == DType::f32 ? out : p.allocate(DType::f32, out);
  const bool is_sparse = out.dtype != DType::f32 && 3 * values.count() < out.count();
  const auto convert_added = [&](const Tensor& source, const Tensor& target) {
    p.emit(
        [=, pairing = Pairing(p, node["from"], sums, values),
         wrap = node["wrap"].flag()](const Call& call) {
          pairing.for_each(
              call, Team(), [&](int64_t rows, int64_t cols, auto at, auto lookups, auto) {
                const int64_t offset = static_cast<float*>(at.data) - call.at<float>(sums.address);
                const kernels::Reals from = call.reals(source) + offset;
                kernels::convert_at(rows, cols,
                                    {from.data, at.row_stride, at.col_stride, from.type}, lookups,
                                    wrap, call.reals(target) + offset);
              });
        },
        1);
  };
  p.copy(p.read(node["x"]), is_sparse ? out : sums);
  if (is_sparse) convert_added(out, sums);
  emit_combining(p, node, values, sums, kernels::Combination::sum);
  if (is_sparse) return convert_added(sums, out);
  if (out.dtype != DType::f32) p.copy(sums, out);
}

/// masked_scatter(x, mask, values, takes_all): `x`, with one value after another where the mask,
/// which broadcasts, is true. Both are in row-major order. With takes_all, none may be left over.
void masked_scatter(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Tensor mask = p.read(node["mask"]).expect(DType::boolean);
  const Tensor values = p.contiguous(p.read(node["values"]).expect(x.dtype));
  const Tensor out = p.result(node.result()).expect(x.dtype);
  p.copy(x, out);
  p.emit(
      [=, nest = LoopNest(std::array<Layout, 2>{out, mask.broadcast_to(out.sizes)}),
       size = size_of(x.dtype), count = values.count(),
       takes_all = node["takes_all"].flag()](const Call& call) {
        int64_t taken = 0;
        nest.for_each(Team(), 1, [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
          taken += kernels::masked_scatter(
              size, rows, cols, call.at<std::byte>(values.address, taken * size), count - taken,
              {call.at<std::byte>(mask.address, at[1]), nest.row_stride(1), nest.col_stride(1)},
              {call.at<std::byte>(out.address, at[0] * size), nest.row_stride(0),
               nest.col_stride(0)});
        });
        require(!takes_all || taken == count, "the mask selects ", taken, " elements, for ", count,
                " values");
      },
      1);
}

}  // namespace

Definitions indexing() {
  return {{.schema = "gather(Tensor x, List from, bool wrap)", .plan = gather, .only_copies = true},
          {.schema = "scatter(Tensor x, Tensor values, List from, [bool wrap])",
           .plan = scatter,
           .results = like_x,
           .only_copies = true},
          {.schema = "scatter_add(Real x, Tensor values, List from, bool wrap)",
           .plan = scatter_add,
           .results = floats_like_x,
           .writes_half = true},
          {.schema = "scatter_reduce(Tensor x, Tensor values, List from, bool wrap, str kind)",
           .plan = scatter_reduce,
           .results = like_x},
          {.schema = "masked_scatter(Tensor x, Tensor mask, Tensor values, bool takes_all)",
           .plan = masked_scatter,
           .results = like_x,
           .only_copies = true}};
}

}  // namespace strop::ops
