// The slices of sharded parameters: their guard, and tensors that are sliced as they are.
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/sharded/shards.h"
#include "distributed/slices/marks.h"
#include "distributed/slices/wholes.h"
#include "python/bindings.h"

namespace strop {
namespace {

/// Torch checks an index against the slice's shape, and drops a range that covers it, before any op
/// runs. So the guard also stands in the slots for `x[key]` and `x[key] = value`.
class Indexing {
 public:
  static void guard(const pybind11::type& kind) {
    PyMappingMethods& slots = *reinterpret_cast<PyTypeObject*>(kind.ptr())->tp_as_mapping;
    if (original.mp_subscript == nullptr) original = slots;
    if (slots.mp_subscript == original.mp_subscript) slots.mp_subscript = get;
    if (slots.mp_ass_subscript == original.mp_ass_subscript) slots.mp_ass_subscript = set;
  }

 private:
  static const distributed::Mark* slice_mark(PyObject* object) {
    if (!THPVariable_Check(object)) return nullptr;
    const distributed::Mark* mark = distributed::mark_of(THPVariable_Unpack(object));
    const bool is_slice = mark != nullptr && mark->kind == distributed::Mark::Kind::slice;
    return is_slice && distributed::is_guarding() ? mark : nullptr;
  }

  static bool means_all(PyObject* key) {
    if (!PySlice_Check(key)) return key == Py_Ellipsis;
    const auto& range = *reinterpret_cast<PySliceObject*>(key);
    return range.start == Py_None && range.stop == Py_None && range.step == Py_None;
  }

  /// If so, it has set Python's error.
  static bool refuses(PyObject* self, PyObject* key) {
    const distributed::Mark* mark = slice_mark(self);
    if (mark == nullptr || means_all(key) || slice_mark(key) != nullptr) return false;
    const std::string text = "an index would be one into a slice: " + advice_on(*mark->origin);
    PyErr_SetString(PyExc_RuntimeError, text.c_str());
    return true;
  }

  static PyObject* get(PyObject* self, PyObject* key) {
    return refuses(self, key) ? nullptr : original.mp_subscript(self, key);
  }

  static int set(PyObject* self, PyObject* key, PyObject* value) {
    if (refuses(self, key)) return -1;
    if (slice_mark(self) == nullptr || !means_all(key) || value == nullptr ||
        !THPVariable_Check(value))
      return original.mp_ass_subscript(self, key, value);
    PyObject* result = PyObject_CallMethod(self, "copy_", "O", value);  // It may be a whole one.
    Py_XDECREF(result);
    return result == nullptr ? -1 : 0;
  }

  static inline PyMappingMethods original{};
};

}  // namespace

void bind_slices(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace distributed;
  using Released = py::call_guard<py::gil_scoped_release>;

  module.def(
      "guard_slice", [](const Shards& shards, int parameter, const std::shared_ptr<Group>& group) {
        const Member& member = shards.member(parameter);
        Mark mark;
        mark.kind = Mark::Kind::slice;
        mark.origin =
            std::make_shared<Origin>(member.name(), member.sizes(), member.own().begin, group);
        mark.whole_count = member.count();
        set_mark(member.slice(), mark);
      });
  module.def("sliced_from", [](const at::Tensor& tensor) -> std::optional<std::string> {
    const Mark* mark = is_guarding() ? mark_of(tensor) : nullptr;
    return mark != nullptr ? std::optional(mark->origin->name) : std::nullopt;
  });
  module.def("extent_of", [](const at::Tensor& tensor) -> std::optional<std::pair<Dims, int64_t>> {
    const Mark* mark = mark_of(tensor);
    if (mark == nullptr || mark->kind != Mark::Kind::slice) return std::nullopt;
    return std::pair(mark->origin->sizes, mark->origin->begin);
  });
  module.def("guard_indexing", &Indexing::guard);
  module.def("is_guarding", &is_guarding);
  module.def("set_guarding", &set_guarding);
  module.def("shows_slices", [](const Shards& shards, const std::vector<int>& parameters) {
    return std::ranges::any_of(parameters, [&](int i) { return shards.member(i).shows_slice(); });
  });
  module.def("is_joined", [](const Shards& shards) { return shards.is_joined(); });
  module.def("is_pinned", [](const Shards& shards, int parameter) {
    return shards.member(parameter).is_pinned();
  });

  py::class_<Portion>(module, "Portion").def(py::init<at::Tensor, int64_t, Dims, int>());
  module.def("gather_wholes", &gather_wholes, Released());
  module.def("scatter_wholes", &scatter_wholes, Released());
}

}  // namespace strop
