// The part of `Shards` that follows backward passes.
#include <cstring>
#include <set>

#include "distributed/sharded/shards.h"

namespace strop::distributed {
namespace {

constexpr char kNo = '0';
constexpr char kYes = '1';

bool any_has(const std::vector<std::string>& ranks, int parameter) {
  return std::ranges::any_of(ranks, [&](const auto& each) { return each[parameter] == kYes; });
}

}  // namespace

void Shards::before_node(Moment moment, bool insists) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  if (Pass* pass = pass_for(insists)) advance(*pass, tape_.stretch_at(moment));
}

/// Begins the current pass if it is new. One that has none of this model's nodes is left alone,
/// unless a result of the model is in it: another rank's graph may then have some.
Shards::Pass* Shards::pass_for(bool insists) {
  const int id = current_pass::id();
  for (const auto& pass : passes_) {
    if (pass->id == id) return pass.get();
  }
  if (id == foreign_pass_ && !insists) return nullptr;
  std::set<int64_t> stretches;
  for (const Moment moment : current_pass::moments()) stretches.insert(tape_.stretch_at(moment));
  std::erase_if(stretches, [&](int64_t stretch) { return tape_.units_in(stretch).empty(); });
  if (stretches.empty() && !insists) {
    foreign_pass_ = id;
    return nullptr;
  }

  for (const Member* member : members_) {
    require(!member->is_captured(), "autograd.grad cannot give the gradient of '", member->name(),
            "', which is sharded; call backward() and read its .grad");
  }
  std::string own;
  for (const int64_t stretch : stretches)
    own.append(reinterpret_cast<const char*>(&stretch), sizeof(stretch));
  const auto pass = std::make_shared<Pass>(id, passes_.empty() ? sends : passes_[0]->sends);
  {
    const Group::Asking asking = ask({.kind = Request::Kind::pass,
                                      .sends = pass->sends,
                                      .depth = static_cast<int>(passes_.size())});
    pass->expected = begin_pass(passes_.empty(), pass->sends, false, own);
  }
  for (const std::string& text : pass->expected) {
    for (size_t at = members_.size(); at < text.size(); at += sizeof(int64_t)) {
      int64_t stretch = 0;
      std::memcpy(&stretch, &text[at], sizeof(stretch));
      stretches.insert(stretch);
    }
  }
  pass->last_step.resize(holdings_.size());
  for (auto stretch = stretches.rbegin(); stretch != stretches.rend(); ++stretch) {
    const std::vector<int>& units = tape_.units_in(*stretch);
    for (const int unit : units) pass->last_step[unit] = pass->steps.size();
    pass->steps.emplace_back(*stretch, &units);
  }

  current_pass::listen_to_all(weak_from_this());
  follow_pass([this, pass] { finish(*pass); }, [this, pass] { abandon(*pass); });
  passes_.push_back(pass);
  record();
  return pass.get();
}

std::vector<std::string> Shards::begin_pass(bool is_outermost, bool is_sending, bool is_idle,
                                            const std::string& stretches) {
  if (is_outermost) {
    note_pass(true);
    holds_back();  // It drops what `zero_grad` has cleared.
  }
  std::string told;
  for (const Member* member : members_)
    told += (!is_idle && member->will_get_gradient()) || member->has_unsent() ? kYes : kNo;
  std::vector<std::string> expected = group_->all_gather(
      is_sending ? "backward()" : "backward() in no_backward_sync", told + stretches);
  for (int i = 0; !is_sending && i < std::ssize(members_); ++i)
    is_held_back_[i] = is_held_back_[i] || any_has(expected, i);
  return expected;
}

/// Until just the units of this stretch are shown.
void Shards::advance(Pass& pass, int64_t stretch) {
  while (pass.step < pass.steps.size() && pass.steps[pass.step].first >= stretch) {
    if (!pass.is_inside) step_in(pass);
    if (pass.steps[pass.step].first == stretch) return;
    step_out(pass);
  }
}

