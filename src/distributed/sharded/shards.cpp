#include "distributed/sharded/shards.h"

#include <ATen/Parallel.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <map>
#include <set>

#include "base/memory.h"

namespace strop::distributed {
namespace {

/// Whether each replica is on one machine, all of whose cores run a rank of one thread. An exchange
/// is then copying by those very cores, which cannot go on beside their computing.
bool are_cores_full(Group& group, c10::Device device) {
  const std::string what = "setting up a model";
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const std::vector<std::string> hosts = group.all_gather(what, std::string(name.data()));
  const std::string& own = hosts[group.rank()];
  cpu_set_t cores;
  const bool is_full =
      device.is_cpu() && at::get_num_threads() == 1 &&
      sched_getaffinity(0, sizeof(cores), &cores) == 0 &&
      std::ranges::count(hosts, own) >= CPU_COUNT(&cores) &&
      std::ranges::all_of(group.shard_peers(), [&](int peer) { return hosts[peer] == own; });
  return std::ranges::min(group.tell(what, is_full ? 1 : 0)) == 1;
}

}  // namespace

Shards::Shards(std::shared_ptr<Group> group, const std::vector<Parameter>& parameters,
               const std::vector<Unit>& units, c10::Device device, bool keep_gathered)
    : DataParallel(std::move(group), parameters),
      keep_gathered_(keep_gathered),
      members_(parameters.size()),
      is_held_back_(parameters.size()) {
  const Unobserved unobserved;
  std::string lines = str("keep_gathered=", keep_gathered, "\n", "a mesh of ", group_->replicas(),
                          " x ", group_->shards(), "\n");
  std::vector<int> holders(parameters.size());
  for (const Unit& unit : units) {
    lines +=
        str("a unit of ", unit.holds.size(), " parameters",
            unit.holds.empty() ? "" : str(" from '", parameters[unit.holds[0]].name, "' on"), "\n");
    std::map<std::pair<c10::ScalarType, c10::ScalarType>, std::vector<int>> by_type;
    for (const int i : unit.holds) {
      holders[i] = static_cast<int>(holdings_.size());
      by_type[{parameters[i].tensor.scalar_type(), parameters[i].compute}].push_back(i);
    }
    Holding& holding = holdings_.emplace_back();
    holding.parameters = unit.holds;
    holding.uses = unit.uses;
    for (const auto& [type, numbers] : by_type) {
      std::vector<const Parameter*> alike;
      alike.reserve(numbers.size());
      for (const int i : numbers) alike.push_back(&parameters[i]);
      Flat& flat = holding.flats.emplace_back(*group_, alike, device);
      for (size_t k = 0; k < numbers.size(); ++k) members_[numbers[k]] = &flat.members()[k];
    }
  }
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    Holding& holding = holdings_[unit];
    holding.uses.insert(holding.uses.end(), holding.parameters.begin(), holding.parameters.end());
    std::set<int> needs;
    for (const int parameter : holding.uses) needs.insert(holders[parameter]);
    holding.needs.assign(needs.begin(), needs.end());
  }
  group_->require_same("setting up a model", lines);
  group_->connect("setting up a model", device);
  plan_memory(device);
}

void Shards::plan_memory(c10::Device device) {
  // Below this, an exchange is mostly waiting, and a second unit's memory does not matter.
  constexpr int64_t kLargeUnit = 1 << 20;
  const bool is_full = are_cores_full(*group_, device);
  int64_t bytes = 0;
  for (Holding& holding : holdings_) {
    int64_t count = 0;
    for (const int i : holding.parameters) {
      count += members_[i]->count();
      if (parameters_[i].tensor.requires_grad())
        bytes += static_cast<int64_t>(members_[i]->slice().nbytes());
    }
    holding.overlaps = !is_full || count < kLargeUnit;
  }
  if (device.is_cpu() && bytes <= spare_memory()) gradient_memory_.resize(members_.size());
}

void Shards::fill(int parameter, const at::Tensor& whole) {
  const Unobserved unobserved;
  Member* member = members_.at(parameter);
  const bool is_source = group_->rank() == 0;
  scatter(*group_, "setting up a model", {member},
          {is_source ? whole.detach().to(member->slice().options()).contiguous() : at::Tensor()});
}

