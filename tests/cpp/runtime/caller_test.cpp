#include "runtime/caller.h"

#include <chrono>

#include "support.h"

namespace strop::testing {
namespace {

/// Until earlier callers, of any pool at the same address, have been forgotten.
void let_callers_be_forgotten() { std::this_thread::sleep_for(std::chrono::milliseconds(5)); }

TEST(Callers, DivideTheirOwnPoolAndNoOther) {
  let_callers_be_forgotten();
  const FreshThreads pool(6);
  const FreshThreads other(4);
  {
    const Caller first(pool);
    const Caller second(pool);
    const Caller third(pool);
    EXPECT_EQ((Dims{first.threads(), second.threads(), third.threads()}), (Dims{6, 3, 2}));
    EXPECT_EQ(Caller(other).threads(), 4);
  }
  let_callers_be_forgotten();
  EXPECT_EQ(Caller(pool).threads(), 6);
}

}  // namespace
}  // namespace strop::testing
