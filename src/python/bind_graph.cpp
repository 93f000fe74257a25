// What python/strop/_compiler/translation.py builds a graph with.
#include <pybind11/stl.h>

#include <cstring>

#include "graph/graph.h"
#include "graph/serial.h"
#include "passes/lower/lowering.h"
#include "python/bindings.h"

namespace strop {
namespace {

namespace py = pybind11;

Argument to_argument(const py::handle& object) {
  if (object.is_none()) return {};
  if (py::isinstance<py::bool_>(object)) return object.cast<bool>();
  if (py::isinstance<py::int_>(object)) return object.cast<int64_t>();
  if (py::isinstance<py::float_>(object)) return object.cast<double>();
  if (py::isinstance<py::str>(object)) return object.cast<std::string>();
  if (py::isinstance<Expr>(object)) return object.cast<Expr>();
  if (py::isinstance<Value>(object)) return object.cast<Value*>();
  Argument::List items;
  for (const py::handle item : object.cast<py::list>()) items.push_back(to_argument(item));
  return items;
}

/// A tensor's type, and where eager keeps it.
struct Traced {
  Type type;
  std::optional<Placement> placement;
};

Traced traced_tensor(const std::string& dtype, Shape sizes, int storage, Shape strides,
                     Expr offset) {
  Traced traced{{}, Placement{storage, std::move(strides), std::move(offset)}};
  const auto known = dtype_named(dtype);
  if (!known) {
    traced.type.opaque = "there is no kernel for " + dtype;
  } else if (sizes.size() > kMaxRank) {
    traced.type.opaque = str("a tensor has more than ", kMaxRank, " dimensions");
  } else {
    traced.type = {*known, std::move(sizes)};
  }
  return traced;
}

Value* placed(Value* value, const Traced& traced) {
  value->traced = traced.placement;
  return value;
}

using Bound = std::tuple<Expr, size_t, Binding::Source, int64_t>;

std::vector<Value*> add_node(Graph& graph, std::string op, const py::dict& arguments,
                             const std::vector<Traced>& results, std::string path,
                             const std::vector<Bound>& bindings, bool has_effects,
                             bool returns_list, int checkpoint) {
  Arguments converted;
  for (const auto& [name, argument] : arguments)
    converted.emplace_back(name.cast<std::string>(), to_argument(argument));
  std::vector<Type> types;
  types.reserve(results.size());
  for (const Traced& result : results) types.push_back(result.type);
  Node& node = graph.add_node(std::move(op), std::move(converted), types, std::move(path));
  for (size_t i = 0; i < results.size(); ++i) placed(node.results[i], results[i]);
  for (const auto& [symbol, result, source, dim] : bindings) {
    node.bindings.push_back({symbol.as_symbol().value_or(-1), result, source, dim});
  }
  node.has_effects = node.has_effects || has_effects || !bindings.empty();
  node.returns_list = returns_list;
  node.checkpoint = checkpoint;
  return node.results;
}

Value* add_constant(Graph& graph, const Traced& traced, const py::bytes& bytes) {
  const std::string_view elements = bytes;
  require(traced.type.opaque.empty() &&
              product(traced.type.sizes) * size_of(traced.type.dtype) == std::ssize(elements),
          "a constant's bytes do not match its type");
  const auto memory = std::make_shared<const Memory>(std::ssize(elements));
  std::memcpy(memory->data(), elements.data(), elements.size());
  return placed(graph.add_constant(traced.type, memory), traced);
}

}  // namespace

void bind_graph(py::module_& module) {
  constexpr auto kOwnedByGraph = py::return_value_policy::reference;
  py::class_<Expr>(module, "Expr")
      .def(py::init<int64_t>())
      .def_static("real", &Expr::real)
      .def_static("apply", &Expr::apply);
  py::implicitly_convertible<int64_t, Expr>();

  const py::class_<Value> value(module, "Value");

  py::class_<Traced>(module, "Traced")
      .def_static("tensor", &traced_tensor)
      .def_static("opaque", [](std::string what, std::optional<int> storage) {
        return Traced{{.opaque = std::move(what)},
                      storage ? std::optional(Placement{*storage, {}, 0}) : std::nullopt};
      });

  py::enum_<Binding::Source>(module, "Source")
      .value("number", Binding::Source::number)
      .value("size", Binding::Source::size)
      .value("stride", Binding::Source::stride)
      .value("offset", Binding::Source::offset);

  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def_static("from_bytes", &captured_from_bytes, py::call_guard<py::gil_scoped_release>())
      .def("to_bytes",
           [](const Graph& graph) {
             std::string bytes;
             {
               const py::gil_scoped_release release;
               bytes = captured_to_bytes(graph);
             }
             return py::bytes(bytes);
           })
      .def("add_symbol", &Graph::add_symbol)
      .def("add_late_symbol", &Graph::add_late_symbol)
      .def("add_number_input", &Graph::add_number_input)
      .def(
          "add_input",
          [](Graph& graph, std::string name, const Traced& traced, bool is_parameter) {
            return placed(graph.add_input(std::move(name), traced.type, is_parameter), traced);
          },
          kOwnedByGraph)
      .def("add_constant", &add_constant, kOwnedByGraph)
      .def("add_node", &add_node, kOwnedByGraph)
      .def(
          "add_check",
          [](Graph& graph, const Expr& condition, const std::string& message,
             const py::handle& found) {
            graph
                .add_node(
                    "check",
                    {{"condition", condition}, {"message", message}, {"found", to_argument(found)}},
                    {})
                .has_effects = true;
          })
      .def("add_output", [](Graph& graph, const py::handle& x) {
        graph.add_node("output", {{"x", to_argument(x)}}, {});
      });

  module.def("native_ops", [] {
    std::vector<std::string> names;
    for (const auto& entry : lowering::rules().table) names.push_back(entry.first);
    return names;
  });
}

}  // namespace strop
