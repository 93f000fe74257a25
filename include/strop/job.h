// Trains a torch::nn::Module on several CPU ranks; see docs/job.md. Link to strop::torch.
// Errors are std::runtime_error.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <iostream>
#include <memory>
#include <optional>
#include <tuple>
#include <utility>

#include "strop/state.h"

namespace strop {

/// Keeps something in force until it is destroyed.
using Guard = std::shared_ptr<void>;

struct ShardOptions {
  /// Chooses the modules whose parameters are gathered together. The rest are the root's.
  std::function<bool(const torch::nn::Module&)> units;
  bool keep_gathered = false;  ///< From forward until backward.
  /// What float32 parameters are gathered as, and their gradients sent as.
  std::optional<c10::ScalarType> compute_dtype;
  /// {replicas, shards}: each run of `shards` ranks shares out one replica of the model.
  std::optional<std::pair<int, int>> device_mesh;
};

/// For `ShardOptions::units`.
template <class... Classes>
bool is_a(const torch::nn::Module& module) {
  return (... || (dynamic_cast<const Classes*>(&module) != nullptr));
}

/// Splits the parameters across the ranks that torchrun, srun or mpirun has started, in place.
/// Keep the result for as long as the model is used.
[[nodiscard]] STROP_API Guard shard(torch::nn::Module& model, const ShardOptions& options = {},
                                    double timeout_s = 1800);

/// For each parameter that a unit holds: its name from the root, its attribute, and its module's
/// path from the unit.
STROP_API std::vector<std::tuple<std::string, std::string, std::string>> parameter_names(
    const torch::nn::Module& unit);

/// Gives every rank the whole parameters, to read. All ranks must ask for it.
[[nodiscard]] STROP_API Guard gathered(const torch::nn::Module& model);

/// Marks a call of a unit or of the root, whose parameters are whole meanwhile. For any other
/// module it does nothing.
///
///     const strop::Scope scope(*this);
///     return scope.result(x + mlp(x));
class STROP_API Scope {
 public:
  explicit Scope(const torch::nn::Module& unit);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  /// Every tensor that the call returns must pass through here.
  [[nodiscard]] at::Tensor result(const at::Tensor& tensor) const;

 private:
  Guard model_;
  int unit_ = 0;
};

enum class Strategy : uint8_t { single, replicate, shard };

struct JobOptions {
  Strategy strategy = Strategy::shard;
  ShardOptions sharding;
  bool bf16_mixed = false;  ///< For `autocast`.
  int devices = 1;          ///< The ranks that `launch` starts, unless a launcher has started some.
  double timeout_s = 1800;
  int num_nodes = 1;  ///< The machines on which `launch` is called, each with its NODE_RANK.
  /// As in DDP, all ranks take rank 0's buffers before a call of the root, which needs a `Scope`.
  bool broadcast_buffers = false;
};

/// One rank's part in training, as Python's `strop.Job`. It must outlive the use of its models.
class STROP_API Job {
 public:
  explicit Job(JobOptions options = {});
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  /// Waits for the ranks that it has started. If one of them has failed, so does this process.
  ~Job();

  /// Starts the other ranks by running this program's command again, unless they run already.
  void launch();
  int global_rank() const;
  /// Among the ranks of this machine.
  int local_rank() const;
  int world_size() const;

  /// Every rank takes rank 0's values. An optimizer may be made before or after, except Adagrad.
  void setup(torch::nn::Module& model);
  static void seed_everything(uint64_t seed);

  /// For forward and the loss.
  [[nodiscard]] Guard autocast() const;
  void backward(const at::Tensor& loss) const;
  /// Meanwhile, gradients stay on this rank.
  [[nodiscard]] Guard no_backward_sync(const torch::nn::Module& model, bool enabled = true) const;
  /// Returns the norm over all ranks, before clipping. Throws if it is not finite.
  double clip_gradients(torch::optim::Optimizer& optimizer, double max_norm,
                        double norm_type = 2) const;

  /// With each rank's random state, which `load` restores if the state has an optimizer.
  void save(const std::filesystem::path& path, const State& state) const;
  void load(const std::filesystem::path& path, const State& state, bool strict = true) const;

  void barrier() const;
  /// In place.
  void broadcast(const at::Tensor& tensor, int source = 0) const;
  /// The mean over the ranks.
  at::Tensor all_reduce(const at::Tensor& tensor) const;
  /// Along a new first dimension.
  at::Tensor all_gather(const at::Tensor& tensor) const;
  /// A line, on rank 0.
  template <class... Parts>
  void print(const Parts&... parts) const {
    if (global_rank() == 0) (std::cout << ... << parts) << '\n' << std::flush;
  }

 private:
  struct Rank;
  std::unique_ptr<Rank> rank_;
};

}  // namespace strop
