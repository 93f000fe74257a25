#include "graph/verify.h"
#include "passes/passes.h"

namespace strop {

Fusions optimise(Graph& graph, Purpose purpose) {
  using namespace passes;
  Fusions fusions;
  // Patterns are recognised while elementwise functions are still single nodes.
  for (const auto pass :
       {simplify, merge_common_subexpressions, fold_constants, merge_common_subexpressions,
        recognise_norms, recognise_attention, simplify, share_key_heads, pool_embeddings,
        fuse_interaction, fuse_cross_entropy, fuse_elementwise, fuse_epilogues, fuse_add_norm,
        merge_projections}) {
    pass(graph, fusions);
    remove_dead_code(graph, fusions);
  }
  (purpose == Purpose::inference ? loosen_lengths : fuse_bias_gradients)(graph, fusions);
  remove_dead_code(graph, fusions);
  verify(graph);
  return fusions;
}

}  // namespace strop
