#include "distributed/sharded/flat.h"

#include <ATen/ops/zeros.h>
#include "aten/bytes.h"

namespace strop::distributed {
namespace {

/// Of each parameter, and then the end. Large ones start on a cache line.
Dims offsets_of(const std::vector<const Parameter*>& parameters) {
  constexpr int64_t kLarge = 4096;
  constexpr int64_t kLine = 32;
  Dims offsets = {0};
  for (const Parameter* each : parameters) {
    if (each->tensor.numel() >= kLarge) offsets.back() = round_up(offsets.back(), kLine);
    offsets.push_back(offsets.back() + each->tensor.numel());
  }
  return offsets;
}

std::string about(const std::string& what, const std::vector<Member*>& members) {
  return members.empty() ? what : str(what, ", for '", members[0]->name(), "'");
}

}  // namespace

Flat::Flat(Group& group, const std::vector<const Parameter*>& parameters, c10::Device device)
    : Flat(group, parameters, device, offsets_of(parameters)) {}

Flat::Flat(Group& group, const std::vector<const Parameter*>& parameters, c10::Device device,
           const Dims& offsets)
    : group_(group),
      shard_(at::zeros({ceil_div(offsets.back(), group.shards())},
                       at::dtype(parameters[0]->tensor.scalar_type()).device(device))),
      gathered_(shard_.numel() * group.shards(), parameters[0]->compute, device) {
  for (size_t i = 0; i < parameters.size(); ++i)
    members_.emplace_back(*parameters[i], offsets[i], group.shard(), shard_, gathered_.tensor());
  gathered_.release_memory();
}

at::Tensor Flat::part(int shard) const {
  return gathered_.tensor().narrow(0, shard * shard_.numel(), shard_.numel());
}

bool Flat::is_as_sent() const {
  const at::Tensor sent = part(group_.shard());
  return has_same_bytes(sent, shard_.to(sent.dtype()));
}

void Flat::start_gather() {
  finish_gather();
  gathered_.take_memory();
  const at::Tensor own = part(group_.shard()).copy_(shard_);
  std::vector<Message> messages;
  for (const int peer : group_.shard_peers()) {
    messages.push_back(Message::from(peer, part(group_.shard_of(peer))));
    messages.push_back(Message::to(peer, own));
  }
  gather_ = group_.start(str(current_pass::id() < 0 ? "a call" : "backward()", " that gathers '",
                             members_[0].name(), "'"),
                         messages);
}

void Flat::free() {
  finish_gather();
  gathered_.release_memory();
}

bool Flat::has_view(const at::Tensor& tensor) const {
  return tensor.has_storage() && tensor.is_alias_of(gathered_.tensor());
}

void scatter(Group& group, const std::string& what, const std::vector<Member*>& members,
             const std::vector<at::Tensor>& wholes) {
  std::vector<Message> messages;
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = *members[i];
    if (group.rank() > 0) {
      messages.push_back(Message::from(0, member.slice()));
      continue;
    }
    member.slice().view(-1).copy_(member.own().of(wholes[i]));
    for (const int peer : group.peers())
      messages.push_back(Message::to(peer, member.range_of(group.shard_of(peer)).of(wholes[i])));
  }
  group.exchange(about(what, members), messages);
}

std::vector<at::Tensor> gather(Group& group, const std::string& what,
                               const std::vector<Member*>& members) {
  std::vector<at::Tensor> wholes;
  std::vector<Message> messages;
  for (const Member* member : members) {
    const at::Tensor& whole = wholes.emplace_back(member->slice().new_empty(member->sizes()));
    member->own().of(whole).copy_(member->slice().view(-1));
    for (const int peer : group.shard_peers()) {
      messages.push_back(Message::from(peer, member->range_of(group.shard_of(peer)).of(whole)));
      messages.push_back(Message::to(peer, member->slice()));
    }
  }
  group.exchange(about(what, members), messages);
  return wholes;
}

}  // namespace strop::distributed
