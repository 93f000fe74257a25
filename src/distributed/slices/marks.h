// Slices, and what is computed from them, carry a mark. Each op on a marked tensor goes to
// `guard_op`. The tensor's type stays as it is, and its `.data` has the same mark.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "base/layout.h"
#include "distributed/ranks/group.h"

namespace c10 {
class OperatorHandle;
}

namespace strop::distributed {

/// The parameter that a marked tensor comes from.
struct Origin {
  std::string name;
  Dims sizes;
  int64_t begin;
  std::weak_ptr<Group> group;
};

/// How every refusal ends.
std::string advice_on(const Origin& origin);

struct Formula;

struct Mark final : c10::BackendMeta {
  enum class Kind : uint8_t {
    none,   ///< It has been overwritten, as by an all-reduce.
    slice,  ///< Element for element as the parameter's slice, and of its shape.
    flat,   ///< Slices that have been flattened on purpose, and maybe joined.
    local,  ///< Anything else, such as a norm.
  };

  Kind kind = Kind::none;
  std::shared_ptr<const Origin> origin;
  int64_t whole_count = 0;                 ///< Of a slice or a flat.
  std::shared_ptr<const Formula> formula;  ///< Of a local one, if its whole value can be found.
  bool is_part = false;                    ///< A local one that is a view of some of a flat.
};

/// Null if it has none.
Mark* mark_of(const at::Tensor& tensor);
void set_mark(const at::Tensor& tensor, const Mark& mark);
/// If `other` has one.
inline void mark_as(const at::Tensor& tensor, const at::Tensor& other) {
  if (const Mark* mark = mark_of(other)) set_mark(tensor, *mark);
}
/// For a new tensor that may be a view of a marked one.
void clear_mark(const at::Tensor& tensor);

/// Torch keeps this key for libraries that stand before autograd and before decompositions.
inline constexpr c10::DispatchKey kMarkKey = c10::DispatchKey::DeferredInit;

/// Runs an op of which some operand is marked; in guard.cpp.
void guard_op(const c10::OperatorHandle& op, torch::jit::Stack& stack);
/// From inside `guard_op`, where no op is guarded.
void run_op(const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// Whether this thread's ops are guarded. An optimizer that has been checked needs no guard.
inline bool is_guarding() { return !c10::impl::tls_is_dispatch_key_excluded(kMarkKey); }
inline void set_guarding(bool on) { c10::impl::tls_set_dispatch_key_excluded(kMarkKey, !on); }

}  // namespace strop::distributed
