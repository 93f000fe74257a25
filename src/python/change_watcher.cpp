// Tells, in a few microseconds, that none of a set of Python objects has changed.
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "python/bindings.h"
#include "python/tensor_objects.h"

namespace strop {
namespace {

namespace py = pybind11;

#if PY_VERSION_HEX >= 0x030C0000
// Dictionaries no longer count their versions, but tell a watcher of each write.
using Writes = std::shared_ptr<uint64_t>;

/// Never destroyed, because dictionaries are still freed while the process exits.
auto& watched_dicts() {
  static auto* dicts = new std::unordered_map<const PyObject*, std::vector<Writes::weak_type>>;
  return *dicts;
}

int on_write(PyDict_WatchEvent, PyObject* dict, PyObject*, PyObject*) {
  if (const auto watched = watched_dicts().extract(dict)) {
    for (const auto& each : watched.mapped()) {
      if (const Writes writes = each.lock()) ++*writes;
    }
  }
  return 0;
}

/// From Python 3.13, attributes may lie inside their object, where a write tells no watcher.
/// Popping an item moves them all into the dictionary for good.
bool take_in_attributes(PyObject* object) {
  const auto is_apart = [&] {
    return reinterpret_cast<PyDictObject*>(object)->ma_values != nullptr;
  };
  if (PY_VERSION_HEX < 0x030D0000 || !is_apart()) return true;
  const auto dict = py::reinterpret_borrow<py::dict>(object);
  const bool was_empty = dict.empty();
  if (was_empty) dict[""] = py::none();
  const py::tuple last = dict.attr("popitem")();
  if (!was_empty) dict[last[0]] = last[1];
  return !is_apart();
}

/// Counts the next write to `dict`, or its end.
void count_next_write(PyObject* dict, const Writes& writes) {
  static const int watcher = PyDict_AddWatcher(on_write);  // An interpreter has only a few.
  if (watcher < 0 || !take_in_attributes(dict) || PyDict_Watch(watcher, dict) < 0) {
    PyErr_Clear();
    ++*writes;
    return;
  }
  auto& counts = watched_dicts()[dict];
  std::erase_if(counts, [](const auto& each) { return each.expired(); });
  counts.emplace_back(writes);
}
#endif

/// A list of machine words, each with the value that it had.
///
/// It owns nothing. Objects must be added after whatever holds them, so that by the time a word is
/// read, the earlier ones have shown that its object is still alive.
class ChangeWatcher {
 public:
  ChangeWatcher() { note(*writes_); }

  /// Notes the object's class, and what its attributes, items, code or contents are. Returns the
  /// objects that the caller must keep alive, so that no other can take their address.
  py::list add(py::handle handle) {
    PyObject* object = handle.ptr();
    py::list pinned;
    if (!seen_.insert(object).second) return pinned;
    const auto pin = [&](auto& field) {
      note(field);
      if (field != nullptr) pinned.append(py::handle(reinterpret_cast<PyObject*>(field)));
    };
    if (PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HEAPTYPE) != 0 || PyModule_Check(object))
      pin(object->ob_type);
    if (const at::Tensor* tensor = tensor_in(object)) {
      tensors_.emplace_back(tensor, facts_of(*tensor));
      return pinned;
    }
    if (PyFunction_Check(object)) {
      auto* function = reinterpret_cast<PyFunctionObject*>(object);
      pin(function->func_code);
      pin(function->func_defaults);
      pin(function->func_kwdefaults);
    }
    if (PyCell_Check(object)) pin(reinterpret_cast<PyCellObject*>(object)->ob_ref);
    if (PyDict_Check(object)) note_version(object);
    if (PyType_Check(object)) {
      pin(reinterpret_cast<PyTypeObject*>(object)->tp_mro);
      note_version(reinterpret_cast<PyTypeObject*>(object)->tp_dict);
    } else if (PyObject** attributes =
                   PyDict_Check(object) ? nullptr : _PyObject_GetDictPtr(object)) {
      note(*attributes);
      if (*attributes != nullptr && seen_.insert(*attributes).second) note_version(*attributes);
    }
    return pinned;
  }

