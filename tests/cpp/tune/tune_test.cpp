#include "support.h"
#include "tune/accuracy.h"
#include "tune/race.h"

namespace strop::testing {
namespace {

TEST(Tune, AWinnerMustBeatTheNoise) {
  const tune::Times holder{10, 20, 10, 20, 10};
  EXPECT_TRUE(tune::beats({9, 18, 9, 18, 9.1}, holder));
  EXPECT_FALSE(tune::beats({9.9, 19.8, 9.9, 19.8, 9.9}, holder));
  EXPECT_FALSE(tune::beats({5, 30, 9, 12, 14}, holder));
  const std::array<tune::Times, 3> times{{{3, 3, 3}, {2, 2, 2}, {1, 1, 1}}};
  EXPECT_EQ(tune::winner(times, false), 2);
  EXPECT_EQ(tune::winner(times, true), 1);
}

TEST(Tune, LayersAreBoughtByErrorOverSavingAndCutBackOnHeldOutCalls) {
  const Doubles errors{0.3, 0.01, 0.06, 0.06};
  const auto with = [&](double factor) {
    return [&errors, factor](const std::vector<size_t>& layers) {
      double total = 0;
      for (const size_t layer : layers) total = std::hypot(total, errors[layer]);
      return factor * total;
    };
  };
  const Doubles savings{100, 1, 1, 5};
  const auto always = [] { return true; };
  EXPECT_EQ(tune::choose_layers(savings, 0.08, with(1), with(1), always),
            (std::vector<size_t>{1, 3}));
  EXPECT_EQ(tune::choose_layers(savings, 0.08, with(1), with(2), always), (std::vector<size_t>{1}));
}

TEST(Tune, OnlyTheSameNonFiniteValuesAgree) {
  EXPECT_EQ(tune::relative_error(Doubles{3, 5, NAN}, Doubles{3, 4, NAN}), 0.2);
  EXPECT_EQ(tune::relative_error(Doubles{NAN}, Doubles{1}), HUGE_VAL);
  EXPECT_EQ(tune::relative_error(Doubles{1}, Doubles{0}), HUGE_VAL);
}

}  // namespace
}  // namespace strop::testing
