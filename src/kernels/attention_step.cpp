#include "kernels/attention_step.h"

#include <cmath>

#include "base/layout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention_step.cpp"
#include <hwy/foreach_target.h>
// Per-target headers come after foreach_target.h.
#include "kernels/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace strop::kernels::HWY_NAMESPACE {
namespace {

/// Keys that all the heads finish before the next are read. Where positions are outermost, that
/// reads the cache in order; and widened, one head's stay in the first-level cache.
constexpr int64_t kBlock = 32;

/// A query's softmax over one run of keys: the highest score, the sum of the weights, and the sum
/// of the weighted values.
struct Partial {
  float* floats;

  static int64_t size(const Attention& p) { return round_up(p.value_depth, 16) + 16; }
  float& peak() const { return floats[0]; }
  float& total() const { return floats[1]; }
  float* sums() const { return floats + 16; }
};

int64_t runs_of(const Attention& p) {
  constexpr int64_t kMostTasks = 64;
  return std::clamp<int64_t>(ceil_div(p.keys, 2 * kBlock), 1, ceil_div(kMostTasks, p.batch));
}

/// Lane i is the sum of v[i]'s lanes.
HWY_INLINE V sums_of(V (&v)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t count = kLanes / 2; count >= 1; count /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) {
      v[i] = hn::Add(hn::ConcatEven(Floats(), v[2 * i + 1], v[2 * i]),
                     hn::ConcatOdd(Floats(), v[2 * i + 1], v[2 * i]));
    }
  }
#endif
  return v[0];
}

/// Rows of float32, which can be read in whole vectors. There are kBlock of them.
struct Rows {
  const float* first;
  int64_t stride;
};

/// Starts to fetch one head's share of a block, as four streams of keys and four of values. Where
/// the heads of a position lie together, a share is some positions and not some of each position.
HWY_INLINE void fetch_block(const Attention& p, int64_t item, int64_t head, int64_t key) {
  struct Share {
    const char* first;
    int64_t stride, bytes, begin, end;
  };
  constexpr int64_t kRows = kBlock / 4;
  const auto share_of = [&](const Heads& heads, int64_t depth) {
    const int64_t ways = heads.head_stride == depth ? p.key_heads : 1;
    const int64_t size = size_of(heads.first.type);
    const Matrix rows = heads.of(item, ways > 1 ? 0 : head).from(key, 0);
    return Share{static_cast<const char*>(rows.data), rows.row_stride * size, ways * depth * size,
                 head % ways * kRows / ways, (head % ways + 1) * kRows / ways};
  };
  const Share k = share_of(p.k, p.depth);
  const Share v = share_of(p.v, p.value_depth);
  for (int64_t r = std::min(k.begin, v.begin); r < std::max(k.end, v.end); ++r) {
    for (int64_t at = 0; at < std::max(k.bytes, v.bytes); at += 64) {
#pragma GCC unroll 4
      for (int64_t row = r; row < r + kBlock; row += kRows) {
        __builtin_prefetch(k.first + row * k.stride + at, 0, 2);
        __builtin_prefetch(v.first + row * v.stride + at, 0, 2);
      }
    }
  }
}

HWY_NOINLINE Rows block_of(Matrix from, int64_t count, int64_t depth, float* room) {
  if (from.type == DType::f32 && count == kBlock && depth % kLanes == 0)
    return {from.at(0, 0), from.row_stride};
  const int64_t stride = round_up(depth, kLanes);
  with_storage(from.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t r = 0; r < count; ++r) {
      const T* row = from.at<T>(r, 0);
      for_vectors(depth, [&](int64_t i, int64_t n) __attribute__((always_inline))
                         HWY_ATTR { store(load(row + i, n), room + r * stride + i); });
    }
  });
  fill_floats(0, (kBlock - count) * stride, room + count * stride);
  return {room, stride};
}

