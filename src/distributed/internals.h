#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <functional>
#include <memory>
#include <vector>

// Everything in this layer that relies on torch's private C++ API.
namespace strop::distributed {

/// Meanwhile, ops make plain tensors, and neither autograd nor a dispatch mode sees them.
class Unobserved {
 private:
  c10::InferenceMode inference_{false};
  c10::NoGradGuard gradients_;
  c10::impl::ExcludeDispatchKeyGuard modes_{c10::python_ks};
};

/// Makes `tensor` a view of `data`, of any shape, type and device. It keeps its version and its
/// place in autograd.
void show(const at::Tensor& tensor, const at::Tensor& data);
/// What autograd saved at one version, it refuses to use at another.
void shift_version(const at::Tensor& tensor, int64_t by);

/// A vector whose memory comes and goes, while all views of it stay valid.
class Refillable {
 public:
  Refillable(int64_t count, c10::ScalarType dtype, c10::Device device);

  const at::Tensor& tensor() const { return tensor_; }
  void take_memory();
  /// Until it has memory again, using a view raises an error.
  void release_memory();

 private:
  at::Tensor tensor_;
  c10::Allocator* allocator_;
  bool has_memory_ = true;
};

/// When an autograd node was made. A backward pass runs one thread's nodes from the latest back.
struct Moment {
  /// That of the next node of this thread.
  static Moment now();

  uint64_t thread;
  uint64_t sequence;
};

class Listener {
 public:
  virtual ~Listener() = default;
  /// A node is about to run. It `insists` if `listen` was told to for that node.
  virtual void before_node(Moment moment, bool insists) = 0;
};

/// To the node that made this tensor, if any did.
void listen(const at::Tensor& tensor, const std::weak_ptr<Listener>& listener, bool insists);

/// The backward pass that this thread is in.
namespace current_pass {

/// Negative if there is none.
int id();
/// Whether it is for the gradients of some tensors only.
bool is_selective();
/// Of the nodes that it runs, apart from those that end at leaves.
std::vector<Moment> moments();
void listen_to_all(const std::weak_ptr<Listener>& listener);
/// Unless the pass fails. Either way, `callback` is destroyed with it.
void at_end(std::function<void()> callback);

}  // namespace current_pass

/// The node at which a parameter's gradients arrive.
class Sink {
 public:
  using Take = std::function<void(const at::Tensor& gradient)>;

  Sink() = default;
  /// Torch's own, which adds to `.grad`. This calls `after` while it lives.
  static Sink of(const at::Tensor& parameter, std::function<void()> after);
  /// One that calls `take`, with gradients shaped and typed as `like`. It runs the parameter's
  /// tensor hooks, and is run by any pass that asks for the gradient at `next`.
  Sink(const at::Tensor& parameter, const at::Tensor& like, Take take, const Sink* next = nullptr);

  /// From now on, ops on the parameter send their gradients here.
  void install(const at::Tensor& parameter) const;
  bool is_installed(const at::Tensor& parameter) const;
  /// By the current pass.
  bool will_run() const;
  /// Whether the current pass is an `autograd.grad` that returns what arrives here.
  bool is_captured() const;

 private:
  struct Held;
  std::shared_ptr<Held> held_;
};

void run_post_accumulate_hooks(const at::Tensor& parameter);

}  // namespace strop::distributed
