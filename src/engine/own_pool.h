#pragma once

#include <atomic>
#include <memory>

#include "base/team.h"

namespace strop::engine {

/// Threads for a process without torch. They start when first needed, spin briefly after a call and
/// then sleep. A launch gets those that are idle. A forked child starts its own.
class OwnPool final : public ThreadPool {
 public:
  /// With 0, as many as the processors that the process may use.
  explicit OwnPool(int size);
  ~OwnPool() override;

  /// A model's. Those that ask for 0 get the same one, since each would fill all the processors.
  static std::shared_ptr<OwnPool> of(int size);

  int size() const override { return size_; }
  void launch(int threads, FunctionRef<void(int)> body) override;

 private:
  class Worker;
  struct Crew;
  Crew& crew();

  int size_;
  std::atomic<Crew*> crew_;
};

}  // namespace strop::engine
