#pragma once

#include <mutex>

#include "distributed/internals.h"
#include "distributed/ranks/group.h"

namespace strop::distributed {

struct Parameter {
  std::string name;
  at::Tensor tensor;
  c10::ScalarType compute;  ///< What it is gathered as, and its gradient sent as.
};

class Join;

/// A model on several ranks. After a backward pass, its gradients are the mean of the ranks'.
///
/// It must be held by a `shared_ptr`. Only one thread at a time may call the model.
class DataParallel : public Listener, public std::enable_shared_from_this<DataParallel> {
 public:
  /// Throws unless all ranks have the same parameters.
  DataParallel(std::shared_ptr<Group> group, std::vector<Parameter> parameters);

  /// These stand around each call of a unit.
  virtual void enter(int unit) = 0;
  virtual void leave(int unit) = 0;
  /// For each result of such a call: backward passes through it are seen.
  virtual void watch(const at::Tensor& result) { listen(result, weak_from_this(), true); }
  /// Likewise for a loss, which may have nothing to do with this model.
  void watch_loss(const at::Tensor& loss) { listen(loss, weak_from_this(), false); }

  virtual bool is_in_pass() const = 0;
  bool is_joined() const { return join_ != nullptr; }

  /// While false, a backward pass keeps its gradients on this rank, for a later one to send.
  bool sends = true;

  /// If set, it gives the buffers that `share_buffers` keeps the same on all ranks.
  std::function<std::vector<at::Tensor>()> buffers;
  /// Comes before each outermost call. As in DDP, all ranks take the first one's buffers, unless
  /// the previous call was without gradients, or held them back.
  void share_buffers();

 protected:
  /// Calls `finish` when the current backward pass ends, or else `abandon` when it has failed.
  void follow_pass(std::function<void()> finish, std::function<void()> abandon);

  /// For the exchanges that follow, if the model is in a `Join`.
  Group::Asking ask(Request request) const;
  /// In a `Join`, these stand around each outermost pass. `early` is a parameter whose gradient the
  /// pass has already given, or -1. One that makes no exchanges is not `shared`.
  void note_pass(bool is_shared, int early = -1);
  void note_pass_end();

  std::shared_ptr<Group> group_;
  std::vector<Parameter> parameters_;
  // Autograd has a thread for each kind of device.
  std::recursive_mutex mutex_;

 private:
  friend class Join;

  /// Whether an idle rank has a part of the model that the others need.
  virtual bool is_sharded() const = 0;
  /// Makes the exchanges that this request stands for, as a rank that has no batch.
  virtual void stand_in(const Request& request) = 0;
  /// Brings the ranks into step again. `last` has never been idle.
  virtual void rejoin(int last, bool has_trained) = 0;
  /// From the first rank that is not idle.
  void exchange_buffers(bool is_idle);

  Join* join_ = nullptr;
  int number_in_join_ = 0;
  bool are_buffers_due_ = true;
};

}  // namespace strop::distributed
