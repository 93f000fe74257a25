#pragma once

#include "distributed/data_parallel.h"

namespace strop::distributed {

/// Every rank has the whole model. Gradients are summed in buckets while backward goes on.
///
/// The ranks begin each pass by telling each other which gradients their graphs will give, so they
/// agree on the buckets even if their graphs differ. What comes late, as a reentrant checkpoint's
/// gradients do, is summed at the end. So are sparse gradients, which stay sparse.
class Replicas final : public DataParallel {
 public:
  /// All ranks take rank 0's values.
  Replicas(std::shared_ptr<Group> group, std::vector<Parameter> parameters);

  /// Spares it a place in a bucket, as the first sparse gradient that it gets does.
  void expect_sparse(int parameter) { is_sparse_.at(parameter) = true; }

  void enter(int unit) override;
  void leave(int /*unit*/) override {}
  bool is_in_pass() const override { return is_in_pass_; }
  void before_node(Moment moment, bool insists) override;

 private:
  struct Bucket {
    std::vector<int> members;
    at::Tensor sum;
    Exchange exchange;
  };
  enum Stage : char { kSettled = '0', kAwaited, kUnsent, kSent };

  /// `early` is as for `note_pass`.
  void notice_pass(int early);
  void begin(bool is_idle, int early);
  void arrive(int number);
  void finish();
  void end_pass();
  /// For the parameters that have this stage on any rank, in the order in which gradients come.
  void plan(const std::vector<std::string>& ranks, Stage stage);
  void send_ready_buckets();
  /// Unless they are `late`, sparse gradients are left for later.
  void send_bucket(bool is_late);
  /// Only the parameters that are `wanted`.
  void receive(const std::vector<bool>& wanted);

  bool is_sharded() const override { return false; }
  void stand_in(const Request& request) override;
  void rejoin(int last, bool has_trained) override;

  std::vector<Sink> sinks_;
  std::string stages_;
  std::vector<bool> is_sparse_;  // The same on all ranks.
  std::vector<Bucket> buckets_;
  size_t sent_ = 0;
  bool is_in_pass_ = false;
  bool is_in_quiet_pass_ = false;  // One that sends nothing, which only a `Join` follows.
};

}  // namespace strop::distributed
