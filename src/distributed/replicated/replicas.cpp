#include "distributed/replicated/replicas.h"

#include <ATen/ops/div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "aten/internals.h"
#include "aten/result_memory.h"
#include "distributed/ranks/link.h"
#include "distributed/replicated/sparse_mean.h"

namespace strop::distributed {
namespace {

constexpr size_t kBucketBytes = 16 << 20;
constexpr char kDense = 'd';

bool any_has(const std::vector<std::string>& ranks, size_t number, char stage) {
  return std::ranges::any_of(ranks, [&](const std::string& each) { return each[number] == stage; });
}

/// Gives at least one of each text. The ranks' are nearly always the same, which their notices
/// alone can show.
std::vector<std::string> gather_stages(Group& group, const std::string& what,
                                       const std::string& own) {
  const auto hash = static_cast<int64_t>(hash_of(own));
  if (std::ranges::count(group.tell(what, hash), hash) < group.size())
    return group.all_gather(what, own);
  return {own};
}

}  // namespace

Replicas::Replicas(std::shared_ptr<Group> group, std::vector<Parameter> parameters)
    : DataParallel(std::move(group), std::move(parameters)),
      sinks_(parameters_.size()),
      stages_(parameters_.size(), kSettled),
      is_sparse_(parameters_.size()) {
  if (!parameters_.empty()) group_->connect("setting up a model", parameters_[0].tensor.device());
  for (const Parameter& each : parameters_)
    group_->broadcast(str("setting up '", each.name, "'"), each.tensor);
}

// Parameters may have been thawed or cast since the last call, which gives them new nodes.
void Replicas::enter(int /*unit*/) {
  const std::scoped_lock lock(mutex_);
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    const at::Tensor& parameter = parameters_[i].tensor;
    if (parameter.requires_grad() && !sinks_[i].is_installed(parameter))
      sinks_[i] = Sink::of(parameter, [this, i] { arrive(i); });
  }
}

void Replicas::before_node(Moment /*moment*/, bool /*insists*/) {
  const std::scoped_lock lock(mutex_);
  // A pass for the gradients of inputs need not be made by every rank.
  if (!is_in_pass_ && !is_in_quiet_pass_ &&
      (!current_pass::is_selective() || std::ranges::any_of(sinks_, &Sink::will_run)))
    notice_pass(-1);
}

void Replicas::notice_pass(int early) {
  if (sends) {
    const Group::Asking asking = ask({.kind = Request::Kind::pass});
    begin(false, early);
    is_in_pass_ = true;
    follow_pass([this] { finish(); },
                [this] {
                  is_in_pass_ = false;
                  std::ranges::replace_if(stages_, [](char x) { return x != kSettled; }, kUnsent);
                });
  } else if (is_joined()) {
    note_pass(false, early);
    is_in_quiet_pass_ = true;
    const auto end = [this] {
      is_in_quiet_pass_ = false;
      note_pass_end();
    };
    follow_pass(end, end);
  }
}

void Replicas::begin(bool is_idle, int early) {
  note_pass(true, early);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].tensor.grad().defined()) stages_[i] = kSettled;
    if (!is_idle && sinks_[i].will_run()) stages_[i] = kAwaited;
  }
  std::string expected = stages_;
  std::ranges::replace(expected, kUnsent, kAwaited);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (is_sparse_[i]) expected[i] = kSettled;
  }
  plan(gather_stages(*group_, "backward()", expected), kAwaited);
}

void Replicas::arrive(int number) {
  const std::scoped_lock lock(mutex_);
  if (!is_in_pass_ && !is_in_quiet_pass_) notice_pass(number);
  stages_[number] = kUnsent;
  if (is_in_pass_) send_ready_buckets();
}

void Replicas::plan(const std::vector<std::string>& ranks, Stage stage) {
  for (Bucket& left : buckets_) left.exchange.wait();  // By a pass that failed.
  buckets_.clear();
  sent_ = 0;
  size_t bytes = 0;
  for (int i = static_cast<int>(parameters_.size()); i-- > 0;) {
    if (!any_has(ranks, i, stage)) continue;
    const at::Tensor& parameter = parameters_[i].tensor;
    const auto fits = [&](const at::Tensor& other) {
      return other.dtype() == parameter.dtype() && other.device() == parameter.device();
    };
    if (buckets_.empty() || bytes >= kBucketBytes ||
        !fits(parameters_[buckets_.back().members[0]].tensor)) {
      buckets_.emplace_back();
      bytes = 0;
    }
    buckets_.back().members.push_back(i);
    bytes += parameter.nbytes();
  }
}

