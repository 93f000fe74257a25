#include "distributed/sharded/reduction.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "aten/result_memory.h"
#include "base/memory.h"

namespace strop::distributed {
namespace {

at::Tensor empty_as(const at::Tensor& like, c10::ScalarType dtype) {
  return like.is_cpu() ? empty_result(like.sizes(), dtype) : like.new_empty(like.sizes(), dtype);
}

/// Of `sum` and the terms, in `sum`.
void add_and_scale(const at::Tensor& sum, std::span<const at::Tensor> terms, double scale) {
  // In pieces, so that each is scaled while it is still in the cache.
  const int64_t count = sum.numel();
  const int64_t step = sum.is_cpu() ? (int64_t{1} << 16) * at::get_num_threads() : count;
  for (int64_t begin = 0; begin < count; begin += step) {
    const Range range{begin, std::min(step, count - begin)};
    const at::Tensor part = range.of(sum);
    for (const at::Tensor& term : terms) part.add_(range.of(term));
    if (scale != 1) part.mul_(scale);
  }
}

}  // namespace

struct GradientMemory::Block {
  Memory memory;
  std::atomic<bool> is_lent = false;
};

at::Tensor GradientMemory::take(const at::Tensor& slice) {
  if (!block_) block_ = std::make_shared<Block>(Memory(static_cast<int64_t>(slice.nbytes())));
  if (block_->is_lent.exchange(true)) return empty_as(slice, slice.scalar_type());
  return at::for_blob(block_->memory.data(), slice.sizes())
      .deleter([block = block_](void*) { block->is_lent = false; })
      .allocator(c10::GetCPUAllocator())
      .options(slice.options())
      .make_tensor();
}

at::Tensor Reduction::new_mean(size_t item) const {
  const at::Tensor& slice = items_[item].member->slice();
  GradientMemory* memory = items_[item].memory;
  return memory != nullptr ? memory->take(slice) : empty_as(slice, slice.scalar_type());
}

Reduction::Reduction(Group& group, std::vector<Item> items)
    : group_(group),
      items_(std::move(items)),
      present_(at::zeros({group.size(), std::ssize(items_)}, at::dtype(at::kBool))),
      terms_(items_.size()),
      means_(items_.size()) {
  std::vector<Message> messages;
  const std::vector<int> peers = group.shard_peers();
  for (size_t i = 0; i < items_.size(); ++i) {
    Member& member = *items_[i].member;
    const c10::ScalarType dtype = member.compute_dtype();
    for (const int peer : peers) {
      if (!items_[i].senders[peer]) continue;
      const bool becomes_mean = terms_[i].empty() && dtype == member.slice().scalar_type();
      terms_[i].push_back(becomes_mean ? new_mean(i) : empty_as(member.slice(), dtype));
      messages.push_back(Message::from(peer, terms_[i].back()));
    }
    if (!items_[i].senders[group.rank()]) continue;
    at::Tensor whole = member.take_unsent();
    present_.accessor<bool, 2>()[group.rank()][i] = whole.defined();
    if (!whole.defined()) whole = member.slice().new_zeros(member.sizes(), dtype);
    terms_[i].push_back(member.own().of(whole).view(member.slice().sizes()));
    for (const int peer : peers) {
      messages.push_back(
          Message::to(peer, member.range_of(group.shard_of(peer)).of(whole).to(dtype)));
    }
  }
  for (const int peer : group.peers()) {
    messages.push_back(Message::from(peer, present_[peer]));
    messages.push_back(Message::to(peer, present_[group.rank()]));
  }
  start(messages);
}

void Reduction::start(const std::vector<Message>& messages) {
  exchange_ = group_.start(str("backward(), with the gradient of '", items_[0].member->name(), "'",
                               stage_ == Stage::within_replica ? "" : " among replicas"),
                           messages);
}

void Reduction::advance() {
  exchange_.wait();
  if (!counts_) stage_ = Stage::done;
  if (stage_ == Stage::done) return;
  if (stage_ == Stage::summing_pieces) return share_pieces();
  if (stage_ == Stage::within_replica) {
    sum_within_replica();
    if (group_.replicas() > 1) return send_pieces();
  }
  stage_ = Stage::done;
  for (size_t i = 0; i < items_.size(); ++i) {
    Member& member = *items_[i].member;
    if (means_[i].defined()) member.add_gradient(means_[i].to(member.slice().scalar_type()));
  }
  means_.clear();
}

void Reduction::sum_within_replica() {
  const at::Tensor is_present = present_.any(0);
  for (size_t i = 0; i < items_.size(); ++i) {
    const std::vector<at::Tensor> terms = std::exchange(terms_[i], {});
    if (!is_present.const_data_ptr<bool>()[i]) continue;
    const at::Tensor& slice = items_[i].member->slice();
    if (terms.empty()) {
      means_[i] = new_mean(i).zero_();
      continue;
    }
    // This rank's own term, which is the last, is a view of a whole gradient.
    const bool is_received = terms.size() > 1 || !items_[i].senders[group_.rank()];
    means_[i] =
        is_received && terms[0].dtype() == slice.dtype() ? terms[0] : new_mean(i).copy_(terms[0]);
    add_and_scale(means_[i], std::span(terms).subspan(1), 1.0 / group_.size());
  }
}

/// The part of a slice's gradient that this rank's replica sums.
at::Tensor Reduction::piece(size_t item, int rank) const {
  const auto edge = [&](int replica) { return means_[item].numel() * replica / group_.replicas(); };
  const int replica = group_.replica_of(rank);
  return Range{edge(replica), edge(replica + 1) - edge(replica)}.of(means_[item]);
}

void Reduction::send_pieces() {
  std::vector<Message> messages;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (!means_[i].defined()) continue;
    means_[i] = means_[i].to(items_[i].member->compute_dtype());
    const at::Tensor own = piece(i, group_.rank());
    for (const int peer : group_.replica_peers()) {
      messages.push_back(
          Message::from(peer, terms_[i].emplace_back(empty_as(own, own.scalar_type()))));
      messages.push_back(Message::to(peer, piece(i, peer)));
    }
  }
  stage_ = Stage::summing_pieces;
  start(messages);
}

void Reduction::share_pieces() {
  std::vector<Message> messages;
  for (size_t i = 0; i < items_.size(); ++i) {
    if (!means_[i].defined()) continue;
    const at::Tensor own = piece(i, group_.rank());
    const at::Tensor sum = own.to(items_[i].member->slice().scalar_type());
    add_and_scale(sum, std::exchange(terms_[i], {}), 1);
    own.copy_(sum);
    for (const int peer : group_.replica_peers()) {
      messages.push_back(Message::from(peer, piece(i, peer)));
      messages.push_back(Message::to(peer, own));
    }
  }
  stage_ = Stage::sharing_pieces;
  start(messages);
}

}  // namespace strop::distributed
