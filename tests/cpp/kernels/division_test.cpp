// How work is divided among more threads than a test's machine has, by counting.
#include "kernels/division.h"

#include <numeric>

#include "kernels/gemm.h"
#include "kernels/quantized.h"
#include "kernels/targets.h"

namespace strop::testing::dividing {
namespace {

using namespace kernels;
using I = int64_t;

/// The work that is dealt to each member.
class Tally {
 public:
  Tally(int size, I scratch_bytes = 0)
      : work_(size),
        scratch_(scratch_bytes),
        team(Team::rehearsing(size, scratch_.data(), owner_)) {}

  void add(I work) {
    work_[owner_] += work;
    largest_ = std::max(largest_, work);
  }

  I members() const { return std::ssize(work_) - std::ranges::count(work_, 0); }
  I total() const { return std::reduce(work_.begin(), work_.end()); }
  /// The busiest member's, and the largest piece's, over an even share.
  double imbalance() const { return over_share(std::ranges::max(work_)); }
  double largest_piece() const { return over_share(largest_); }

 private:
  double over_share(I work) const {
    return static_cast<double>(work * std::ssize(work_)) / static_cast<double>(total());
  }

  std::vector<I> work_;
  Memory scratch_;
  int owner_ = 0;
  I largest_ = 0;

 public:
  const Team team;
};

TEST(Division, GivesEveryMemberAnEvenShareOfResNetsLayers) {
  for (const int size : {4, 16, 64}) {
    for (const auto& [pixels, channels, taps, filters] : {std::array<I, 4>{12544, 3, 49, 64},
                                                          {3136, 64, 1, 256},
                                                          {784, 512, 1, 128},
                                                          {196, 256, 1, 1024},
                                                          {196, 1024, 1, 256},
                                                          {49, 512, 9, 512},
                                                          {49, 512, 1, 2048},
                                                          {784, 2048, 1, 512}}) {
      SCOPED_TRACE(str(size, " threads, ", pixels, "x", channels, "x", filters));
      const auto weights = static_cast<double>(channels * taps * filters);
      const Division::Problem problem{ceil_div(pixels, 8), ceil_div(filters, 48),
                                      static_cast<double>(4 * pixels * channels), 4 * weights,
                                      static_cast<double>(pixels) * weights / 32};
      Tally tally(size);
      std::vector<int> visits(problem.tiles * problem.panels);
      Division(problem, tally.team).run(tally.team, [&](const Rectangle& area, const Team&) {
        tally.add(area.rows * area.cols);
        for (I i = 0; i < area.rows * area.cols; ++i)
          ++visits.at((area.row + i / area.cols) * problem.panels + area.col + i % area.cols);
      });
      EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
      // No division is finer than a tile and a panel.
      const double grain = static_cast<double>(size) / static_cast<double>(visits.size());
      EXPECT_LE(tally.imbalance(), 1.25 + grain);
      EXPECT_LE(tally.largest_piece(), size == 4 ? 0.4 : 1.25 + grain);
    }
  }
}

TEST(Division, SharesOutProducts) {
  constexpr I kDepth = 64;
  for (const auto& [rows, cols] : {std::pair<I, I>(1, 49152), {16, 4096}, {512, 384}}) {
    const Floats a(rows * kDepth);
    const Floats b(kDepth * cols);
    const std::vector<uint32_t> packed(quantized_words(Precision::int8, kDepth, cols));
    Floats out(rows * cols);
    for (const int size : {4, 16, 64}) {
      SCOPED_TRACE(str(size, " threads, ", rows, "x", cols));
      Tally floats(size, gemm_scratch_bytes(rows, kDepth, cols));
      const Factor factor{{b.data(), 1, kDepth}, cols, out.data(), cols};
      fma_gemm(
          {a.data(), kDepth, 1}, rows, kDepth, {&factor, 1},
          [&](size_t, const Rectangle& area) { floats.add(area.rows * area.cols); }, floats.team);
      EXPECT_EQ(floats.total(), rows * cols);
      EXPECT_LE(floats.imbalance(), 1.5);
      if (size > 16) continue;  // In bytes they are not worth so many.
      Tally bytes(size, int8_scratch_bytes(kDepth));
      const Int8Factor narrow{packed.data(), cols, out.data()};
      int8_gemm(
          {a.data(), kDepth, 1}, rows, kDepth, {&narrow, 1},
          [&](size_t, const Rectangle& area) { bytes.add(area.rows * area.cols); }, bytes.team);
      EXPECT_EQ(bytes.total(), rows * cols);
      EXPECT_LE(bytes.imbalance(), 1.7);
    }
  }
}

TEST(Division, ALoopHasSeveralTasksForEachOfTheMembersThatPay) {
  for (const int size : {4, 16, 64}) {
    for (const auto& [items, members] : {std::pair<I, I>(1000, 1), {9000, 3}, {10'000'000, size}}) {
      Tally tally(size);
      tally.team.split(items, 1, [&](I begin, I end, const Team&) { tally.add(end - begin); });
      EXPECT_EQ(tally.total(), items);
      EXPECT_EQ(tally.members(), members);
      EXPECT_TRUE(members < size || tally.largest_piece() < 0.13);
    }
  }
}

}  // namespace
}  // namespace strop::testing::dividing
