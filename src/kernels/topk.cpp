// Which of several equal elements is taken decides, say, the expert that a token goes to. Torch
// leaves that to the standard library's algorithms, so the same ones run here, in the same cases.
#include "kernels/topk.h"

#include <algorithm>
#include <cmath>

namespace strop::kernels {
namespace {

template <class T>
struct Ranked {
  T value;
  int64_t position;
};

template <class T, bool kLargest>
struct Precedes {
  bool operator()(T a, T b) const {
    if constexpr (!kLargest) std::swap(a, b);
    return a > b || (std::isnan(a) && !std::isnan(b));
  }
  bool operator()(const Ranked<T>& a, const Ranked<T>& b) const {
    return (*this)(a.value, b.value);
  }
};

/// A partial sort ignores each element that does not precede the kth best before it. This lists the
/// others, and passes over most blocks with one vectorised test. It returns the end of the list.
template <class T, bool kLargest>
Ranked<T>* list_contenders(const TopK& p, const T* x, Ranked<T>* out, T* heap) {
  constexpr int64_t kBlock = 64;
  const Precedes<T, kLargest> precedes;
  const int64_t stride = p.axis.inner;
  for (int64_t i = 0; i < p.k; ++i) *out++ = {heap[i] = x[i * stride], i};
  std::make_heap(heap, heap + p.k, precedes);
  for (int64_t begin = p.k; begin < p.axis.length; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, p.axis.length);
    if (stride == 1) {
      const T worst = heap[0];
      int beaten = 0;
      for (int64_t i = begin; i < end; ++i) beaten += kLargest ? x[i] <= worst : x[i] >= worst;
      if (beaten == end - begin) continue;
    }
    for (int64_t i = begin; i < end; ++i) {
      if (!precedes(x[i * stride], heap[0])) continue;
      std::pop_heap(heap, heap + p.k, precedes);
      *out++ = {heap[p.k - 1] = x[i * stride], i};
      std::push_heap(heap, heap + p.k, precedes);
    }
  }
  return out;
}

/// Leaves the results at the start of `list`.
template <class T, bool kLargest>
void select_best(const TopK& p, const T* x, Ranked<T>* list) {
  const Precedes<T, kLargest> precedes;
  Ranked<T>* end = list + p.axis.length;
  if (64 * p.k <= p.axis.length) {
    end = list_contenders<T, kLargest>(p, x, list, reinterpret_cast<T*>(end));
    return void(std::partial_sort(list, list + p.k, end, precedes));
  }
  for (int64_t i = 0; i < p.axis.length; ++i) list[i] = {x[i * p.axis.inner], i};
  std::nth_element(list, list + p.k - 1, end, precedes);
  if (p.sorted) std::sort(list, list + p.k - 1, precedes);
}

template <class T, bool kLargest>
void sort_line(const Sort& p, const T* x, Ranked<T>* list) {
  const Precedes<T, kLargest> precedes;
  for (int64_t i = 0; i < p.axis.length; ++i) list[i] = {x[i * p.axis.inner], i};
  std::sort(list, list + p.axis.length, [&](const Ranked<T>& a, const Ranked<T>& b) {
    return precedes(a, b) || (p.stable && a.position < b.position && !precedes(b, a));
  });
}

/// Stores the first `k` of what `rank(line, list)` leaves in the list, for each line.
template <class T, class Rank>
void rank_lines(Axis axis, int64_t k, const T* x, T* values, int64_t* positions, const Team& team,
                const Rank& rank) {
  const int64_t inner = axis.inner;
  const auto cycles = static_cast<double>(std::min(axis.length + 400 * k, 20 * axis.length));
  if (k == 0) return;
  team.split(axis.outer * inner, cycles, [&](int64_t begin, int64_t end, const Team& member) {
    auto* list = member.scratch<Ranked<T>>();
    for (int64_t line = begin; line < end; ++line) {
      rank(x + line / inner * axis.length * inner + line % inner, list);
      for (int64_t i = 0; i < k; ++i) {
        const int64_t to = (line / inner * k + i) * inner + line % inner;
        values[to] = list[i].value;
        positions[to] = list[i].position;
      }
    }
  });
}

template <class T>
void select_all(const TopK& p, const T* x, T* values, int64_t* positions, const Team& team) {
  rank_lines(p.axis, p.k, x, values, positions, team, [&](const T* line, Ranked<T>* list) {
    p.largest ? select_best<T, true>(p, line, list) : select_best<T, false>(p, line, list);
  });
}

template <class T>
void sort_all(const Sort& p, const T* x, T* values, int64_t* positions, const Team& team) {
  rank_lines(
      p.axis, p.axis.length, x, values, positions, team, [&](const T* line, Ranked<T>* list) {
        p.descending ? sort_line<T, true>(p, line, list) : sort_line<T, false>(p, line, list);
      });
}

}  // namespace

void Sort::run(const float* x, float* values, int64_t* positions, const Team& team) const {
  sort_all(*this, x, values, positions, team);
}

void Sort::run(const int64_t* x, int64_t* values, int64_t* positions, const Team& team) const {
  sort_all(*this, x, values, positions, team);
}

void TopK::run(const float* x, float* values, int64_t* positions, const Team& team) const {
  select_all(*this, x, values, positions, team);
}

void TopK::run(const int64_t* x, int64_t* values, int64_t* positions, const Team& team) const {
  select_all(*this, x, values, positions, team);
}

}  // namespace strop::kernels
