#include "distributed/internals.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/engine.h>

#include "aten/nodes.h"
#include "aten/result_memory.h"

namespace strop::distributed {
namespace {

namespace autograd = torch::autograd;
using autograd::Node;
using Tensors = std::vector<at::Tensor>;

constexpr uint64_t kLeaf = UINT64_MAX;  // Such nodes run as soon as they can.

template <class Pointer>
void set_accumulator(const at::Tensor& parameter, const Pointer& node) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    autograd::impl::set_grad_accumulator(parameter, node);
  } else {
    autograd::impl::set_grad_accumulator(parameter, c10::weak_intrusive_ptr(node));
  }
}

/// Older versions of torch cannot lift the ban, so there a view without memory is a null pointer.
template <class Storage>
void ban_access(Storage& storage, bool is_banned) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (!is_banned) return storage.clear_data_ptr_access_error_msg_();
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
        "this is a view of a sharded parameter, and has outlived its unit's call; clone it there");
  }
}

Moment moment_of(const Node& node) { return {node.thread_id(), node.sequence_nr()}; }

struct Announcement final : autograd::FunctionPreHook {
  Announcement(std::weak_ptr<Listener> listener, Moment moment, bool insists)
      : listener(std::move(listener)), moment(moment), insists(insists) {}

  Tensors operator()(const Tensors& gradients) override {
    if (const auto alive = listener.lock()) alive->before_node(moment, insists);
    return gradients;
  }

  std::weak_ptr<Listener> listener;
  Moment moment;
  bool insists;
};

/// Under `create_graph`, a later pass may enter the model by the nodes that this one has made.
struct Relay final : autograd::FunctionPostHook {
  explicit Relay(std::weak_ptr<Listener> listener) : listener(std::move(listener)) {}

  Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
    for (const at::Tensor& output : outputs) {
      if (output.defined()) listen(output, listener, false);
    }
    return outputs;
  }

  std::weak_ptr<Listener> listener;
};

void announce(Node& node, const std::weak_ptr<Listener>& listener, bool insists) {
  for (const auto& hook : node.pre_hooks()) {
    auto* old = dynamic_cast<Announcement*>(hook.get());
    if (old == nullptr || old->listener.lock() != listener.lock()) continue;
    old->insists = old->insists || insists;
    return;
  }
  // The engine is walking the running node's hooks.
  if (&node == autograd::get_current_node().get()) return;
  node.add_pre_hook(std::make_unique<Announcement>(listener, moment_of(node), insists));
  node.add_post_hook(std::make_unique<Relay>(listener));
}

const autograd::GraphTask::ExecInfo* plan_for(Node* node) {
  const auto& plan = *autograd::get_current_graph_task_exec_info();
  const auto found = plan.find(node);
  return found == plan.end() ? nullptr : &found->second;
}

bool is_needed(Node* node) {
  if (!current_pass::is_selective()) return true;
  const auto* plan = plan_for(node);
  return plan != nullptr && plan->needed_;
}

/// The engine does not list a pass's only root.
std::vector<Node*> inner_nodes() {
  const auto& listed = *autograd::get_current_graph_task_nodes_in_graph();
  std::vector<Node*> nodes(listed.begin(), listed.end());
  if (const auto running = autograd::get_current_node()) nodes.push_back(running.get());
  std::erase_if(nodes, [](Node* node) { return node->sequence_nr() == kLeaf || !is_needed(node); });
  return nodes;
}

class Taking final : public Node {
 public:
  Taking(at::Tensor parameter, Sink::Take take, autograd::edge_list edges)
      : Node(kLeaf, std::move(edges)), parameter_(std::move(parameter)), take_(std::move(take)) {}

  std::string name() const override { return "StropShardedGradient"; }

 private:
  Tensors apply(Tensors&& given) override {
    for (size_t i = 0; given[0].defined() && i < autograd::impl::hooks(parameter_).size(); ++i)
      given = (*autograd::impl::hooks(parameter_)[i])(given);
    if (given[0].defined()) take_(given[0]);
    return Tensors(num_outputs());
  }

  at::Tensor parameter_;
  Sink::Take take_;
};

struct Afterwards final : autograd::FunctionPostHook {
  explicit Afterwards(std::weak_ptr<std::function<void()>> call) : call(std::move(call)) {}

  Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
    if (const auto alive = call.lock()) (*alive)();
    return outputs;
  }

  std::weak_ptr<std::function<void()>> call;
};

}  // namespace

