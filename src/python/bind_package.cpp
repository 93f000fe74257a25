// The programs of exported files.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <deque>

#include "aten/aten_memory.h"
#include "aten/internals.h"
#include "aten/opened.h"
#include "aten/torch_pool.h"
#include "passes/omit_originals.h"
#include "python/bindings.h"
#include "python/calling.h"
#include "python/packages.h"

namespace strop {
namespace {

namespace py = pybind11;

std::pair<std::string, TensorsByName> encoded(const engine::Package& package,
                                              const std::string& prefix) {
  engine::Package::Constants large;
  std::pair<std::string, TensorsByName> result{package.encode(prefix, large), {}};
  for (const auto& [name, memory] : large) {
    const at::Tensor& bytes = result.second[name] =
        at::empty({memory->size()}, at::dtype(at::kByte));
    std::memcpy(bytes.mutable_data_ptr(), memory->data(), memory->size());
  }
  return result;
}

Graph graph_of(const std::shared_ptr<const Executable>& executable) {
  return executable->program().graph().clone();
}

/// An executable or a trainable, and its sources.
using Part = std::pair<py::object, std::vector<engine::Source>>;

std::pair<std::string, TensorsByName> encode(const std::vector<std::string>& inputs,
                                             const std::vector<std::string>& outputs,
                                             const std::string& structure,
                                             const std::vector<Part>& parts,
                                             const std::string& prefix) {
  engine::Package package{{inputs, outputs, structure}};
  for (const auto& [program, sources] : parts) {
    if (!py::isinstance<Trainable>(program)) {
      package.programs.push_back({graph_of(program.cast<std::shared_ptr<Executable>>()), sources});
      continue;
    }
    const auto& trainable = program.cast<const Trainable&>();
    package.programs.push_back(
        {graph_of(trainable.forward()), sources,
         engine::Package::Backward{graph_of(trainable.backward()), trainable.wiring()}});
  }
  return encoded(package, prefix);
}

/// The packages' new texts, the new tensors that they read, and the names of those that they no
/// longer do. `tensors` has their weights and their constants.
std::tuple<std::vector<std::string>, TensorsByName, std::set<std::string>> without_originals(
    const std::vector<std::pair<std::string, std::string>>& prefixes_and_texts,
    const TensorsByName& tensors) {
  std::deque<engine::Package> packages;
  std::vector<StoredProgram> programs;
  for (const auto& [prefix, text] : prefixes_and_texts) {
    for (auto& part : packages.emplace_back(parse_package(text, tensors)).programs)
      programs.push_back({&part.graph, &part.sources});
  }
  const auto weight_named = [&](const std::string& name) {
    const at::Tensor& tensor = tensors.at(name);
    const auto dtype = from_torch(tensor.scalar_type());
    if (!dtype || !is_plain_cpu_tensor(tensor)) fail("'", name, "' is not a plain CPU tensor");
    return Actual{static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())), *dtype,
                  tensor.sizes(), tensor.strides()};
  };
  Omission omission = omit_originals(programs, weight_named, torch_pool());
  std::vector<std::string> texts;
  TensorsByName added;
  for (const engine::Package& package : packages) {
    auto [text, constants] = encoded(package, prefixes_and_texts[texts.size()].first);
    texts.push_back(std::move(text));
    added.merge(constants);
  }
  for (const auto& [name, copy] : omission.copies) {
    added[name] = at::from_blob(
        copy.elements->data(), copy.sizes, [owner = copy.elements](void*) {},
        at::dtype(to_torch(copy.dtype)).device(at::kCPU));
  }
  return {std::move(texts), std::move(added), std::move(omission.originals)};
}

py::list run(const Opened& opened, ModuleCache& cache, std::vector<at::Tensor> inputs,
             const py::list& weights) {
  const size_t chosen = opened.choose(inputs);
  if (!opened.trainables().empty()) {
    const auto all = opened.arguments(chosen, inputs, weights.cast<std::vector<at::Tensor>>());
    return run_trainable(opened.trainables()[chosen], cache, py::cast(all), py::none());
  }
  py::list arguments;
  for (const int64_t place : opened.places(chosen))
    arguments.append(place < std::ssize(inputs) ? py::cast(inputs[place])
                                                : weights[place - inputs.size()]);
  return run_executable(opened.executables()[chosen], cache, arguments);
}

}  // namespace

engine::Package parse_package(std::string_view text, const TensorsByName& constants) {
  return engine::Package::parse(text, [&](const std::string& name) {
    const auto found = constants.find(name);
    require(found != constants.end() && found->second.is_cpu() && found->second.is_contiguous(),
            "there is no tensor '", name, "'");
    auto memory = std::make_shared<const Memory>(found->second.nbytes());
    std::memcpy(memory->data(), found->second.const_data_ptr(), memory->size());
    return memory;
  });
}

void bind_package(py::module_& module) {
  bind_generator(module);
  module.def("encode_package", &encode);
  module.def("omit_originals", &without_originals);
  module.def("dequantize_package",
             [](std::string_view text, const TensorsByName& constants, const std::string& prefix) {
               engine::Package package = parse_package(text, constants);
               for (auto& part : package.programs) dequantize_weights(part.graph);
               return encoded(package, prefix);
             });
  py::class_<Opened>(module, "Package")
      .def(py::init([](std::string_view text, const TensorsByName& constants) {
        return Opened(parse_package(text, constants));
      }))
      .def_property_readonly("structure",
                             [](const Opened& self) { return self.interface().structure; })
      .def_property_readonly("weights", &Opened::weights)
      .def("accepts",
           [](const Opened& self, std::vector<at::Tensor> inputs) {
             try {
               self.choose(inputs);
               return true;
             } catch (const Error&) {
               return false;
             }
           })
      .def("executables",
           [](const Opened& self) {
             std::vector<std::shared_ptr<Executable>> all;
             for (const auto& each : self.executables())
               all.push_back(std::const_pointer_cast<Executable>(each));
             for (const auto& each : self.trainables())
               all.push_back(std::const_pointer_cast<Executable>(each->backward()));
             return all;
           })
      .def("run", &run);
}

}  // namespace strop
