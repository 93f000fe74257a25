#include "aten/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "aten/internals.h"
#include "aten/invocation.h"
#include "aten/nodes.h"

namespace strop {
namespace {

namespace autograd = torch::autograd;
using Tensors = std::vector<at::Tensor>;

bool is_defined(const at::Tensor& tensor) { return tensor.defined(); }

/// Autograd takes over such a tensor's memory, which clipping and accumulation then write to.
bool is_sparse_and_shared(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_sparse()) return false;
  const auto& parts = *static_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
  return std::ranges::any_of(std::array{parts.indices(), parts.values()},
                             [](const at::Tensor& x) { return x.storage().use_count() > 1; });
}

/// The node of one call. Its edges are the forward program's inputs. It takes a tangent for each
/// result, and then a second, which is not to flow through the result's sources.
class Backward final : public autograd::Node {
 public:
  Backward(std::shared_ptr<const Trainable> trainable, std::shared_ptr<const Replay> replay,
           std::shared_ptr<Profile> profile, autograd::edge_list edges)
      : autograd::Node(std::move(edges)),
        trainable_(std::move(trainable)),
        replay_(std::move(replay)),
        profile_(std::move(profile)) {}

  std::string name() const override { return "StropBackward"; }

  /// `values` is by place. None of them has this node in its history.
  void save(std::span<const c10::IValue> values, std::span<const Number> symbols) {
    symbols_.assign(symbols.begin(), symbols.end());
    for (const int64_t place : trainable_->wiring().saved) {
      const c10::IValue& value = values[place];
      saved_.emplace_back(value.isTensor() ? value.toTensor() : at::Tensor(), false);
    }
    is_freed_.resize(saved_.size());
    if (!replay_) return;
    for (const c10::IValue& input : values.first(num_outputs())) {
      const at::Tensor* tensor = input.isTensor() ? &input.toTensor() : nullptr;
      // A later write in place could put this node into an input's history, and so make a cycle.
      inputs_.push_back(tensor == nullptr || (tensor->is_leaf() && tensor->requires_grad())
                            ? input
                            : c10::IValue(tensor->detach()));
      versions_.push_back(version_of(input));
    }
  }

  Tensors replay(const Tensors& tangents, const Dims& wanted, const Dims& cuts,
                 const std::string& reason) {
    TORCH_CHECK(replay_, "an opened model cannot give this gradient: ", reason);
    TORCH_CHECK(!inputs_.empty(), autograd::ERR_BACKWARD_TWICE);
    std::vector<c10::IValue> inputs = inputs_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      TORCH_CHECK(version_of(inputs[i]) == versions_[i], "input '",
                  trainable_->forward()->program().graph().inputs()[i].name,
                  "' is needed for gradient computation, and has been modified by an inplace "
                  "operation");
      if (!next_edge(i).is_valid()) continue;
      inputs[i] = inputs[i].toTensor().detach();
      autograd::impl::set_gradient_edge(inputs[i].toTensor(), next_edge(i));
    }
    return replay_->gradients(inputs, tangents, wanted, cuts, reason);
  }

  /// The tangents of all the results, of which only one has any.
  Tensors only(size_t result, const at::Tensor& tangent) const {
    Tensors tangents(trainable_->wiring().results.size());
    tangents[result] = tangent;
    return tangents;
  }

  void will_release_variables() override { is_last_use_ = true; }
  void release_variables() override {
    is_last_use_ = false;
    change_users(0, true);
  }

  /// A pass is on its way here, so the last result's leaving must not free anything yet.
  void expect_pass() {
    const std::scoped_lock lock(users_mutex_);
    has_ended_ = false;
  }

  /// What no backward pass has used yet is kept while a result may still start another.
  void change_users(int change, bool has_ended = false) {
    const std::scoped_lock lock(users_mutex_);
    users_ += change;
    has_ended_ = has_ended_ || has_ended;
    if (!has_ended_ || users_ > 0) return;
    for (autograd::SavedVariable& each : saved_) each.reset_data();
    inputs_.clear();
  }

  static constexpr const char* kObserved =
      "the gradient of a result that other results are made from is taken in torch";

