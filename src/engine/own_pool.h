#pragma once

#include <memory>
#include <vector>

#include "base/team.h"

namespace strop::engine {

/// Threads for a process without torch. They start when first needed, spin briefly after a call and
/// then sleep. A launch gets those that are idle. A forked child runs on its own thread alone.
class OwnPool final : public ThreadPool {
 public:
  /// With 0, as many as the processors that the process may use.
  explicit OwnPool(int size);
  ~OwnPool() override;

  int size() const override;
  void launch(int threads, FunctionRef<void(int)> body) override;

 private:
  class Worker;
  std::vector<std::unique_ptr<Worker>> workers_;
  int forks_;
};

}  // namespace strop::engine
