#include "engine/own_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <latch>

#include "base/quota.h"
#include "runtime/caller.h"
#include "support.h"

namespace strop::testing {
namespace {

TEST(OwnPool, OnlyModelsWithNoCountShareOne) {
  const auto shared = engine::OwnPool::of(0);
  EXPECT_EQ(shared->size(), std::min(usable_processors(), Team::kMaxSize));
  EXPECT_EQ(engine::OwnPool::of(0), shared);
  EXPECT_NE(engine::OwnPool::of(shared->size()), shared);
}

TEST(OwnPool, AForkedChildHasItAllToItself) {
  if (STROP_TEST_EMULATED) GTEST_SKIP() << "QEMU aborts when such a child starts a thread";
  auto pool = engine::OwnPool::of(3);
  const auto meet = [&] {
    std::latch all(3);
    pool->launch(3, [&](int) { all.arrive_and_wait(); });
  };
  meet();
  const Caller running(*pool);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet();
    const int threads = Caller(*pool).threads();
    pool.reset();
    _exit(threads);
  }
  meet();
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  ASSERT_TRUE(WIFEXITED(status));
  EXPECT_EQ(WEXITSTATUS(status), 3);
}

}  // namespace
}  // namespace strop::testing
