#pragma once

#include "base/error.h"
#include "base/function_ref.h"
#include "distributed/ranks/transport.h"

/// Training on several processes; see docs/architecture.md.
namespace strop::distributed {

/// A rank has died, is late, or is doing something else. The ranks cannot go on together.
class RankError : public Error {
 public:
  using Error::Error;
};

Milliseconds milliseconds_of(double seconds);

/// What a call needs of the ranks that are idle, because they have run out of batches.
struct Request {
  enum class Kind : uint8_t { none, order, buffers, gather, freshness, pass, gradients, pass_end };

  Kind kind = Kind::none;
  bool sends = false;
  int model = 0;
  int unit = 0;
  int depth = 0;  ///< Of a pass inside others.
};

class Link;
struct Round;

/// Messages that are under way. Their tensors must be left alone until `wait` has returned.
class Exchange {
 public:
  Exchange() = default;
  void wait();

 private:
  friend class Group;
  std::shared_ptr<Link> link_;
  std::shared_ptr<Round> round_;
};

/// The ranks of a job. Every rank must make the same calls in the same order.
///
/// Each call tells all other ranks `what` it is for. So ranks that are out of step get a
/// `RankError` that says what each is doing, where a bare collective would hang or mix up data.
class Group {
 public:
  /// This process alone.
  Group();
  /// See `Transport::named`.
  Group(const std::string& data, const std::string& control, double timeout_s);
  /// The launch that the environment describes, or this process alone. A process joins once.
  static std::shared_ptr<Group> of_launch(double timeout_s);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool has_ranks_of(const Group& other) const { return link_ == other.link_; }
  /// The other ranks, from the next one on, so that not all turn to the same one first.
  std::vector<int> peers() const;

  /// Lays the ranks out in rows of `shards`. Each row has a replica of a model that is sharded over
  /// this group, and each column the same slices. At first there is one row.
  void set_mesh(int replicas, int shards);
  int shards() const { return shards_; }
  int replicas() const { return size_ / shards_; }
  int shard_of(int rank) const { return rank % shards_; }
  int replica_of(int rank) const { return rank / shards_; }
  int shard() const { return shard_of(rank_); }
  int replica() const { return replica_of(rank_); }
  /// The others in this rank's row.
  std::vector<int> shard_peers() const;
  /// The others in its column.
  std::vector<int> replica_peers() const;

  /// To each rank so far, by all groups on this transport.
  std::vector<int64_t> sent_bytes() const;
  double timeout() const { return timeout_s_; }
  void set_timeout(double seconds) { timeout_s_ = seconds; }
  /// The message of the `RankError` that has ended the group, if one has.
  std::string failure() const;
  /// Tells the others that this rank has ended. It does not throw, and waits little.
  void close();

  /// Comes before the first messages on a device. NCCL sets itself up in its first call, which so
  /// must be one that all ranks make, and a batch of sends may leave some out.
  void connect(const std::string& what, c10::Device device);
  Exchange start(const std::string& what, const std::vector<Message>& messages = {});
  Exchange start_sum(const std::string& what, const at::Tensor& tensor);
  void exchange(const std::string& what, const std::vector<Message>& messages = {}) {
    start(what, messages).wait();
  }

  /// Gives each rank's number.
  std::vector<int64_t> tell(const std::string& what, int64_t number);
  /// Along a new first dimension.
  at::Tensor all_gather(const std::string& what, const at::Tensor& own);
  std::vector<std::string> all_gather(const std::string& what, const std::string& own);
  /// In place.
  void broadcast(const std::string& what, const at::Tensor& tensor, int source = 0);
  std::string broadcast(const std::string& what, const std::string& text, int source = 0);

  /// Throws on every rank, with the first line that differs, unless all have rank 0's lines.
  void require_same(const std::string& what, const std::string& lines);
  /// If `body` throws on any rank, this throws on all.
  void together(const std::string& what, FunctionRef<void()> body);
  /// Its second half, for a caller that runs the body itself. `failure` is empty if this rank has
  /// succeeded, and then this throws if another has not.
  void conclude(const std::string& what, const std::string& failure);

  /// The first call that is made while it lives carries the request. An idle rank, once it has
  /// that, must make all the same calls up to the next request.
  class Asking {
   public:
    Asking(const Group& group, const Request& request);
    Asking(const Asking&) = delete;
    Asking& operator=(const Asking&) = delete;
    ~Asking();

   private:
    Link* link_;
  };
  /// Makes this rank idle until the others' next call. The request is of no kind if all are idle.
  Request await_request(const std::string& what);

 private:
  Group(std::shared_ptr<Link> link, double timeout_s);

  std::shared_ptr<Link> link_;  // Null if alone.
  int rank_ = 0;
  int size_ = 1;
  int shards_ = 1;
  double timeout_s_ = 1800;
};

/// The norm of the norms of these tensors, as `clip_grad_norm_` takes it, in float64. The ranks'
/// `slices` are parts of the same tensors, and all ranks have the same `whole` ones.
at::Tensor total_norm(Group& group, const std::vector<at::Tensor>& slices,
                      const std::vector<at::Tensor>& whole, double order);

}  // namespace strop::distributed