 private:
  static int64_t version_of(const c10::IValue& value) {
    return value.isTensor() ? strop::version_of(value.toTensor()) : 0;
  }

  Tensors apply(Tensors&& given) override {
    const auto& results = trainable_->wiring().results;
    const Tensors tangents(given.begin(), given.begin() + std::ssize(results));
    std::vector<bool> wanted(num_outputs());
    Dims places;
    for (size_t i = 0; i < wanted.size(); ++i) {
      wanted[i] = task_should_compute_output(i);
      if (wanted[i]) places.push_back(static_cast<int64_t>(i));
    }
    Tensors gradients(num_outputs());
    const auto add_replayed = [&](const Tensors& from, const Dims& cuts, const std::string& why) {
      const Tensors found = replay(from, places, cuts, why);
      for (size_t i = 0; i < places.size(); ++i) {
        at::Tensor& total = gradients[places[i]];
        if (found[i].defined()) total = total.defined() ? total.add(found[i]) : found[i];
      }
    };
    if (std::ranges::any_of(tangents, is_defined)) {
      std::string refusal;
      if (const char* why = thread_needs_eager()) refusal = why;
      if (c10::GradMode::is_enabled()) refusal = "a second derivative is taken in torch";
      try {
        if (refusal.empty()) gradients = run(tangents, wanted);
      } catch (const Error& error) {
        refusal = str("the engine gave the backward pass to torch: ", error.what());
      }
      if (!refusal.empty()) add_replayed(tangents, {}, refusal);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (const at::Tensor& cut = given[results.size() + i]; cut.defined())
        add_replayed(only(i, cut), results[i].sources, kObserved);
    }
    return gradients;
  }

  /// Eager saves a tensor once for each op that needs it, so results that share no op can each
  /// have a backward pass of their own.
  at::Tensor unpack(size_t k, const std::vector<bool>& given) {
    require(!is_freed_[k], "it goes a second time through what an earlier pass has freed");
    at::Tensor tensor = saved_[k].unpack();
    if (is_last_use_ && std::cmp_greater_equal(trainable_->wiring().saved[k], num_outputs()) &&
        trainable_->uses_up(k, given)) {
      saved_[k].reset_data();
      is_freed_[k] = true;
    }
    return tensor;
  }

  Tensors run(const Tensors& tangents, const std::vector<bool>& wanted) {
    std::vector<size_t> differentiable;
    std::vector<bool> given;
    for (size_t i = 0; i < tangents.size(); ++i) {
      if (!trainable_->wiring().results[i].is_differentiable) continue;
      differentiable.push_back(i);
      given.push_back(tangents[i].defined());
    }
    Invocation invocation;
    invocation.start(trainable_->backward(given, wanted));
    {
      // Once these are gone, the program frees each activation after its last use.
      Tensors held;
      held.reserve(saved_.size() + given.size());
      const auto add = [&](const auto& make) {
        if (invocation.next_input().value->uses.empty()) return invocation.skip();
        invocation.add(held.emplace_back(make()));
      };
      for (const Number& symbol : symbols_) invocation.add(symbol);
      for (size_t k = 0; k < saved_.size(); ++k) add([&] { return unpack(k, given); });
      for (const size_t i : differentiable)
        add([&] { return tangents[i].defined() ? tangents[i] : input_metadata(i).zeros_like(); });
      invocation.prepare(profile_);
    }
    invocation.run();
    Tensors gradients;
    for (c10::IValue& result : invocation.results())
      gradients.push_back(result.isTensor() ? std::move(result).toTensor() : at::Tensor());
    invocation.clear();
    for (at::Tensor& gradient : gradients) {
      if (is_sparse_and_shared(gradient)) gradient = gradient.clone();
    }
    return gradients;
  }

  std::shared_ptr<const Trainable> trainable_;
  std::shared_ptr<const Replay> replay_;
  std::shared_ptr<Profile> profile_;
  std::vector<Number> symbols_;
  std::vector<autograd::SavedVariable> saved_;
  std::vector<bool> is_freed_;
  std::vector<c10::IValue> inputs_;  // For a replay.
  std::vector<int64_t> versions_;
  std::atomic<bool> is_last_use_ = false;
  std::mutex users_mutex_;
  int users_ = 0;
  bool has_ended_ = false;
};

