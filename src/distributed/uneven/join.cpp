#include "distributed/uneven/join.h"

#include <ATen/ops/empty_like.h>

namespace strop::distributed {
namespace {

constexpr const char* kJoinEnd = "the end of join()";

/// From the rank `source`, to those that want it.
void copy_gradient(Group& group, const at::Tensor& parameter, int source, bool is_wanted) {
  const Unobserved unobserved;
  at::Tensor& gradient = parameter.mutable_grad();
  const bool is_sparse = gradient.defined() && gradient.is_sparse();
  const int64_t own = is_sparse ? gradient.sparse_dim() : gradient.defined() ? 0 : -1;
  const int64_t sparse_dims = group.tell(kJoinEnd, own)[source];
  at::Tensor copy;
  if (sparse_dims >= 0) {
    copy = group.rank() == source ? gradient.to_dense() : at::empty_like(parameter);
    group.broadcast(kJoinEnd, copy, source);
  }
  if (is_wanted) gradient = sparse_dims > 0 ? copy.to_sparse(sparse_dims) : copy;
}

}  // namespace

Join::Join(std::vector<std::shared_ptr<DataParallel>> models)
    : models_(std::move(models)), has_missed_(models_.size()), group_(models_.at(0)->group_) {
  std::string lines;
  for (const auto& model : models_) {
    require(!model->is_joined(), "the model is already inside join()");
    require(model->group_->has_ranks_of(*group_),
            "the models that are given to join() must be set up on one process group");
    lines += str("a model of ", model->parameters_.size(), " parameters\n");
    ledgers_.emplace_back(model->parameters_, model->is_sharded());
  }
  group_->require_same("the start of join()", lines);
  for (int i = 0; i < std::ssize(models_); ++i) {
    models_[i]->join_ = this;
    models_[i]->number_in_join_ = i;
  }
}

void Join::close() {
  ledgers_.clear();
  for (const auto& model : std::exchange(models_, {})) model->join_ = nullptr;
}

int Join::call_roll(const std::string& what) {
  const std::vector<int64_t> behind = group_->tell(what, is_behind_ ? 1 : 0);
  is_any_behind_ = std::ranges::max(behind) > 0;
  return is_any_behind_ ? static_cast<int>(std::ranges::find(behind, 0) - behind.begin()) : -1;
}

void Join::catch_up(int model, int leader, bool may_copy) {
  Ledger& ledger = ledgers_[model];
  if (leader < 0) return ledger.start_afresh();
  const std::string what = "catching up in join()";
  const auto changes = group_->all_gather(what, is_behind_ ? "" : ledger.changed());
  const std::string entries = group_->broadcast(what, ledger.entries(), leader);
  if (is_behind_) ledger.follow(entries);
  ledger.start_afresh();
  const auto changed = std::ranges::find_if_not(changes, &std::string::empty);
  if (changed == changes.end()) return;
  require(may_copy, "the loop has changed ", *changed,
          " inside join(), and the ranks that have run out of batches cannot repeat that; they "
          "repeat only backward(), zero_grad(), torch's clipping and an optimizer's step()");
  for (const Parameter& each : models_[model]->parameters_)
    copy_gradient(*group_, each.tensor, leader, is_behind_);
}

void Join::begin_pass(int model, bool is_shared, int early) {
  if (!is_behind_) ledgers_[model].look(early);
  if (!is_shared) return;
  const int leader = call_roll("backward() inside join()");
  if (leader >= 0) has_missed_[model] = true;
  catch_up(model, leader, false);
}

void Join::end_pass(int model) {
  if (!is_behind_) ledgers_[model].mark(is_any_behind_);
}

void Join::order(const std::string& text) {
  const Group::Asking asking(*group_, {.kind = Request::Kind::order});
  settle_order(text);
}

std::string Join::settle_order(const std::string& text) {
  const std::string what = "clipping or a step inside join()";
  const int leader = call_roll(what);
  for (int model = 0; model < std::ssize(models_); ++model) {
    if (!models_[model]->is_sharded()) continue;
    if (!is_behind_) ledgers_[model].look();
    if (leader >= 0) has_missed_[model] = true;
    catch_up(model, leader, false);
  }
  return leader < 0 ? text : group_->broadcast(what, text, leader);
}

void Join::note_order_done() {
  for (int model = 0; model < std::ssize(models_); ++model) {
    if (models_[model]->is_sharded()) end_pass(model);
  }
}

std::optional<std::string> Join::stand_in() {
  for (const auto& model : models_)
    require(!model->is_in_pass(), "join() cannot end inside backward()");
  while (true) {
    const Request request = group_->await_request(kJoinEnd);
    if (request.kind == Request::Kind::none) return std::nullopt;
    is_behind_ = true;
    if (request.kind == Request::Kind::order) return settle_order("");
    DataParallel& model = *models_.at(request.model);
    const std::scoped_lock lock(model.mutex_);
    if (request.kind == Request::Kind::buffers) {
      model.exchange_buffers(true);
    } else {
      model.stand_in(request);
    }
  }
}

std::optional<int> Join::finish() {
  const int last = call_roll(kJoinEnd);
  for (int i = 0; i < std::ssize(models_); ++i) {
    DataParallel& model = *models_[i];
    const std::scoped_lock lock(model.mutex_);
    if (model.buffers) {
      // Calls that made no exchange may have left the ranks of different minds.
      model.are_buffers_due_ = true;
      if (last >= 0) model.exchange_buffers(is_behind_);
    }
    if (last < 0) continue;
    if (!is_behind_) ledgers_[i].look();
    catch_up(i, last, !model.is_sharded());
    model.rejoin(last, has_missed_[i]);
  }
  const bool has_missed = std::ranges::find(has_missed_, true) != has_missed_.end();
  return has_missed ? std::optional(last) : std::nullopt;
}

}  // namespace strop::distributed