HWY_INLINE void score_block(const float* query, Rows keys, int64_t depth, float scale,
                            float* scores) {
  for (int64_t key = 0; key < kBlock; key += kLanes) {
    V sums[kLanes];
#pragma GCC unroll 16
    for (auto& sum : sums) sum = zero();
    for (int64_t i = 0; i < depth; i += kLanes) {
      const V q = load(query + i, depth - i);
      const float* row = keys.first + key * keys.stride + i;
#pragma GCC unroll 16
      for (int64_t k = 0; k < kLanes; ++k, row += keys.stride)
        sums[k] = hn::MulAdd(q, load(row), sums[k]);
    }
    store(hn::Mul(sums_of(sums), splat(scale)), scores + key);
  }
}

/// Turns scores into weights, and returns the factor for the sums of the blocks before.
HWY_INLINE V weigh_block(float* scores, Partial partial) {
  V peaks = splat(partial.peak());
  for (int64_t i = 0; i < kBlock; i += kLanes) peaks = hn::Max(load(scores + i), peaks);
  const float peak = max_of(peaks);
  const V shift = splat(peak == -kInfinity ? 0 : peak);
  V total = zero();
  for (int64_t i = 0; i < kBlock; i += kLanes) {
    const V weights = decay(hn::Sub(load(scores + i), shift));
    store(weights, scores + i);
    total = hn::Add(total, weights);
  }
  const V fade = decay(hn::Sub(splat(partial.peak()), shift));
  partial.peak() = peak;
  partial.total() = partial.total() * hn::GetLane(fade) + sum_of(total);
  return fade;
}

/// Even and odd keys have their own sums, to hide the latency of adding.
template <int64_t kVectors>
HWY_INLINE void add_values(const float* weights, Rows values, V fade, float* sums) {
  V parts[2 * kVectors];
#pragma GCC unroll 8
  for (int64_t v = 0; v < 2 * kVectors; ++v)
    parts[v] = v < kVectors ? hn::Mul(load(sums + v * kLanes), fade) : zero();
  for (int64_t key = 0; key < kBlock; key += 2) {
#pragma GCC unroll 8
    for (int64_t v = 0; v < 2 * kVectors; ++v) {
      const int64_t k = key + v / kVectors;
      parts[v] =
          hn::MulAdd(splat(weights[k]),
                     load(values.first + k * values.stride + v % kVectors * kLanes), parts[v]);
    }
  }
#pragma GCC unroll 4
  for (int64_t v = 0; v < kVectors; ++v)
    store(hn::Add(parts[v], parts[v + kVectors]), sums + v * kLanes);
}

/// `partials` has one for each head and query, `stride` floats apart.
void attend_run(const Attention& p, int64_t item, int64_t begin, int64_t end, float* partials,
                int64_t stride, float* room) {
  const int64_t group = p.heads / p.key_heads;
  float* value_room = room + kBlock * round_up(p.depth, 16);
  float* query_room = value_room + kBlock * round_up(p.value_depth, 16);
  for (int64_t row = 0; row < p.heads * p.queries; ++row) {
    fill_floats(0, Partial::size(p), partials + row * stride);
    Partial{partials + row * stride}.peak() = -kInfinity;
  }
  for (int64_t shared = 0; shared < p.key_heads && begin < end; ++shared)
    fetch_block(p, item, shared, begin);
  for (int64_t key = begin; key < end; key += kBlock) {
    const int64_t count = std::min(kBlock, end - key);
    for (int64_t shared = 0; shared < p.key_heads; ++shared) {
      if (key + kBlock < end) fetch_block(p, item, shared, key + kBlock);
      const Rows keys = block_of(p.k.of(item, shared).from(key, 0), count, p.depth, room);
      const Rows values =
          block_of(p.v.of(item, shared).from(key, 0), count, p.value_depth, value_room);
      for (int64_t head = shared * group; head < (shared + 1) * group; ++head) {
        for (int64_t query = 0; query < p.queries; ++query) {
          HWY_ALIGN float scores[kBlock];
          score_block(as_floats(p.q.of(item, head).from(query, 0).reals(), p.depth, query_room),
                      keys, p.depth, p.scale, scores);
          if (p.mask.first.data != nullptr) {
            const Matrix mask = p.mask.of(item, head).from(query, key);
            if (mask.col_stride == 1) add_floats(mask.at(0, 0), count, scores);
            for (int64_t i = 0; i < count && mask.col_stride != 1; ++i) scores[i] += *mask.at(0, i);
          }
          std::fill(scores + count, scores + kBlock, -kInfinity);
          const Partial partial{partials + (head * p.queries + query) * stride};
          const V fade = weigh_block(scores, partial);
          int64_t i = 0;
          for (; i + 4 * kLanes <= p.value_depth; i += 4 * kLanes)
            add_values<4>(scores, {values.first + i, values.stride}, fade, partial.sums() + i);
          for (; i < p.value_depth; i += kLanes)
            add_values<1>(scores, {values.first + i, values.stride}, fade, partial.sums() + i);
        }
      }
    }
  }
}

