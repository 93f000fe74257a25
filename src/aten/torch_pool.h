#pragma once

#include "base/team.h"

namespace strop {

/// Torch's own threads, as many as `torch.set_num_threads` says: two pools that spin would ruin
/// each other. They are ended before a fork, so that parent and child each start new ones.
class TorchPool final : public ThreadPool {
 public:
  int size() const override;
  void launch(int threads, FunctionRef<void(int)> body) override;

  /// While it lasts, `torch_pool()` is `pool` on this thread, and both the engine and torch's ops
  /// have so many threads here. Only the callers of one pool divide theirs.
  class Scope {
   public:
    Scope(TorchPool& pool, int threads);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    TorchPool* outer_pool_;
    int outer_threads_;
  };
};

TorchPool& torch_pool();

}  // namespace strop
