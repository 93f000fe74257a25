// A guard that runs on every call: that a module tree still has its classes, and they their code.
#include <pybind11/stl.h>

#include "python/bindings.h"

namespace strop {
namespace {

namespace py = pybind11;

/// Calls `visit` on the class of each module in the tree, parents first, until it returns false.
template <class Visit>
bool visit_classes(PyObject* module, const Visit& visit, int depth = 0) {
  constexpr int kDeepest = 64;  // A tree may have cycles.
  static PyObject* const kChildren = PyUnicode_InternFromString("_modules");
  if (!visit(py::type::handle_of(module))) return false;
  if (module == Py_None || depth == kDeepest) return true;
  const auto children = py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(module, kChildren));
  if (!children || !PyDict_Check(children.ptr())) {
    PyErr_Clear();
    return true;
  }
  PyObject* child = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(children.ptr(), &position, nullptr, &child) != 0;) {
    if (!visit_classes(child, visit, depth + 1)) return false;
  }
  return true;
}

py::cpp_function class_check(const py::object& root, const std::vector<py::function>& functions) {
  std::vector<py::object> classes;
  visit_classes(root.ptr(), [&](py::handle type) {
    classes.push_back(py::reinterpret_borrow<py::object>(type));
    return true;
  });
  std::vector<py::object> codes;
  codes.reserve(functions.size());
  for (const py::function& function : functions) codes.push_back(function.attr("__code__"));

  return {[classes, functions, codes](py::handle module) {
    for (size_t i = 0; i < codes.size(); ++i) {
      if (PyFunction_GetCode(functions[i].ptr()) != codes[i].ptr()) return false;
    }
    size_t next = 0;
    const auto is_same = [&](py::handle type) { return next < classes.size() && type.is(classes[next++]); };
    return visit_classes(module.ptr(), is_same) && next == classes.size();
  }};
}

}  // namespace

void bind_class_check(py::module_& module) { module.def("class_check", &class_check); }

}  // namespace strop
