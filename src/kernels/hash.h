#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace strop::kernels {

/// The 64 bits of `sigrid_hash` before its remainder: Thomas Wang's integer mix, joined with the
/// salt as CityHash joins two words.
struct Mixer {
  uint64_t first = (1U << 21U) - 1;
  uint64_t second = 265;
  uint64_t third = 21;
  uint64_t fourth = (1U << 31U) + 1;
  uint64_t odd = 0x9DDFEA08EB382D69;

  /// Mixes several ids a step at a time, each with its entry of `state` as the salt. One id alone
  /// is a single chain of 19 dependent operations, which leaves a core mostly idle.
  template <size_t kCount>
  [[gnu::always_inline]] void mix(std::array<uint64_t, kCount> k,
                                  std::array<uint64_t, kCount>& state) const {
    const auto each = [&](const auto& step) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (size_t i = 0; i < kCount; ++i) k[i] = step(k[i], state[i]);
    };
    each([&](uint64_t x, uint64_t) { return x * first - 1; });
    each([&](uint64_t x, uint64_t) { return (x ^ (x >> 24U)) * second; });
    each([&](uint64_t x, uint64_t) { return (x ^ (x >> 14U)) * third; });
    each([&](uint64_t x, uint64_t) { return (x ^ (x >> 28U)) * fourth; });
    each([&](uint64_t x, uint64_t salt) { return (x ^ salt) * odd; });
    each([&](uint64_t x, uint64_t salt) { return (salt ^ x ^ (x >> 47U)) * odd; });
    each([&](uint64_t x, uint64_t) { return (x ^ (x >> 47U)) * odd; });
    state = k;
  }

  [[gnu::always_inline]] uint64_t operator()(uint64_t id, uint64_t salt) const {
    std::array state{salt};
    mix<1>({id}, state);
    return state[0];
  }
};

/// Hashes the tuples (parts[0][i], parts[1][i], ...) into [0, max_value): each id's mix is the salt
/// of the next. With one part, this is `sigrid_hash`.
void hash_ids(std::span<const int64_t* const> parts, int64_t count, int64_t salt, int64_t max_value,
              int64_t* out);

}  // namespace strop::kernels