/// Combines one query's runs, whose partials are `stride` floats apart.
void finish_query(const Attention& p, float* partials, int64_t runs, int64_t stride, Reals out,
                  float* sums) {
  float peak = -kInfinity;
  for (int64_t run = 0; run < runs; ++run)
    peak = std::max(peak, Partial{partials + run * stride}.peak());
  float total = 0;
  fill_floats(0, round_up(p.value_depth, kLanes), sums);
  for (int64_t run = 0; run < runs; ++run) {
    const Partial partial{partials + run * stride};
    const V fade = decay(splat(partial.peak() - (peak == -kInfinity ? 0 : peak)));
    total += partial.total() * hn::GetLane(fade);
    for (int64_t i = 0; i < p.value_depth; i += kLanes)
      store(hn::MulAdd(load(partial.sums() + i), fade, load(sums + i)), sums + i);
  }
  const V factor = splat(total == 0 && p.zero_masked_rows ? 0 : 1 / total);
  float* to = room_for(out, sums);
  for_vectors(p.value_depth, [&](int64_t i, int64_t n)
                                 HWY_ATTR { store(hn::Mul(load(sums + i), factor), to + i, n); });
  put_floats(to, p.value_depth, out);
}

void attend_all_runs(const Attention& p, float* partials, const Team& team) {
  const int64_t runs = runs_of(p);
  const int64_t blocks = ceil_div(p.keys, kBlock);
  const int64_t rows = p.heads * p.queries;
  const int64_t size = Partial::size(p);
  const double cycles = static_cast<double>(p.batch * (rows + 4 * p.key_heads) * p.keys) *
                        static_cast<double>(p.depth + p.value_depth) / kLanes;
  const Team alone(team.scratch<std::byte>());
  (team.worth(cycles) > 1 ? team : alone)
      .parallel_for(p.batch * runs, [&](int64_t task, const Team& member) HWY_ATTR {
        const int64_t run = task % runs;
        attend_run(p, task / runs, blocks * run / runs * kBlock,
                   std::min(blocks * (run + 1) / runs * kBlock, p.keys),
                   partials + task * rows * size, size, member.scratch<float>());
      });
  team.split(p.batch * rows, static_cast<double>(runs * size) / 4,
             [&](int64_t begin, int64_t end, const Team& member) HWY_ATTR {
               for (int64_t i = begin; i < end; ++i) {
                 const int64_t item = i / rows;
                 const int64_t row = i % rows;
                 finish_query(p, partials + (item * runs * rows + row) * size, runs, rows * size,
                              p.out.of(item, row / p.queries).from(row % p.queries, 0).reals(),
                              member.scratch<float>());
               }
             });
}

}  // namespace
}  // namespace strop::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strop::kernels {

HWY_EXPORT(attend_all_runs);

int64_t step_partial_floats(const Attention& p) {
  return product(std::array{p.batch, HWY_NAMESPACE::runs_of(p), p.heads, p.queries,
                            HWY_NAMESPACE::Partial::size(p)});
}

int64_t step_scratch_bytes(const Attention& p) {
  return (HWY_NAMESPACE::kBlock + 1) * (round_up(p.depth, 16) + round_up(p.value_depth, 16)) * 4;
}

void attend_step(const Attention& problem, float* partials, const Team& team) {
  HWY_DYNAMIC_DISPATCH(attend_all_runs)(problem, partials, team);
}

}  // namespace strop::kernels
#endif
