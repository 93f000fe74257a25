// Ops that read, write or add at positions given by data.
#include "base/loop_nest.h"
#include "kernels/move.h"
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
        nest_(layouts(p, from, indexed, listed)) {}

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

 private:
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
  LoopNest nest_;
};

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

/// scatter(x, values, from): `x`, with each of the values where `gather` would have read it.
void scatter(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Tensor values = p.read(node["values"]);
  const Tensor out = p.result(node.result()).expect(x.dtype);
  p.copy(x, out);
  p.emit(
      [pairing = Pairing(p, node["from"], out, values), size = size_of(x.dtype)](const Call& call) {
        pairing.for_each(call, Team(),
                         [&](int64_t rows, int64_t cols, auto target, auto lookups, auto source) {
                           kernels::scatter(size, rows, cols, source, lookups, target);
                         });
      },
      static_cast<double>(values.count()) / 4);
}

/// scatter_add(x, values, from, wrap): `x`, with each of the values added where `gather` would have
/// read it. One thread does the adding, so that the order is always the same.
///
/// The sums are float32. For a large result in half precision, only the elements that are added to
/// are widened; `x` is then rounded first.
void scatter_add(Planning& p, const Node& node) {
  const Tensor values = p.read(node["values"]).expect(DType::f32);
  const Tensor out = p.result(node.result()).expect_real();
  const Tensor sums = out.dtype == DType::f32 ? out : p.allocate(DType::f32, out);
  const bool is_sparse = out.dtype != DType::f32 && 3 * values.count() < out.count();
  p.copy(p.read(node["x"]), is_sparse ? out : sums);
  p.emit(
      [=, pairing = Pairing(p, node["from"], sums, values),
       wrap = node["wrap"].flag()](const Call& call) {
        const auto convert = [&](kernels::Reals from, kernels::Reals to) {
          pairing.for_each(
              call, Team(), [&](int64_t rows, int64_t cols, auto at, auto lookups, auto) {
                const int64_t offset = static_cast<float*>(at.data) - call.at<float>(sums.address);
                kernels::convert_at(rows, cols,
                                    {(from + offset).data, at.row_stride, at.col_stride, from.type},
                                    lookups, wrap, to + offset);
              });
        };
        if (is_sparse) convert(call.reals(out), call.reals(sums));
        pairing.for_each(call, Team(),
                         [&](int64_t rows, int64_t cols, auto target, auto lookups, auto source) {
                           kernels::scatter_add(rows, cols, source, lookups, wrap, target);
                         });
        if (is_sparse) convert(call.reals(sums), call.reals(out));
      },
      1);
  if (out.dtype != DType::f32 && !is_sparse) p.copy(sums, out);
}

}  // namespace

Definitions indexing() {
  return {{.schema = "gather(Tensor x, List from, bool wrap)", .plan = gather, .only_copies = true},
          {.schema = "scatter(Tensor x, Tensor values, List from)",
           .plan = scatter,
           .results = like_x,
           .only_copies = true},
          {.schema = "scatter_add(Real x, Tensor values, List from, bool wrap)",
           .plan = scatter_add,
           .results = floats_like_x,
           .writes_half = true}};
}

}  // namespace strop::ops