void Shards::adopt() {
  const Unobserved unobserved;
  for (int i = 0; i < std::ssize(members_); ++i) {
    members_[i]->adopt(weak_from_this(), [this, weak = weak_from_this(), i](const at::Tensor& x) {
      if (const auto alive = weak.lock()) take_gradient(i, x);
    });
  }
}

void Shards::fetch(int unit) {
  Holding& holding = holdings_[unit];
  if (holding.is_current || holding.users > 0) return;
  for (const int i : holding.parameters) members_[i]->absorb();
  holding.has_memory = true;
  const Group::Asking asking = ask({.kind = Request::Kind::gather, .unit = unit});
  for (Flat& flat : holding.flats) flat.start_gather();
  holding.is_current = true;
}

/// The model's code may have written to the slices, on any rank, since they were sent.
void Shards::forget_if_stale(int unit) {
  Holding& holding = holdings_[unit];
  if (!holding.is_current || holding.users > 0 || holding.flats.empty()) return;
  for (const int i : holding.parameters) members_[i]->absorb();
  const Group::Asking asking = ask({.kind = Request::Kind::freshness, .unit = unit});
  holding.is_current =
      agree_on_freshness(unit, std::ranges::all_of(holding.flats, &Flat::is_as_sent));
}

bool Shards::agree_on_freshness(int unit, bool is_fresh) {
  const std::string& name = members_[holdings_[unit].parameters[0]]->name();
  return std::ranges::min(group_->tell(str("a call that uses '", name, "'"), is_fresh ? 1 : 0)) ==
         1;
}

/// If it throws, nothing more is shown than before.
void Shards::acquire(const std::vector<int>& units) {
  for (const int unit : units) fetch(unit);
  for (const int unit : units) {
    for (Flat& flat : holdings_[unit].flats) flat.finish_gather();
    for (const int i : holdings_[unit].parameters) members_[i]->absorb();
  }
  for (const int unit : units) {
    if (holdings_[unit].users++ > 0) continue;
    for (const int i : holdings_[unit].parameters) members_[i]->set_in_use(true);
  }
}

void Shards::release(const std::vector<int>& units) {
  for (const int unit : units) {
    if (--holdings_[unit].users > 0) continue;
    for (const int i : holdings_[unit].parameters) members_[i]->set_in_use(false);
  }
}

void Shards::free(int unit) {
  Holding& holding = holdings_[unit];
  // After a failure, a message may still arrive in the buffer.
  if (holding.users > 0 || !holding.has_memory || !group_->failure().empty()) return;
  holding.is_current = false;
  for (Flat& flat : holding.flats) flat.free();
  holding.has_memory = false;
}

void Shards::record() {
  std::vector<int> shown;
  for (int unit = 0; unit < std::ssize(holdings_); ++unit) {
    if (holdings_[unit].users > 0) shown.push_back(unit);
  }
  tape_.record(shown);
}

void Shards::enter(int unit) {
  const std::scoped_lock lock(mutex_);
  const Holding& holding = holdings_.at(unit);
  const auto is_pinned = [](const Member* member) { return member->is_pinned(); };
  // A root without parameters of its own still has its children's to prefetch.
  const bool gathers =
      unit == 0 ? !std::ranges::all_of(members_, is_pinned)
                : !std::ranges::all_of(holding.uses, [&](int i) { return is_pinned(members_[i]); });
  const Call call{unit, gathers, gathers && c10::GradMode::is_enabled()};
  if (!gathers) return calls_.push_back(call);

  const Unobserved unobserved;
  const bool is_forward = passes_.empty();  // Otherwise a checkpoint is repeating the call.
  const bool is_outermost = std::ranges::none_of(calls_, &Call::gathers);
  if (is_forward && is_outermost) {
    for (Holding& each : holdings_) each.is_current = false;
    previous_ = -1;
  }
  if (const int guess = std::exchange(prefetched_, -1); guess >= 0 && guess != unit) free(guess);
  for (const int needed : holding.needs) {
    if (is_forward) forget_if_stale(needed);
    fetch(needed);
  }
  if (is_forward) {
    if (previous_ >= 0) holdings_[previous_].successor = unit;
    previous_ = unit;
    // Between two outermost calls, anything may happen to the slices.
    const int next = holding.successor;
    if ((unit == 0 || !is_outermost) && next >= 0 && holdings_[next].overlaps &&
        !holdings_[next].is_current) {
      fetch(next);
      prefetched_ = next;
    }
  }
  acquire(holding.needs);
  calls_.push_back(call);
  if (call.is_taped) record();
}

