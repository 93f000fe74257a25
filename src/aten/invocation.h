#pragma once

#include <memory>
#include <span>
#include <vector>

#include "aten/aten_memory.h"
#include "aten/module_cache.h"

namespace strop {

/// One call of an executable on torch's tensors: add each input, `prepare`, then `run`.
///
/// Only `run` may overlap with other users of the cache and of the inputs. An invocation can be
/// used again, and then allocates nothing but the results.
class Invocation {
 public:
  void start(const std::shared_ptr<const Executable>& executable);

  /// The tensor must stay alive, with the same sizes, until `prepare` has returned.
  void add(const at::Tensor& tensor);
  void add(Number number);
  /// In place of a tensor that the program never reads.
  void skip();
  /// The input that comes next.
  const Input& next_input() const;

  /// Finds the plan, and brings the derived weights up to date.
  void prepare(ModuleCache& cache);
  /// For a program that derives no weights, and whose precision is not the cache's to choose.
  void prepare(std::shared_ptr<Profile> profile);
  /// KV caches come back with eager's strides, unless they are to go on growing in place.
  void run(bool grows_caches = false);

  std::span<c10::IValue> results() { return results_; }
  std::span<const Number> symbols() const { return symbols_; }
  /// Lets go of every tensor.
  void clear();

 private:
  /// Returns whether the weights are complete.
  bool prepare_weights(ModuleCache& cache, int64_t most_bytes);
  void collect_results(std::span<const Number> symbols);
  void give_caches_eagers_strides();

  std::shared_ptr<const Executable> executable_;
  std::vector<Actual> actuals_;
  std::vector<const at::Tensor*> tensors_;
  std::list<at::Tensor> aligned_;
  AtenMemory memory_;
  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<const Weights> weights_;
  std::shared_ptr<Profile> profile_;
  std::vector<c10::IValue> results_;
  std::vector<Number> symbols_;
  Held window_{};
};

}  // namespace strop
