#include "distributed/slices/wholes.h"

#include <ATen/ops/empty.h>

#include "distributed/member.h"

namespace strop::distributed {
namespace {

/// By portion and rank.
std::vector<std::vector<Range>> ranges_of(Group& group, const std::string& what,
                                          const std::vector<Portion>& portions) {
  const at::Tensor own = at::empty({std::ssize(portions), 2}, at::dtype(at::kLong));
  auto* next = own.mutable_data_ptr<int64_t>();
  for (const Portion& portion : portions) {
    *next++ = portion.begin;
    *next++ = portion.slice.numel();
  }
  const at::Tensor all = group.all_gather(what, own);
  const auto told = all.accessor<int64_t, 3>();
  std::vector<std::vector<Range>> ranges(portions.size());
  for (int i = 0; i < std::ssize(portions); ++i) {
    for (int rank = 0; rank < group.size(); ++rank)
      ranges[i].push_back({told[rank][i][0], told[rank][i][1]});
  }
  return ranges;
}

}  // namespace

std::vector<at::Tensor> gather_wholes(Group& group, const std::string& what,
                                      const std::vector<Portion>& portions) {
  const Unobserved unobserved;
  const auto ranges = ranges_of(group, what, portions);
  const int own = group.rank();
  std::vector<at::Tensor> wholes(portions.size());
  std::vector<Message> messages;
  for (size_t i = 0; i < portions.size(); ++i) {
    const Portion& portion = portions[i];
    const auto takes = [&](int rank) {
      return portion.holder == Portion::kEveryRank || portion.holder == rank;
    };
    const at::Tensor slice = portion.slice.reshape(-1).contiguous();
    if (takes(own)) {
      wholes[i] = at::empty(portion.sizes, slice.options());
      ranges[i][own].of(wholes[i]).copy_(slice);
    }
    for (const int peer : group.shard_peers()) {
      if (takes(own) && ranges[i][peer].count > 0)
        messages.push_back(Message::from(peer, ranges[i][peer].of(wholes[i])));
      if (takes(peer) && slice.numel() > 0) messages.push_back(Message::to(peer, slice));
    }
  }
  group.exchange(what, messages);
  return wholes;
}

void scatter_wholes(Group& group, const std::string& what, const std::vector<Portion>& portions,
                    const std::vector<at::Tensor>& wholes) {
  const Unobserved unobserved;
  const auto ranges = ranges_of(group, what, portions);
  std::vector<Message> messages;
  for (size_t i = 0; i < portions.size(); ++i) {
    const at::Tensor slice = portions[i].slice.view(-1);
    if (portions[i].holder != group.rank()) {
      if (slice.numel() > 0) messages.push_back(Message::from(portions[i].holder, slice));
      continue;
    }
    const at::Tensor whole = wholes.at(i).to(slice.options()).contiguous();
    slice.copy_(ranges[i][group.rank()].of(whole));
    for (const int peer : group.peers()) {
      if (ranges[i][peer].count > 0)
        messages.push_back(Message::to(peer, ranges[i][peer].of(whole)));
    }
  }
  group.exchange(what, messages);
}

}  // namespace strop::distributed
