#include "distributed/slices/marks.h"

#include <torch/library.h>

#include "distributed/internals.h"

namespace strop::distributed {
namespace {

/// Torch has no way to add a key to a tensor that exists.
struct KeyAccess : c10::TensorImpl {
  static c10::DispatchKeySet& of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->*(&KeyAccess::key_set_);
  }
};

void on_marked_operand(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops(kMarkKey);
  const bool is_unobserved = c10::impl::tls_is_dispatch_keyset_excluded(c10::python_ks);
  const bool is_derivative = current_pass::id() >= 0 && !c10::GradMode::is_enabled();
  if (is_unobserved || is_derivative) return run_op(op, *stack);
  guard_op(op, *stack);
}

void register_guard() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* made = new torch::Library(torch::Library::IMPL, "_", kMarkKey, __FILE__, __LINE__);
    made->fallback(torch::CppFunction::makeFromBoxedFunction<&on_marked_operand>());
    return made;
  }();
}

}  // namespace

std::string advice_on(const Origin& origin) {
  return str("'", origin.name,
             "' is sharded, and outside its unit's calls this rank has only a slice of ",
             "it. To read, copy or initialise it, do so inside `with strop.gathered(model):`. To "
             "train on ",
             "it, use it in its unit's forward, or in a method given to model.mark_forward_method");
}

// A view that no guard has seen has the key alone.
Mark* mark_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kMarkKey)) return nullptr;
  auto* mark = dynamic_cast<Mark*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return mark != nullptr && mark->kind != Mark::Kind::none ? mark : nullptr;
}

void set_mark(const at::Tensor& tensor, const Mark& mark) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  // Some devices keep facts of their own in that place.
  if (impl.get_backend_meta() != nullptr && dynamic_cast<Mark*>(impl.get_backend_meta()) == nullptr)
    return;
  register_guard();
  impl.set_backend_meta(c10::make_intrusive<Mark>(mark));
  KeyAccess::of(tensor) = tensor.key_set().add(kMarkKey);
}

void clear_mark(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kMarkKey)) return;
  if (mark_of(tensor) != nullptr) tensor.unsafeGetTensorImpl()->set_backend_meta(nullptr);
  KeyAccess::of(tensor) = tensor.key_set().remove(kMarkKey);
}

void run_op(const c10::OperatorHandle& op, torch::jit::Stack& stack) { op.callBoxed(stack); }

}  // namespace strop::distributed
