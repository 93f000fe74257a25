#include "aten/internals.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cstring>
#include <unordered_map>

#include "runtime/remapping.h"

namespace strop {
namespace {

namespace cow = c10::impl::cow;

/// There is one for each storage: a second marking would hide a write from the first.
struct Watcher {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the address from being reused.
  const void* mark = nullptr;
  uint64_t generation = 0;
  uint64_t alone_in = 0;  // The last generation in which nothing else was seen to hold it.
  const void* unmovable = nullptr;  // Memory that was found not to be a file's.
  c10::DataPtr retired;             // Another thread may still be reading it.
  std::weak_ptr<const Remapping> remapping;
};

Watcher& watcher_of(const c10::Storage& storage) {
  // Never destroyed: freeing what it holds may need an interpreter that has already gone.
  static auto& watchers = *new std::unordered_map<const c10::StorageImpl*, Watcher>();
  static size_t sweep_at = 64;
  const auto found = watchers.find(storage.unsafeGetStorageImpl());
  if (found != watchers.end()) return found->second;
  if (watchers.size() >= sweep_at) {
    std::erase_if(watchers, [](const auto& entry) { return entry.second.storage.expired(); });
    sweep_at = 2 * watchers.size() + 64;
  }
  return watchers.emplace(storage.unsafeGetStorageImpl(), Watcher{storage.getWeakStorageImpl()})
      .first->second;
}

/// Memory that numpy or a buffer lent to torch; its owner may write to it.
bool is_borrowed(const c10::DataPtr& memory) {
  static const c10::DeleterFnPtr kBorrowed = c10::InefficientStdFunctionContext::makeDataPtr(
                                                 nullptr, [](void*) {}, c10::kCPU)
                                                 .get_deleter();
  return memory.get_deleter() == kBorrowed;
}

/// The same bytes, which only this pointer reaches.
c10::DataPtr own_memory_like(const c10::StorageImpl& storage) {
  const std::span bytes(static_cast<const std::byte*>(storage.data()), storage.nbytes());
  if (bytes.size() >= kLeastLeftInFile) {
    if (std::byte* data = Remapping::map(bytes)) return {data, data, &Remapping::unmap, c10::kCPU};
  }
  c10::DataPtr copy = c10::GetCPUAllocator()->allocate(bytes.size());
  std::memcpy(copy.get(), bytes.data(), bytes.size());
  return copy;
}

}  // namespace

const char* thread_needs_eager() {
  using c10::DispatchKey;
  const c10::DispatchKeySet active = c10::impl::tls_local_dispatch_key_set().included_;
  if (active.has(DispatchKey::Tracer)) return "torch.jit is tracing";
  if (active.has(DispatchKey::FuncTorchDynamicLayerFrontMode))
    return "a torch.func transform is active";
  if (c10::impl::TorchDispatchModeTLS::stack_len() > 0 || active.has(DispatchKey::PreDispatch) ||
      active.has(DispatchKey::Functionalize)) {
    return "a dispatch mode is active";
  }
  return nullptr;
}

bool is_plain_cpu_tensor(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain({DispatchKey::CPU, DispatchKey::ADInplaceOrView,
                                        DispatchKey::AutogradCPU, DispatchKey::AutocastCPU});
  return kPlain.isSupersetOf(tensor.key_set()) && tensor.is_cpu() &&
         (tensor.storage().data() != nullptr || tensor.numel() == 0);
}

void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

c10::Storage copy_on_write(const c10::Storage& storage) {
  return cow::lazy_clone_storage(*storage.unsafeGetStorageImpl());
}

bool is_copy_on_write(const c10::Storage& storage) {
  return cow::is_cow_data_ptr(storage.data_ptr());
}

void own_mapped_memory(const at::Tensor& parameter) {
  c10::StorageImpl& storage = *parameter.storage().unsafeGetStorageImpl();
  if (storage.resizable() || cow::has_simple_data_ptr(storage) || is_borrowed(storage.data_ptr()))
    return;
  Watcher& watcher = watcher_of(parameter.storage());
  if (watcher.unmovable == storage.data()) return;
  if (!is_mapped_from_file(storage.data())) {
    watcher.unmovable = storage.data();
    return;
  }
  watcher.retired = storage.set_data_ptr(own_memory_like(storage));
  storage.set_allocator(c10::GetCPUAllocator());
  storage.set_resizable(true);
}

uint64_t watch(const at::Tensor& parameter) {
  static uint64_t generations = 0;
  own_mapped_memory(parameter);
  c10::StorageImpl& storage = *parameter.storage().unsafeGetStorageImpl();
  // Exporting to numpy makes a storage unresizable for good.
  if (!storage.resizable()) return 0;
  Watcher& watcher = watcher_of(parameter.storage());
  const bool marked = cow::is_cow_data_ptr(storage.data_ptr());
  if (!marked || storage.data_ptr().get_context() != watcher.mark) {
    if (!marked && (!cow::has_simple_data_ptr(storage) || !cow::lazy_clone_storage(storage)))
      return 0;
    watcher.mark = storage.data_ptr().get_context();
    watcher.generation = ++generations;
    watcher.remapping = Remapping::at(storage.data());
  }
  if (const auto remapping = watcher.remapping.lock(); remapping && remapping->file_has_changed())
    return 0;
  const uint64_t version = version_of(parameter);
  return watcher.generation << 20U | (version & 0xfffffU);
}

bool may_be_lent(const at::Tensor& parameter) {
  Watcher& watcher = watcher_of(parameter.storage());
  const bool has_object =
      parameter.storage().unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  if (parameter.use_count() == 1 && parameter.storage().use_count() <= (has_object ? 3U : 2U))
    watcher.alone_in = watcher.generation;
  return watcher.alone_in != watcher.generation;
}

void unwatch(const at::Tensor& parameter) {
  if (is_plain_cpu_tensor(parameter) && cow::is_cow_data_ptr(parameter.storage().data_ptr())) {
    parameter.storage().mutable_data();
  }
}

}  // namespace strop
