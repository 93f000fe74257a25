// What a checkpoint holds besides tensors: how the state is nested, and the random state.
#include <pybind11/stl.h>

#include "distributed/ranks/random_state.h"
#include "python/bindings.h"
#include "store/parameter_groups.h"
#include "store/state.h"

namespace strop {

void bind_state(pybind11::module_& module) {
  namespace py = pybind11;
  using distributed::RandomState;
  using store::ModuleRecord;
  using store::StateNode;
  using Kind = StateNode::Kind;
  using Nodes = std::map<std::string, StateNode>;
  py::enum_<Kind>(module, "StateKind")
      .value("plain", Kind::plain)
      .value("list", Kind::list)
      .value("tuple", Kind::tuple)
      .value("set", Kind::set)
      .value("frozenset", Kind::frozenset)
      .value("size", Kind::size)
      .value("dict", Kind::dict)
      .value("counter", Kind::counter)
      .value("tensor", Kind::tensor)
      .value("array", Kind::array)
      .value("bytes", Kind::bytes)
      .value("complex", Kind::complex)
      .value("dtype", Kind::dtype)
      .value("device", Kind::device)
      .value("path", Kind::path)
      .value("module", Kind::module);
  py::class_<ModuleRecord, std::shared_ptr<ModuleRecord>>(module, "ModuleRecord")
      .def_readonly("path", &ModuleRecord::path)
      .def_readonly("keys", &ModuleRecord::keys)
      .def_readonly("values", &ModuleRecord::values)
      .def_readonly("versions", &ModuleRecord::versions)
      .def_readonly("choices", &ModuleRecord::choices);
  py::class_<StateNode>(module, "StateNode")
      .def_static("of_scalar",
                  [](Kind kind, StateNode::Scalar value, bool is_literal) {
                    return StateNode{kind, std::move(value), is_literal};
                  })
      .def_static("of_items", &StateNode::container)
      .def_static("of_module",
                  [](const std::string& path, const std::vector<std::string>& keys,
                     const Nodes& values, const Nodes& versions, const std::string& choices) {
                    return StateNode{.kind = Kind::module,
                                     .module = std::make_shared<ModuleRecord>(
                                         ModuleRecord{path, keys, values, versions, choices})};
                  })
      .def_static("decode", &store::decode_state)
      .def("encode", &store::encode_state)
      .def_readonly("kind", &StateNode::kind)
      .def_readonly("value", &StateNode::value)
      .def_readonly("is_literal", &StateNode::is_literal)
      .def_readonly("items", &StateNode::items)
      .def_readonly("module", &StateNode::module);
  module.attr("STATE_KEY") = store::kStateKey;
  module.def("match_parameter_groups", &store::match_parameter_groups);

  py::class_<RandomState>(module, "RandomState")
      .def(py::init<const std::string&, int>())
      .def_static("describe", &distributed::describe_random_state,
                  py::call_guard<py::gil_scoped_release>())
      .def("restore", &RandomState::restore)
      .def_readonly("others", &RandomState::others)
      .def_readonly("new_seed", &RandomState::new_seed);
  module.attr("RANDOM_KEY") = distributed::kRandomKey;
}

}  // namespace strop
