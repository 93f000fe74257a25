// What a forked child needs so that it finds no lock held by a thread that it does not have.
#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "python/bindings.h"
#include "python/fork_gate.h"

namespace strop {
namespace {

namespace py = pybind11;

/// The C++ object behind an instance of a class that pybind11 has bound.
std::byte* native_object(py::handle instance) {
  return reinterpret_cast<py::detail::instance*>(instance.ptr())
      ->get_value_and_holder()
      .value_ptr<std::byte>();
}

/// Where, in the object, the one `std::mutex` lies that this thread holds. Torch's headers do not
/// have the class, so the mutex is told by its bytes, which name its owner.
std::optional<size_t> offset_of_held_mutex(py::handle instance) {
  const py::detail::type_info* type = py::detail::get_type_info(Py_TYPE(instance.ptr()));
  if (type == nullptr) return std::nullopt;
  std::mutex example;
  const std::scoped_lock held(example);
  const void* bytes = &example;
  std::vector<size_t> found;
  for (size_t at = 0; at + sizeof example <= type->type_size; at += alignof(std::mutex)) {
    if (std::memcmp(native_object(instance) + at, bytes, sizeof example) == 0) found.push_back(at);
  }
  return found.size() == 1 ? std::optional(found[0]) : std::nullopt;
}

/// Renews that mutex in each instance of the class in which it is locked, and gives those
/// instances. It is for a process with one thread.
std::vector<py::object> renew_mutexes(const py::type& type, size_t offset) {
  std::vector<py::object> renewed;
  for (const auto& [address, instance] : py::detail::get_internals().registered_instances) {
    const py::handle object(reinterpret_cast<PyObject*>(instance));
    if (!py::type::handle_of(object).is(type)) continue;
    auto* mutex = reinterpret_cast<std::mutex*>(native_object(object) + offset);
    if (mutex->try_lock()) {
      mutex->unlock();
    } else {
      std::construct_at(mutex);
      renewed.push_back(py::reinterpret_borrow<py::object>(object));
    }
  }
  return renewed;
}

}  // namespace

void bind_forks(py::module_& module) {
  module.def("close_fork_gate", &ForkGate::close, py::call_guard<py::gil_scoped_release>());
  module.def("open_fork_gate", &ForkGate::open);
  module.def("open_fork_gate_in_child", &ForkGate::open_in_child);
  module.def("offset_of_held_mutex", &offset_of_held_mutex);
  module.def("renew_mutexes", &renew_mutexes);
}

}  // namespace strop
