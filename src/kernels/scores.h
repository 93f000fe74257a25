#pragma once

#include <cstddef>
#include <cstdint>

namespace strop::kernels {

/// How a list of ids compares with a matching list; docs/features.md defines each.
enum class Score : uint8_t { overlaps, overlap_count, max_count, jaccard, cosine, sum, min, max };

/// Row r holds the items from offsets[r] - offsets[0] up to offsets[r + 1] - offsets[0].
struct ScoredLists {
  const int64_t* offsets;
  const int64_t* ids;
  const float* scores;  ///< May be null where the score does not use them.
};

/// For rows in which the two lists together hold at most `longest` ids.
int64_t score_scratch_bytes(int64_t longest);

void score_lists(Score kind, int64_t rows, const ScoredLists& input, const ScoredLists& matching,
                 std::byte* scratch, float* out);

}  // namespace strop::kernels