  /// Each must be held by something that has been added.
  void remember(const py::list& objects) {
    for (const py::handle object : objects) remembered_.push_back(object.ptr());
  }

  /// Those objects, if nothing has changed; otherwise None.
  py::object recall() const {
    py::tuple objects(remembered_.size());  // First, because allocating may run finalisers.
    if (!holds()) return py::none();
    for (size_t i = 0; i < remembered_.size(); ++i)
      PyTuple_SET_ITEM(objects.ptr(), static_cast<Py_ssize_t>(i), Py_NewRef(remembered_[i]));
    return objects;
  }

 private:
  bool holds() const {
    for (const auto& [address, expected] : words_) {
      uint64_t word = 0;
      std::memcpy(&word, address, sizeof(word));
      if (word != expected) return false;
    }
    // A large model's last call has pushed all these out of the caches. Asked for one by one, they
    // would wait for each other.
    for (const auto& each : tensors_) {
      const auto* fields = reinterpret_cast<const char*>(each.first->unsafeGetTensorImpl());
      for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) __builtin_prefetch(fields + at);
    }
    for (const auto& each : tensors_) {
      const c10::TensorImpl& tensor = *each.first->unsafeGetTensorImpl();
      __builtin_prefetch(tensor.autograd_meta());
      __builtin_prefetch(tensor.unsafe_storage().unsafeGetStorageImpl(), 1);
    }
    return keys_ == thread_keys() && std::ranges::all_of(tensors_, [](const auto& each) {
             return is_unchanged(*each.first, each.second);
           });
  }

  struct TensorFacts {
    c10::DispatchKeySet keys;
    caffe2::TypeMeta dtype;
    c10::Device device;
    bool requires_grad;
    c10::DimVector sizes;
    c10::DimVector strides;
  };

  static TensorFacts facts_of(const at::Tensor& t) {
    return {t.key_set(),
            t.dtype(),
            t.device(),
            t.requires_grad(),
            c10::DimVector(t.sizes()),
            c10::DimVector(t.strides())};
  }

  static bool is_unchanged(const at::Tensor& t, const TensorFacts& was) {
    return t.key_set() == was.keys && t.dtype() == was.dtype && t.device() == was.device &&
           t.requires_grad() == was.requires_grad && t.sizes().equals(was.sizes) &&
           t.strides().equals(was.strides);
  }

  /// These decide how a tensor's own keys are read.
  static std::pair<c10::DispatchKeySet, c10::DispatchKeySet> thread_keys() {
    const auto keys = c10::impl::tls_local_dispatch_key_set();
    return {keys.included_, keys.excluded_};
  }

  template <class Word>
  void note(const Word& field) {
    static_assert(sizeof(field) == sizeof(uint64_t));  // NOLINT(*-sizeof-expression)
    auto& [address, value] = words_.emplace_back(static_cast<const void*>(&field), 0);
    std::memcpy(&value, address, sizeof(value));
  }

  void note_version(PyObject* dict) {
    if (dict == nullptr) return;
#if PY_VERSION_HEX >= 0x030C0000
    count_next_write(dict, writes_);
#else
    note(reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
#endif
  }

  std::shared_ptr<uint64_t> writes_ = std::make_shared<uint64_t>(0);
  std::vector<std::pair<const void*, uint64_t>> words_;
  std::vector<std::pair<const at::Tensor*, TensorFacts>> tensors_;
  std::pair<c10::DispatchKeySet, c10::DispatchKeySet> keys_ = thread_keys();
  std::unordered_set<const PyObject*> seen_;
  std::vector<PyObject*> remembered_;
};

}  // namespace

void bind_change_watcher(py::module_& module) {
  py::class_<ChangeWatcher>(module, "ChangeWatcher")
      .def(py::init<>())
      .def("add", &ChangeWatcher::add)
      .def("remember", &ChangeWatcher::remember)
      .def("recall", &ChangeWatcher::recall);
}

}  // namespace strop
