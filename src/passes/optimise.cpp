#include "graph/verify.h"
#include "passes/passes.h"

namespace strop {

Fusions optimise(Graph& graph, Purpose purpose, bool zeroes_padding) {
  using namespace passes;
  Fusions fusions;
  const auto run = [&](std::initializer_list<void (*)(Graph&, Fusions&)> list) {
    for (const auto pass : list) {
      pass(graph, fusions);
      remove_dead_code(graph, fusions);
    }
  };
  // Patterns are recognised while elementwise functions are still single nodes.
  run({keep_float32, simplify, merge_common_subexpressions, fold_constants,
       merge_common_subexpressions, recognise_norms, recognise_attention, simplify, share_key_heads,
       absorb_padding, pool_embeddings, fuse_interaction, fuse_cross_entropy});
  if (purpose == Purpose::inference) {
    run({drop_unread_rows, zeroes_padding ? zero_padding : skip_padding, simplify,
         merge_common_subexpressions});
  }
  if (purpose == Purpose::inference) run({grow_caches, recognise_rotations});
  run({absorb_casts, merge_common_subexpressions});
  if (purpose == Purpose::inference)
    run({keep_weight_casts, keep_computed_filters, simplify, merge_common_subexpressions});
  run({fuse_conv_affines, fuse_elementwise, fuse_epilogues, fuse_add_norm});
  if (purpose == Purpose::training) run({fuse_bias_gradients});
  run({merge_projections});
  if (purpose == Purpose::inference) run({merge_vector_maps, fuse_conv_blocks, loosen_lengths});
  verify(graph);
  return fusions;
}

}  // namespace strop