void Replicas::send_ready_buckets() {
  const auto is_awaited = [&](int i) { return stages_[i] == kAwaited; };
  while (sent_ < buckets_.size() && std::ranges::none_of(buckets_[sent_].members, is_awaited)) {
    const Group::Asking asking = ask({.kind = Request::Kind::gradients});
    send_bucket(false);
  }
}

void Replicas::send_bucket(bool is_late) {
  const Unobserved unobserved;
  const at::Tensor size = at::empty({}, at::dtype(at::kLong)).fill_(group_->size());
  Bucket& bucket = buckets_.at(sent_);
  int64_t count = 0;
  for (const int i : bucket.members) count += parameters_[i].tensor.numel();
  const Parameter& first = parameters_[bucket.members[0]];
  bucket.sum = first.tensor.is_cpu() ? empty_result({count}, first.tensor.scalar_type())
                                     : at::empty({count}, first.tensor.options());
  int64_t offset = 0;
  for (const int i : bucket.members) {
    const at::Tensor& parameter = parameters_[i].tensor;
    const at::Tensor& gradient = parameter.grad();
    at::Tensor part = bucket.sum.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    offset += parameter.numel();
    if (gradient.defined() && (is_late || !gradient.is_sparse())) {
      // Dividing first keeps narrow types from overflowing.
      at::div_outf(gradient.is_sparse() ? gradient.to_dense() : gradient, size, part);
      stages_[i] = kSent;
    } else {
      part.zero_();
      if (gradient.defined()) stages_[i] = kUnsent;
    }
  }
  bucket.exchange =
      group_->start_sum(str("backward(), with the gradient of '", first.name, "'"), bucket.sum);
  ++sent_;
}

void Replicas::receive(const std::vector<bool>& wanted) {
  const Unobserved unobserved;
  for (Bucket& bucket : buckets_) {
    bucket.exchange.wait();
    int64_t offset = 0;
    for (const int i : bucket.members) {
      const at::Tensor& parameter = parameters_[i].tensor;
      const at::Tensor mean = bucket.sum.narrow(0, offset, parameter.numel());
      offset += parameter.numel();
      if (!wanted[i]) continue;
      at::Tensor& gradient = parameter.mutable_grad();
      if (!gradient.defined() || gradient.is_sparse()) gradient = at::empty_like(parameter);
      gradient.detach().copy_(mean.view(parameter.sizes()));
    }
    bucket.sum.reset();
  }
  buckets_.clear();
}

void Replicas::finish() {
  std::ranges::replace(stages_, kAwaited, kUnsent);
  send_ready_buckets();
  const Group::Asking asking = ask({.kind = Request::Kind::pass_end});
  end_pass();
  is_in_pass_ = false;
}

void Replicas::end_pass() {
  std::string own = stages_;  // And then, for each parameter, whether its gradient is dense.
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const at::Tensor& gradient = parameters_[i].tensor.grad();
    if (!gradient.defined()) own[i] = kSettled;
    own += gradient.defined() && !gradient.is_sparse() ? kDense : ' ';
  }
  std::vector<std::string> ranks = gather_stages(*group_, "the end of backward()", own);
  std::vector<bool> is_late(parameters_.size());
  std::vector<bool> is_done(parameters_.size());
  std::vector<const Parameter*> sparse;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    is_late[i] = any_has(ranks, i, kUnsent);
    is_done[i] = !is_late[i] && any_has(ranks, i, kSent);
    if (!is_late[i]) continue;
    is_sparse_[i] = !any_has(ranks, parameters_.size() + i, kDense);
    if (!is_sparse_[i]) continue;
    sparse.push_back(&parameters_[i]);
    for (std::string& rank : ranks) rank[i] = kSettled;
  }
  average_sparse_gradients(*group_, sparse);
  receive(is_done);
  plan(ranks, kUnsent);
  while (sent_ < buckets_.size()) send_bucket(true);
  receive(is_late);
  std::ranges::fill(stages_, kSettled);
  note_pass_end();
}

void Replicas::stand_in(const Request& request) {
  if (request.kind == Request::Kind::pass) begin(true, -1);
  if (request.kind == Request::Kind::gradients) send_bucket(false);
  if (request.kind == Request::Kind::pass_end) end_pass();
}

void Replicas::rejoin(int last, bool has_trained) {
  if (!has_trained) return;
  for (const Parameter& each : parameters_) {
    group_->broadcast(str("the end of join(), for '", each.name, "'"), each.tensor, last);
    if (group_->rank() != last) note_write(each.tensor);
  }
}

}  // namespace strop::distributed
