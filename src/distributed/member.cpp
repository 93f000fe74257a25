#include "distributed/member.h"

#include "aten/bytes.h"
#include "aten/internals.h"
#include "distributed/slices/marks.h"

namespace strop::distributed {
namespace {

/// Autograd saves the parameter itself, whatever it shows. With a version of its own for the
/// gathered buffer, a backward pass that goes unseen raises, and never computes with a slice.
constexpr int64_t kGatheredVersions = 1 << 30;

}  // namespace

Member::Member(const Parameter& parameter, int64_t offset, int rank, const at::Tensor& shard,
               const at::Tensor& gathered)
    : name_(parameter.name),
      tensor_(parameter.tensor),
      sizes_(tensor_.sizes().vec()),
      offset_(offset),
      part_(shard.numel()),
      whole_(gathered.narrow(0, offset, tensor_.numel()).view(sizes_)) {
  own_ = range_of(rank);
  Dims shape(std::max<size_t>(sizes_.size(), 1), 1);
  shape.back() = own_.count;
  slice_ = shard.narrow(0, own_.count > 0 ? offset + own_.begin - rank * part_ : 0, own_.count)
               .view(shape);
}

Range Member::range_of(int rank) const {
  const auto edge = [&](int k) { return std::clamp<int64_t>(k * part_ - offset_, 0, count()); };
  return {edge(rank), edge(rank + 1) - edge(rank)};
}

void Member::adopt(const std::weak_ptr<DataParallel>& owner, const Sink::Take& take) {
  // A term such as a penalty, computed from the slices, is this rank's alone and not averaged.
  slice_sink_ = Sink(tensor_, slice_, [this, owner](const at::Tensor& given) {
    const auto alive = owner.lock();
    if (!alive) return;
    const Unobserved unobserved;
    drop_if_cleared();
    const bool held = holds_back();
    add_gradient(
        (given.is_sparse() ? given.to_dense() : given).clone(c10::MemoryFormat::Contiguous));
    if (held) hold_back();
    if (!alive->is_in_pass()) run_hooks_if_added();
  });
  whole_sink_ = Sink(tensor_, whole_, take, &slice_sink_);
  pinned_sink_ = Sink(
      tensor_, slice_.new_empty({}).expand(sizes_),
      [name = name_](const at::Tensor&) {
        fail("a model cannot train on what it computes inside strop.gathered: the gradient of '",
             name, "' would be lost");
      },
      &slice_sink_);
  at::Tensor& old = tensor_.mutable_grad();
  if (old.defined())
    old = own_.of(old.to_dense().contiguous()).view(slice_.sizes()).to(slice_.device()).clone();
  show(tensor_, slice_);
  shift_version(tensor_, 1);
  slice_sink_.install(tensor_);
}

void Member::absorb() {
  if (face_ != Face::slice) return;
  require(tensor_.dtype() == slice_.dtype() && tensor_.device() == slice_.device(), "'", name_,
          "' has become ", tensor_.scalar_type(), " on ", tensor_.device(),
          "; cast and move a model before it is sharded");
  require(tensor_.sizes() == slice_.sizes(), "'", name_, "' has been given the shape ",
          tensor_.sizes(), ", but shows a slice of ", slice_.sizes(),
          "; set whole values inside strop.gathered");
  const Mark* given = mark_of(tensor_);
  require(given == nullptr || given->kind != Mark::Kind::slice || own_.count == 0 ||
              given->origin->begin == own_.begin,
          "'", name_, "' has been given another part of a sharded parameter than its own; ",
          "copy or tie parameters inside strop.gathered");
  if (!tensor_.is_set_to(slice_)) slice_.copy_(tensor_.clone());
  show(tensor_, slice_);
}

void Member::turn() {
  const Face next = pins_ > 0 ? Face::pinned : is_in_use_ ? Face::gathered : Face::slice;
  if (next == face_) return;
  if (face_ == Face::gathered || next == Face::gathered) {
    shift_version(tensor_, next == Face::gathered ? kGatheredVersions : -kGatheredVersions);
    std::swap(tensor_.mutable_grad(), hidden_gradient_);  // Dynamo checks its shape.
  }
  face_ = next;
  show(tensor_, next == Face::slice ? slice_ : next == Face::gathered ? whole_ : pinned_);
  (next == Face::slice      ? slice_sink_
   : next == Face::gathered ? whole_sink_
                            : pinned_sink_)
      .install(tensor_);
}

void Member::set_in_use(bool is_in_use) {
  is_in_use_ = is_in_use;
  turn();
}

// No version tells of a write through `.data`. Copying back costs what comparing would.
void Member::keep_writes() {
  if (face_ != Face::gathered || own_.count == 0 || tensor_.sizes() != whole_.sizes()) return;
  const at::Tensor own = slice_.view(-1);
  const at::Tensor shown = own_.of(tensor_.detach().contiguous());
  if (shown.dtype() == own.dtype()) {
    own.copy_(shown);
  } else if (const at::Tensor rounded = own.to(shown.dtype()); !has_same_bytes(shown, rounded)) {
    // The elements that were not written to keep their precision.
    own.copy_(own.where(shown.eq(rounded), shown.to(own.dtype())));
  }
}

void Member::pin(const at::Tensor& whole) {
  if (pins_++ == 0) pinned_ = whole;
  turn();
}

void Member::unpin() {
  --pins_;
  turn();
  if (pins_ == 0) pinned_.reset();
}

at::Tensor Member::pinned() const {
  require(tensor_.sizes() == whole_.sizes(), "'", name_, "' has been given the shape ",
          tensor_.sizes(), "; to change shapes, gather the whole model");
  return tensor_.detach().to(slice_.options()).contiguous();
}

at::Tensor& Member::gradient() {
  return face_ == Face::gathered ? hidden_gradient_ : tensor_.mutable_grad();
}

void Member::add_unsent(const at::Tensor& gradient) {
  if (gradient.is_sparse()) return add_unsent(gradient.to_dense());
  if (unsent_.defined()) {
    unsent_ = unsent_.to(slice_.scalar_type()).add_(gradient);
    return;
  }
  // It may be an activation's gradient as well, or a hook may have kept it.
  const bool is_shared = gradient.use_count() > 1 ||
                         gradient.storage().use_count() > (gradient.is_view() ? 2U : 1U) ||
                         (gradient.is_view() && gradient._base().use_count() > 1);
  unsent_ = gradient.detach().resolve_conj().resolve_neg();
  unsent_ = is_shared ? unsent_.clone(c10::MemoryFormat::Contiguous) : unsent_.contiguous();
}

at::Tensor Member::take_unsent() { return std::exchange(unsent_, {}); }

void Member::add_gradient(const at::Tensor& slice) {
  at::Tensor& total = gradient();
  total = total.defined() ? total.add_(slice) : slice;
  mark_as(total, slice_);
  was_added_ = true;
}

void Member::run_hooks_if_added() {
  if (std::exchange(was_added_, false)) run_post_accumulate_hooks(tensor_);
}

void Member::hold_back() {
  at::Tensor& total = gradient();
  if (!total.defined()) total = slice_.new_zeros(slice_.sizes());
  // A negative zero tells `zero_` from arithmetic, such as clipping, on a gradient of zeros.
  if (total.numel() > 0) {
    const at::Tensor first = total.detach().as_strided({1}, {1});
    first.masked_fill_(first.eq(0), -0.0);
  }
  token_ = total;
  token_version_ = version_of(total);
}

void Member::drop_if_cleared() {
  if (!token_.defined()) return;
  if (token_.is_same(gradient())) {
    if (version_of(token_) == token_version_) return;
    require(has_same_bytes(token_.contiguous(), token_.new_zeros(token_.sizes())),
            "the gradient of '", name_,
            "' was changed while no_backward_sync held back a part of it; clip or scale it after "
            "the last backward of a step");
  }
  token_.reset();
  unsent_.reset();
}

}  // namespace strop::distributed
