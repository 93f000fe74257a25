#include "runtime/lock.h"

#include <pthread.h>

namespace strop {
namespace {

std::mutex mutex;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the handlers do not run now.
[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

std::unique_lock<std::mutex> lock_runtime() { return std::unique_lock(mutex); }

}  // namespace strop
