#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace strop::distributed {

using Milliseconds = std::chrono::milliseconds;

/// A contiguous tensor on its way to or from another rank.
struct Message {
  static Message to(int peer, at::Tensor tensor) { return {peer, std::move(tensor), true}; }
  static Message from(int peer, at::Tensor tensor) { return {peer, std::move(tensor), false}; }

  int peer;
  at::Tensor tensor;
  bool is_outgoing;
};

/// All that is used of c10d, whose headers are slow to compile. Its errors are c10d's.
class Transport {
 public:
  /// It keeps its tensors alive, and must itself live until it has been waited for.
  struct Work {
    int peer;  ///< Negative for several.
    std::function<void(Milliseconds)> wait;
  };

  /// Over two of torch's process groups, which may be the same; the second takes CPU tensors.
  /// It does not keep them alive.
  static std::unique_ptr<Transport> named(const std::string& data, const std::string& control);
  /// Over gloo, with the other ranks of the launch that the environment describes.
  static std::unique_ptr<Transport> join(Milliseconds timeout);
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  virtual bool is_open() const = 0;
  /// Messages between two ranks pair up in order, among those of one `key` and size. NCCL heeds
  /// neither, so the ranks must be known to be in step.
  virtual void start(std::span<const Message> messages, uint64_t key, std::vector<Work>& works) = 0;
  /// Of all ranks' tensors, in place.
  virtual Work start_sum(const at::Tensor& tensor, Milliseconds timeout) = 0;
};

/// A prefix for keys in the launch's TCP store that is the same on every rank, and new: torchrun
/// keeps its store, and the dead ranks' addresses in it, from one attempt to the next.
std::string attempt_name(Milliseconds timeout);

}  // namespace strop::distributed
