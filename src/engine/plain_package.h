#pragma once

#include <deque>

#include "engine/runner.h"
#include "runtime/plan_cache.h"
#include "runtime/weights.h"

namespace strop::engine {

/// A tensor with strides. `data` may or may not own it.
struct View {
  std::shared_ptr<std::byte> data;
  strop::DType dtype = strop::DType::f32;
  Layout layout;
  /// For a KV cache that has no other reader: the bytes from `data` on that it may grow to.
  int64_t room = 0;

  static View of(const Tensor& tensor);
  /// Contiguous, and sharing its memory with nothing.
  Tensor take() &&;
};

/// A package with no foreign op, bound to weights that do not change. Safe from many threads.
class PlainPackage {
 public:
  PlainPackage(Package package, FunctionRef<View(const std::string&, strop::DType)> weight_named);

  const Interface& interface() const { return interface_; }
  std::span<const Variant> variants() const { return variants_; }
  /// Whether it keeps copies of weights.
  bool derives_weights() const;
  int64_t plans_made() const;

  void run(std::span<const View> inputs, ThreadPool& pool, std::vector<View>& results) const;

 private:
  struct Loaded {
    explicit Loaded(Graph graph) : program(std::move(graph)), plans(program) {}

    Program program;
    mutable PlanCache plans;
    std::vector<Actual> actuals;                     // The caller's inputs are left empty.
    mutable std::shared_ptr<const Weights> weights;  // From its first call on.
  };

  std::shared_ptr<const Weights> weights_for(const Loaded& loaded, ThreadPool& pool) const;

  Interface interface_;
  std::map<std::string, View> stored_;
  std::deque<Loaded> programs_;
  std::vector<Variant> variants_;
};

}  // namespace strop::engine
