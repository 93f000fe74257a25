#include "distributed/data_parallel.h"

#include <ATen/ops/cat.h>

#include <map>

#include "aten/bytes.h"
#include "distributed/member.h"
#include "distributed/uneven/join.h"

namespace strop::distributed {

DataParallel::DataParallel(std::shared_ptr<Group> group, std::vector<Parameter> parameters)
    : group_(std::move(group)), parameters_(std::move(parameters)) {
  std::string lines;
  group_->together("setting up a model", [&] {
    std::map<const void*, const std::string*> owners;
    for (const auto& [name, tensor, compute] : parameters_) {
      require(tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
                  !tensor.unsafeGetTensorImpl()->is_python_dispatch(),
              "'", name, "' is not a plain dense tensor, so it cannot be spread over ranks");
      lines += strop::str("'", name, "' of ", tensor.scalar_type(), tensor.sizes(),
                          compute != tensor.scalar_type() ? strop::str(" as ", compute) : "",
                          tensor.requires_grad() ? "" : ", frozen", "\n");
      if (tensor.is_meta() || tensor.numel() == 0) continue;
      const auto [owner, is_new] = owners.emplace(tensor.const_data_ptr(), &name);
      require(is_new, "'", name, "' and '", *owner->second,
              "' are two parameters in the same memory; to tie them, make them the same object");
    }
  });
  group_->require_same("setting up a model", lines);
}

void DataParallel::share_buffers() {
  const std::scoped_lock lock(mutex_);
  if (!buffers || current_pass::id() >= 0) return;  // A checkpoint repeats calls.
  if (!std::exchange(are_buffers_due_, c10::GradMode::is_enabled() && sends)) return;
  const Group::Asking asking = ask({.kind = Request::Kind::buffers});
  exchange_buffers(false);
}

void DataParallel::exchange_buffers(bool is_idle) {
  const std::string what = "a call that broadcasts the buffers";
  std::map<c10::DeviceType, std::vector<at::Tensor>> by_device;
  for (const at::Tensor& buffer : buffers()) {
    if (buffer.layout() == c10::kStrided && !buffer.is_meta() && buffer.numel() > 0)
      by_device[buffer.device().type()].push_back(buffer);
  }
  int source = 0;
  if (is_joined()) {
    const std::vector<int64_t> idle = group_->tell(what, is_idle ? 1 : 0);
    source = static_cast<int>(std::ranges::find(idle, 0) - idle.begin());
  }
  const Unobserved unobserved;
  for (const auto& [device, alike] : by_device) {
    std::vector<at::Tensor> own;
    own.reserve(alike.size());
    for (const at::Tensor& buffer : alike) own.push_back(as_bytes(buffer.contiguous()));
    const at::Tensor all = at::cat(own);
    group_->broadcast(what, all, source);
    int64_t offset = 0;
    for (size_t i = 0; i < alike.size(); ++i) {
      const at::Tensor given = all.narrow(0, offset, own[i].numel());
      offset += given.numel();
      if (has_same_bytes(given, own[i])) continue;
      // Its version stays: a graph may have saved it, as batch norm's does.
      const c10::InferenceMode mode(alike[i].is_inference());
      alike[i].variable_data().copy_(
          given.clone().view(alike[i].scalar_type()).view(alike[i].sizes()));
    }
  }
}

Group::Asking DataParallel::ask(Request request) const {
  request.model = number_in_join_;
  return {*group_, is_joined() ? request : Request()};
}

void DataParallel::note_pass(bool is_shared, int early) {
  if (is_joined()) join_->begin_pass(number_in_join_, is_shared, early);
}

void DataParallel::note_pass_end() {
  if (is_joined()) join_->end_pass(number_in_join_);
}

void DataParallel::follow_pass(std::function<void()> finish, std::function<void()> abandon) {
  const auto run = [weak = weak_from_this()](const std::function<void()>& step) {
    const auto self = weak.lock();
    if (!self) return;
    const std::scoped_lock lock(self->mutex_);
    step();
  };
  const std::shared_ptr<bool> is_finished(new bool(false),
                                          [run, abandon = std::move(abandon)](const bool* flag) {
                                            const std::unique_ptr<const bool> owned(flag);
                                            if (!*flag) run(abandon);
                                          });
  current_pass::at_end([run, is_finished, finish = std::move(finish)] {
    run(finish);
    *is_finished = true;
  });
}

}  // namespace strop::distributed
