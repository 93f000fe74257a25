#pragma once

#include "base/team.h"

namespace strop {

/// A call that is running. The callers of one pool divide its threads between them.
class Caller {
 public:
  explicit Caller(const ThreadPool& pool);
  ~Caller();
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  /// Its share, which is at least one.
  int threads() const { return threads_; }

 private:
  const ThreadPool* pool_ = nullptr;  // Null if there is nothing to divide.
  int threads_ = 1;
};

}  // namespace strop