/// Stands between one of several results and `Backward`, and has edges to the result's sources.
///
/// A source's hooks, and `autograd.grad`, must see the gradient that reaches it through the later
/// results too. That never leaves the backward program, so torch works it out if anyone is looking.
class Tap final : public autograd::Node {
 public:
  /// The edges are to both of the result's tangents in `Backward`, and then to the sources' taps.
  Tap(autograd::edge_list edges, size_t result, Dims sources)
      : autograd::Node(std::move(edges)),
        call_(next_edge(0).function),
        result_(result),
        sources_(std::move(sources)) {
    call().change_users(1);
  }
  ~Tap() override { leave(); }

  std::string name() const override { return "StropResult"; }
  void release_variables() override { leave(); }

 private:
  static constexpr size_t kFirstSource = 2;

  Backward& call() const { return static_cast<Backward&>(*call_); }

  void leave() {
    if (!std::exchange(has_left_, true)) call().change_users(-1);
  }

  bool is_observed() {
    const auto* plan = autograd::get_current_graph_task_exec_info();
    const bool is_asked_for = plan != nullptr && plan->contains(this) && plan->at(this).captures_;
    return is_asked_for || !tensor_pre_hooks().empty() || !retains_grad_hooks().empty();
  }

  bool has_observed_source() const {
    std::vector<const autograd::Node*> pending{this};
    std::unordered_set<const autograd::Node*> seen;
    while (!pending.empty()) {
      const auto edges = std::span(pending.back()->next_edges()).subspan(kFirstSource);
      pending.pop_back();
      for (const autograd::Edge& edge : edges) {
        if (!seen.insert(edge.function.get()).second) continue;
        if (static_cast<Tap&>(*edge.function).is_observed()) return true;
        pending.push_back(edge.function.get());
      }
    }
    return false;
  }

  Tensors apply(Tensors&& given) override {
    call().expect_pass();
    Tensors gradients(num_outputs());
    const bool is_cut = given[0].defined() && has_observed_source();
    gradients[is_cut ? 1 : 0] = given[0];
    if (is_cut) {
      Dims places = sources_;
      for (int64_t& place : places) place += call().num_outputs();
      std::ranges::move(
          call().replay(call().only(result_, given[0]), places, sources_, Backward::kObserved),
          gradients.begin() + kFirstSource);
    }
    return gradients;
  }

  NodePointer call_;  // Torch may drop the edges before the destructor runs.
  size_t result_;
  Dims sources_;
  bool has_left_ = false;
};

/// Puts the node into the history of the differentiable results.
void attach(const NodePointer& node, const Wiring& wiring, std::span<const c10::IValue> results) {
  const auto count = static_cast<uint32_t>(wiring.results.size());
  for (uint32_t i = 0; i < 2 * count; ++i) {
    if (wiring.results[i % count].is_differentiable) {
      node->add_input_metadata(results[i % count].toTensor());
    } else {
      node->add_input_metadata(autograd::Node::undefined_input());
    }
  }
  const bool is_alone =
      std::ranges::count(wiring.results, true, &Wiring::Result::is_differentiable) == 1;
  std::vector<NodePointer> taps(count);
  const auto tap_of = [&](const auto& self, uint32_t i) -> const NodePointer& {
    if (taps[i]) return taps[i];
    autograd::edge_list edges{{node, i}, {node, count + i}};
    for (const int64_t source : wiring.results[i].sources)
      edges.emplace_back(self(self, source), 0);
    taps[i] = make_node<Tap>(std::move(edges), i, wiring.results[i].sources);
    taps[i]->add_input_metadata(results[i].toTensor());
    return taps[i];
  };
  for (uint32_t i = 0; i < count; ++i) {
    if (!wiring.results[i].is_differentiable) continue;
    autograd::impl::set_gradient_edge(
        results[i].toTensor(),
        is_alone ? autograd::Edge(node, i) : autograd::Edge(tap_of(tap_of, i), 0));
  }
}