void show(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(data.getIntrusivePtr());
}

void shift_version(const at::Tensor& tensor, int64_t by) {
  c10::VariableVersion version = tensor.unsafeGetTensorImpl()->version_counter();
  if (version.enabled()) version.set_version(static_cast<uint32_t>(version.current_version() + by));
}

Refillable::Refillable(int64_t count, c10::ScalarType dtype, c10::Device device)
    : tensor_(device.is_cpu() ? empty_result({count}, dtype)
                              : at::empty({count}, at::dtype(dtype).device(device))),
      allocator_(tensor_.storage().allocator()) {
  // So the engine never takes it for memory that it can watch for writes.
  tensor_.storage().unsafeGetStorageImpl()->set_resizable(false);
}

void Refillable::take_memory() {
  if (has_memory_) return;
  const c10::DeviceGuard guard(tensor_.device());
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(allocator_->allocate(storage.nbytes()));
  ban_access(storage, false);
  has_memory_ = true;
}

void Refillable::release_memory() {
  if (!std::exchange(has_memory_, false)) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({nullptr, tensor_.device()});
  ban_access(storage, true);
}

Moment Moment::now() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

void listen(const at::Tensor& tensor, const std::weak_ptr<Listener>& listener, bool insists) {
  if (!tensor.requires_grad() || !tensor.grad_fn()) return;
  announce(*tensor.grad_fn(), listener, insists);
  // A write to a view takes the view's own node out of the graph.
  if (tensor.is_view() && tensor._base().grad_fn())
    announce(*tensor._base().grad_fn(), listener, insists);
}

int current_pass::id() { return autograd::get_current_graph_task_id(); }

bool current_pass::is_selective() { return !autograd::get_current_graph_task_exec_info()->empty(); }

std::vector<Moment> current_pass::moments() {
  std::vector<Moment> moments;
  for (const Node* node : inner_nodes()) moments.push_back(moment_of(*node));
  return moments;
}

void current_pass::listen_to_all(const std::weak_ptr<Listener>& listener) {
  for (Node* node : inner_nodes()) announce(*node, listener, false);
}

void current_pass::at_end(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

struct Sink::Held {
  NodePointer node;
  std::shared_ptr<std::function<void()>> after;
};

Sink Sink::of(const at::Tensor& parameter, std::function<void()> after) {
  Sink sink;
  sink.held_ = std::make_shared<Held>(autograd::impl::grad_accumulator(parameter),
                                      std::make_shared<std::function<void()>>(std::move(after)));
  sink.held_->node->add_post_hook(std::make_unique<Afterwards>(sink.held_->after));
  return sink;
}

Sink::Sink(const at::Tensor& parameter, const at::Tensor& like, Take take, const Sink* next) {
  autograd::edge_list edges;
  if (next != nullptr) edges.emplace_back(next->held_->node, 0);
  held_ = std::make_shared<Held>(make_node<Taking>(parameter, std::move(take), std::move(edges)));
  held_->node->add_input_metadata(like);
}

void Sink::install(const at::Tensor& parameter) const {
  // A node runs on the stream on which it got its metadata, and gradients are sent on the call's.
  if (!parameter.is_cpu() && current_pass::id() < 0) {
    held_->node->clear_input_metadata();
    held_->node->add_input_metadata(parameter);
  }
  set_accumulator(parameter, held_->node);
}

bool Sink::is_installed(const at::Tensor& parameter) const {
  return held_ && autograd::impl::try_get_grad_accumulator(parameter) == held_->node;
}

bool Sink::will_run() const {
  if (!held_) return false;
  Node* node = held_->node.get();
  return (autograd::get_current_graph_task_nodes_in_graph()->contains(node) ||
          node == autograd::get_current_node().get()) &&
         is_needed(node);
}

bool Sink::is_captured() const {
  const auto* plan = plan_for(held_->node.get());
  return plan != nullptr && plan->captures_ != nullptr;
}

void run_post_accumulate_hooks(const at::Tensor& parameter) {
  if (const auto& hooks = autograd::impl::post_acc_grad_hooks(parameter)) (*hooks)(parameter);
}

}  // namespace strop::distributed
