#include "kernels/topk.h"

#include "ops/along.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// The values, and their positions.
Types topk_results(const ArgumentView& a) {
  const Shape sizes = with_size(a.sizes("self"), a["dim"].integer(), a["k"].expr());
  return {{a.type("self").dtype, sizes}, {DType::i64, sizes}};
}

Types sort_results(const ArgumentView& a) {
  return {a.type("self"), {DType::i64, a.sizes("self")}};
}

template <class Problem>
void emit_ranking(Planning& p, const Node& node, const Along& along, int64_t k, Problem problem) {
  require(node.results.size() == 2, "expected two results");
  const Address values = along.result(p, node.results[0], k).expect(along.x.dtype).address;
  const Address positions = along.result(p, node.results[1], k).expect(DType::i64).address;
  emit_typed(
      p, along.x,
      [=]<class T>(const Call& call, T* x) {
        problem.run(x, call.at<T>(values), call.at<int64_t>(positions), call.team);
      },
      problem.scratch_bytes());
}

void plan_topk(Planning& p, const Node& node) {
  const Along along(p, p.read(node["self"]), {node["dim"].integer()});
  const int64_t k = p.integer(node["k"]);
  require(k >= 0 && k <= along.axis.length, "cannot take ", k, " of ", along.axis.length,
          " elements");
  emit_ranking(p, node, along, k,
               kernels::TopK{along.axis, k, node["largest"].flag(), node["sorted"].flag()});
}

void plan_sort(Planning& p, const Node& node) {
  const Along along(p, p.read(node["self"]), {node["dim"].integer()});
  const bool is_stable = !node["stable"].none() && node["stable"].flag();
  emit_ranking(p, node, along, along.axis.length,
               kernels::Sort{along.axis, node["descending"].flag(), is_stable});
}

}  // namespace

Definitions topk() {
  return {{.schema = "topk(Tensor self, int k, dim dim, bool largest, bool sorted)",
           .plan = plan_topk,
           .results = topk_results,
           .implements_aten = true},
          {.schema = "sort(Tensor self, bool? stable, dim dim, bool descending)",
           .plan = plan_sort,
           .results = sort_results,
           .implements_aten = true}};
}

}  // namespace strop::ops
