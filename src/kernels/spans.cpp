#include "kernels/spans.h"

#include <algorithm>
#include <cmath>

namespace strop::kernels {

void Span::cover(Span other) {
  if (other.is_empty()) return;
  *this = is_empty() ? other : Span{std::min(begin, other.begin), std::max(end, other.end)};
}

Span visible_keys(Matrix mask, int64_t length, bool causal, Span queries) {
  // Beside a key that is not so low, it has no weight unless a score is of this size too.
  constexpr float kHidden = -1e30F;
  if (mask.row_stride == 0 && !causal) queries.end = std::min(queries.end, queries.begin + 1);
  Span all;
  for (int64_t query = queries.begin; query < queries.end; ++query) {
    const auto trimmed = [&](float limit) {
      Span keys{0, causal ? query + 1 : length};
      while (!keys.is_empty() && *mask.at(query, keys.begin) <= limit) ++keys.begin;
      while (!keys.is_empty() && *mask.at(query, keys.end - 1) <= limit) --keys.end;
      return keys;
    };
    // With every key hidden by a finite number, the softmax is spread over them.
    const Span keys = trimmed(kHidden);
    all.cover(keys.is_empty() ? trimmed(-INFINITY) : keys);
  }
  return all;
}

}  // namespace strop::kernels