/// The view that `like` is, with autograd's knowledge.
at::Tensor view_of(const at::Tensor& base, const at::Tensor& like, bool is_detached) {
  at::Tensor source = is_detached ? base.detach() : base;
  if (source.sizes() == like.sizes() && source.strides() == like.strides() &&
      source.storage_offset() == like.storage_offset())
    return source;
  // The gradient of as_strided is a new tensor, where those of a reshape and a transpose are views.
  if (source.is_contiguous() && like.is_non_overlapping_and_dense() &&
      source.numel() == like.numel() && source.storage_offset() == like.storage_offset()) {
    const Dims order = Layout{like.sizes().vec(), like.strides().vec()}.order();
    Dims sizes(order.size());
    Dims back(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
      sizes[i] = like.size(order[i]);
      back[order[i]] = static_cast<int64_t>(i);
    }
    at::Tensor view = source.view(sizes);
    if (!std::ranges::is_sorted(order)) view = view.permute(back);
    if (view.strides() == like.strides()) return view;
  }
  return source.as_strided(like.sizes(), like.strides(), like.storage_offset());
}

}  // namespace

std::vector<c10::IValue> run_with_gradients(const std::shared_ptr<const Trainable>& trainable,
                                            std::vector<c10::IValue> inputs,
                                            std::shared_ptr<const Replay> replay,
                                            std::shared_ptr<Profile> profile) {
  Invocation invocation;
  invocation.start(trainable->forward());
  autograd::edge_list edges;
  for (const c10::IValue& input : inputs) {
    if (input.isTensor()) {
      invocation.add(input.toTensor());
    } else {
      invocation.add(input.isDouble() ? Number(input.toDouble()) : Number(input.toInt()));
    }
    const bool has_gradient = input.isTensor() && input.toTensor().requires_grad();
    edges.push_back(has_gradient ? autograd::impl::gradient_edge(input.toTensor())
                                 : autograd::Edge());
  }
  invocation.prepare(profile);
  invocation.run();

  const Wiring& wiring = trainable->wiring();
  const bool has_history =
      c10::GradMode::is_enabled() && std::ranges::any_of(edges, &autograd::Edge::is_valid);
  std::vector<c10::IValue> values = inputs;
  values.insert(values.end(), invocation.results().begin(), invocation.results().end());
  const auto results = std::span(values).subspan(inputs.size(), wiring.results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    // An op of torch's may have handed out a tensor that is saved as well.
    if (results[i].isTensor() && results[i].toTensor().use_count() > 2)
      results[i] = results[i].toTensor().detach();
  }
  NodePointer node;
  if (has_history) {
    node = make_node<Backward>(trainable, std::move(replay), std::move(profile), std::move(edges));
    attach(node, wiring, results);
    // A node runs on the stream of its first tangent on a device, and the results may have none.
    const auto elsewhere = std::ranges::find_if(
        inputs, [](const c10::IValue& x) { return x.isTensor() && !x.toTensor().is_cpu(); });
    if (elsewhere != inputs.end()) node->add_input_metadata(elsewhere->toTensor());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const int64_t written = wiring.results[i].written;
    if (written == Wiring::kNowhere) continue;
    if (has_history) values[written] = inputs[written].toTensor().detach().clone();
    inputs[written].toTensor().copy_(results[i].toTensor());
  }
  if (has_history) static_cast<Backward&>(*node).save(values, invocation.symbols());

  std::vector<c10::IValue> returned;
  for (size_t i = 0; i < results.size(); ++i) {
    const Wiring::Result& result = wiring.results[i];
    if (!result.is_returned) continue;
    if (result.base == Wiring::kNowhere) {
      returned.push_back(results[i]);
      continue;
    }
    const c10::IValue& base =
        result.base < std::ssize(inputs) ? inputs[result.base] : values[result.base];
    const bool is_written =
        std::ranges::count(wiring.results, result.base, &Wiring::Result::written) > 0;
    returned.emplace_back(
        is_written ? base.toTensor()
                   : view_of(base.toTensor(), results[i].toTensor(), result.is_detached));
  }
  return returned;
}

bool may_repeat_a_call_without_gradients() {
  return autograd::get_current_graph_task_id() != -1 && !at::SavedTensorDefaultHooks::get_hooks();
}

}  // namespace strop