void Shards::step_in(Pass& pass) {
  const std::vector<int>& units = *pass.steps[pass.step].second;
  for (const int unit : units) fetch(unit);
  // The root's own nodes often lie between its children's.
  for (size_t ahead = pass.step + 1; ahead < pass.steps.size(); ++ahead) {
    const std::vector<int>& later = *pass.steps[ahead].second;
    if (std::ranges::includes(units, later)) continue;
    for (const int unit : later) {
      if (holdings_[unit].overlaps) fetch(unit);
    }
    break;
  }
  acquire(units);
  pass.is_inside = true;
  record();  // For a second derivative, and for what a checkpoint repeats.
}

void Shards::step_out(Pass& pass) {
  const size_t step = pass.step++;
  const std::vector<int>& units = *pass.steps[step].second;
  release(units);
  pass.is_inside = false;
  record();
  for (const int unit : units) {
    const bool is_done = pass.last_step[unit] == step;
    if (is_done ||
        (!keep_gathered_ && !std::ranges::binary_search(*pass.steps[step + 1].second, unit)))
      free(unit);
    if (!is_done || !pass.sends) continue;
    const auto depth =
        std::ranges::find(passes_, &pass, &std::shared_ptr<Pass>::get) - passes_.begin();
    const Group::Asking asking =
        ask({.kind = Request::Kind::gradients, .unit = unit, .depth = static_cast<int>(depth)});
    reduce(unit, pass.expected);
  }
}

void Shards::take_gradient(int parameter, const at::Tensor& gradient) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  pass_for(true);
  members_[parameter]->add_unsent(gradient);
}

/// One is at each stage at a time, so a rank has the whole gradients of two units at most.
void Shards::reduce(int unit, const std::vector<std::string>& senders) {
  std::vector<Reduction::Item> items;
  for (const int i : holdings_[unit].parameters) {
    if (!any_has(senders, i)) continue;
    Reduction::Item& item = items.emplace_back(Reduction::Item{
        members_[i], {}, gradient_memory_.empty() ? nullptr : &gradient_memory_[i]});
    for (const std::string& rank : senders) item.senders.push_back(rank[i] == kYes);
  }
  if (items.empty()) return;
  advance_reductions();
  reductions_.emplace_back(*group_, std::move(items));
  if (!holdings_[unit].overlaps) reductions_.back().advance();
}

void Shards::advance_reductions() {
  for (Reduction& reduction : reductions_) reduction.advance();
  while (!reductions_.empty() && reductions_.front().is_done()) reductions_.pop_front();
}

void Shards::finish(Pass& pass) {
  {
    const Unobserved unobserved;
    advance(pass, Tape::kNoStretch);
    if (passes_.size() > 1) return passes_.pop_back();
    for (int unit = 0; unit < std::ssize(holdings_); ++unit) free(unit);
    const Group::Asking asking = ask({.kind = Request::Kind::pass_end});
    end_pass(pass.sends);
    passes_.clear();
  }
  for (Member* member : members_) member->run_hooks_if_added();
}

void Shards::end_pass(bool is_sending) {
  if (is_sending) {
    // What was held back for units that this pass did not reach, and what came late.
    std::string unsent;
    for (const Member* member : members_) unsent += member->has_unsent() ? kYes : kNo;
    if (unsent.find(kYes) == std::string::npos) unsent.clear();
    std::vector<std::string> ranks = group_->all_gather("the end of backward()", unsent);
    for (std::string& rank : ranks) rank.resize(members_.size(), kNo);
    for (int unit = 0; unit < std::ssize(holdings_); ++unit) reduce(unit, ranks);
  }
  while (!reductions_.empty()) advance_reductions();
  for (size_t i = 0; i < members_.size(); ++i) {
    if (is_sending) members_[i]->stop_holding_back();
    if (is_held_back_[i]) members_[i]->hold_back();
    is_held_back_[i] = false;
  }
  note_pass_end();
}

/// Without waiting, as it runs in a destructor. The gradients that were still to be sent are lost.
void Shards::abandon(Pass& pass) {
  if (pass.is_inside) release(*pass.steps[pass.step].second);
  pass.is_inside = false;
  record();
  std::erase_if(passes_, [&](const auto& each) { return each.get() == &pass; });
  for (Reduction& reduction : reductions_) reduction.discard();
  for (size_t i = 0; i < members_.size(); ++i) {
    members_[i]->take_unsent();
    members_[i]->stop_holding_back();
    is_held_back_[i] = false;
  }
}

}  // namespace strop::distributed
