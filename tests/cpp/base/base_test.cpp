#include <atomic>

#include "base/dotted_path.h"
#include "base/loop_nest.h"
#include "support.h"

namespace strop::testing {
namespace {

Dims offsets_of(const Layout& layout) {
  Dims offsets{0};
  for (size_t d = 0; d < layout.rank(); ++d) {
    Dims next;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < layout.sizes[d]; ++i) next.push_back(offset + i * layout.strides[d]);
    }
    offsets = next;
  }
  return offsets;
}

TEST(Layout, AReshapedViewVisitsTheSameElementsInTheSameOrder) {
  const std::vector<Dims> shapes{{24}, {2, 12}, {6, 4}, {2, 3, 4}, {4, 1, 6}, {3, 2, 2, 2}, {8, 3}};
  int views = 0;
  for (const Dims& strides :
       std::vector<Dims>{{12, 4, 1}, {24, 8, 2}, {30, 4, 1}, {1, 2, 6}, {0, 0, 1}}) {
    const Layout layout{{2, 3, 4}, strides};
    for (const Dims& shape : shapes) {
      if (const auto view = layout.reshaped(shape)) {
        EXPECT_EQ(offsets_of(*view), offsets_of(layout));
        ++views;
      }
    }
  }
  EXPECT_EQ(views, 20);
}

TEST(Layout, KnowsItsOrderAndWhetherItIsDense) {
  const Layout image = Layout::dense({2, 3, 4, 5}, {0, 2, 3, 1});
  EXPECT_EQ(image.order(), (Dims{0, 2, 3, 1}));
  EXPECT_TRUE(image.is_dense());
  EXPECT_FALSE((Layout{{2, 3}, {4, 1}}.is_dense()));
  EXPECT_FALSE(Layout::contiguous({1, 3}).broadcast_to({2, 3}).is_dense());
  EXPECT_THROW(Layout::contiguous({int64_t{1} << 40, int64_t{1} << 40}), Error);
}

TEST(LoopNest, VisitsEachElementOnce) {
  for (const Layout& other :
       {Layout::dense({3, 2, 5000}, {2, 0, 1}), Layout::contiguous({3, 2, 5000})}) {
    const std::vector layouts{Layout::contiguous(other.sizes), other};
    const LoopNest nest(layouts);
    Dims seen(other.count(), -1);
    with_team(3, 0, [&](const Team& team) {
      nest.for_each(team, 100, [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
        for (int64_t i = 0; i < rows * cols; ++i) {
          const auto offset = [&](size_t t) {
            return at[t] + i / cols * nest.row_stride(t) + i % cols * nest.col_stride(t);
          };
          seen[offset(0)] += offset(1) + 1;
        }
      });
    });
    EXPECT_EQ(seen, offsets_of(other));
  }
}

TEST(DottedPath, MatchesWholeSegments) {
  EXPECT_TRUE(path_covers("layer1", "layer1.conv"));
  EXPECT_FALSE(path_covers("layer1", "layer10"));
  EXPECT_EQ(common_path("a.layer1.q", "a.layer10.q"), "a");
  EXPECT_EQ(common_path("a", "b"), "");
}

TEST(Team, RunsEachTaskOnceAndPublishesItsWrites) {
  std::vector<int> counts(37);
  with_team(4, 0, [&](const Team& team) {
    for (int round = 0; round < 500; ++round) {
      team.parallel_for(std::ssize(counts),
                        [&](int64_t task, const Team&) { ++counts[(task + round) % 37]; });
    }
  });
  EXPECT_EQ(counts, std::vector<int>(37, 500));
}

TEST(Team, OthersFinishTheShareOfAMemberThatIsHeldUp) {
  with_team(6, 0, [&](const Team& team) {
    std::atomic<int> done = 0;
    std::atomic<bool> has_outsider = false;
    team.parallel_for(24, 3, [&](int64_t task, const Team& member) {
      if (member.index() >= 3) has_outsider = true;
      while (task == 8 && done < 23) std::this_thread::yield();
      ++done;
    });
    EXPECT_EQ(done, 24);
    EXPECT_FALSE(has_outsider);
  });
}

TEST(Team, PassesAnErrorToTheCallerAndCarriesOn) {
  std::atomic<int> done = 0;
  with_team(3, 0, [&](const Team& team) {
    EXPECT_THROW(
        team.parallel_for(9, [](int64_t task, const Team&) { require(task != 7, "seven"); }),
        Error);
    team.parallel_for(9, [&](int64_t, const Team&) { ++done; });
  });
  EXPECT_EQ(done, 9);
}

}  // namespace
}  // namespace strop::testing