void Shards::leave(int unit) {
  const std::scoped_lock lock(mutex_);
  require(!calls_.empty() && calls_.back().unit == unit,
          "a sharded model can be called by only one thread at a time");
  const Call call = calls_.back();
  calls_.pop_back();
  if (!call.gathers) return;

  const Unobserved unobserved;
  const std::vector<int>& needs = holdings_[unit].needs;
  for (const int needed : needs) {
    if (holdings_[needed].users > 1) continue;
    for (const int i : holdings_[needed].parameters) members_[i]->keep_writes();
  }
  release(needs);
  if (call.is_taped) record();
  for (const int needed : needs) {
    // Backward starts with the root, the last unit, and whatever a checkpoint has just repeated.
    const bool is_wanted_soon = needed == 0 || needed == last_ || !passes_.empty();
    if (!call.is_taped || !(keep_gathered_ || is_wanted_soon)) free(needed);
  }
  if (std::ranges::any_of(calls_, &Call::gathers) || !passes_.empty()) return;
  if (previous_ >= 0) holdings_[previous_].successor = -1;
  const int guess = std::exchange(last_, unit == 0 ? previous_ : -1);
  if (guess > 0 && guess != last_ && !keep_gathered_) free(guess);
  if (prefetched_ >= 0) free(std::exchange(prefetched_, -1));
}

void Shards::watch(const at::Tensor& result) {
  const std::scoped_lock lock(mutex_);
  if (!calls_.empty() && calls_.back().is_taped) DataParallel::watch(result);
}

bool Shards::is_gathered(const at::Tensor& result) const {
  return std::ranges::any_of(holdings_[calls_.at(calls_.size() - 1).unit].needs, [&](int unit) {
    return std::ranges::any_of(holdings_[unit].flats,
                               [&](const Flat& flat) { return flat.has_view(result); });
  });
}

bool Shards::holds_back() {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  for (Member* member : members_) member->drop_if_cleared();
  return std::ranges::any_of(members_, &Member::holds_back);
}

void Shards::pin(const std::vector<int>& parameters, const std::string& what) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  std::vector<Member*> missing;
  for (const int i : parameters) {
    if (members_.at(i)->is_pinned()) continue;
    members_[i]->absorb();
    missing.push_back(members_[i]);
  }
  const auto wholes = missing.empty() ? std::vector<at::Tensor>() : gather(*group_, what, missing);
  auto whole = wholes.begin();
  for (const int i : parameters)
    members_[i]->pin(members_[i]->is_pinned() ? at::Tensor() : *whole++);
}

void Shards::unpin(const std::vector<int>& parameters, const std::string& what, Keep keep) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  std::vector<Member*> last;  // An outer pin decides about the others.
  std::vector<at::Tensor> wholes;
  const auto collect = [&] {
    for (const Member* member : last) wholes.push_back(member->pinned());
  };
  for (const int i : parameters) {
    if (keep != Keep::nothing && members_.at(i)->pins() == 1) last.push_back(members_[i]);
  }
  try {
    if (keep == Keep::rank_zero && !last.empty()) {
      group_->together(what, collect);
      scatter(*group_, what, last, wholes);
    } else {
      collect();
      for (size_t k = 0; k < last.size(); ++k)
        last[k]->slice().view(-1).copy_(last[k]->own().of(wholes[k]));
    }
  } catch (const std::exception&) {
    for (const int i : parameters) members_[i]->unpin();
    throw;
  }
  for (const int i : parameters) members_[i]->unpin();
}

}  // namespace strop::distributed
