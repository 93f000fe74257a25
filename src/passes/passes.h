#pragma once

#include <map>
#include <string>

#include "graph/graph.h"

namespace strop {

/// How many times each fusion fired.
using Fusions = std::map<std::string, int>;

/// In training the weights change between calls, so nothing that is made from them is kept.
enum class Purpose : uint8_t { inference, training };

/// Replaces each ATen node by native ones where there are kernels for it. The others stay foreign,
/// with the reason. Throws if the graph cannot be run faithfully.
Fusions lower(Graph& graph, Purpose purpose = Purpose::inference);

/// Runs those of the passes below that suit the purpose, on a lowered graph. If it
/// `zeroes_padding`, results may have zeros at the positions that attention hides.
Fusions optimise(Graph& graph, Purpose purpose = Purpose::inference, bool zeroes_padding = false);

// Each pass has a file, which says what it matches. It may leave dead nodes behind.
namespace passes {
void remove_dead_code(Graph& graph, Fusions& fusions);
void keep_float32(Graph& graph, Fusions& fusions);
void simplify(Graph& graph, Fusions& fusions);
void fold_constants(Graph& graph, Fusions& fusions);
void merge_common_subexpressions(Graph& graph, Fusions& fusions);
void recognise_norms(Graph& graph, Fusions& fusions);
void recognise_attention(Graph& graph, Fusions& fusions);
void recognise_rotations(Graph& graph, Fusions& fusions);
void share_key_heads(Graph& graph, Fusions& fusions);
void absorb_padding(Graph& graph, Fusions& fusions);
void pool_embeddings(Graph& graph, Fusions& fusions);
void fuse_interaction(Graph& graph, Fusions& fusions);
void drop_unread_rows(Graph& graph, Fusions& fusions);
void skip_padding(Graph& graph, Fusions& fusions);
/// The same, in the same file, but it may also leave zeros in the results.
void zero_padding(Graph& graph, Fusions& fusions);
void fuse_cross_entropy(Graph& graph, Fusions& fusions);
void fuse_bias_gradients(Graph& graph, Fusions& fusions);
void absorb_casts(Graph& graph, Fusions& fusions);
void keep_weight_casts(Graph& graph, Fusions& fusions);
void keep_computed_filters(Graph& graph, Fusions& fusions);
void fuse_elementwise(Graph& graph, Fusions& fusions);
void fuse_epilogues(Graph& graph, Fusions& fusions);
/// The same, in the same file, for a convolution's bias and batch norm alone.
void fuse_conv_affines(Graph& graph, Fusions& fusions);
void merge_vector_maps(Graph& graph, Fusions& fusions);
void fuse_conv_blocks(Graph& graph, Fusions& fusions);
void fuse_add_norm(Graph& graph, Fusions& fusions);
void merge_projections(Graph& graph, Fusions& fusions);
void grow_caches(Graph& graph, Fusions& fusions);
void loosen_lengths(Graph& graph, Fusions& fusions);
}  // namespace passes

}  // namespace strop
