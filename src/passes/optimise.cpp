#include "graph/verify.h"
#include "passes/passes.h"

namespace strop {

Fusions optimise(Graph& graph) {
  using namespace passes;
  Fusions fusions;
  // Patterns are recognised while elementwise functions are still single nodes.
  for (const auto pass :
       {simplify, merge_common_subexpressions, fold_constants, merge_common_subexpressions,
        recognise_norms, recognise_attention, simplify, share_key_heads, pool_embeddings,
        fuse_interaction, fuse_elementwise, fuse_epilogues, fuse_add_norm, merge_projections,
        loosen_lengths}) {
    pass(graph, fusions);
    remove_dead_code(graph, fusions);
  }
  verify(graph);
  return fusions;
}

}  // namespace strop
