// Programs with gradients, from Python.
#include <pybind11/stl.h>

#include "aten/aten_memory.h"
#include "aten/autograd.h"
#include "kernels/random.h"
#include "python/bindings.h"
#include "python/calling.h"
#include "python/fork_gate.h"
#include "python/tensor_objects.h"

namespace strop {
namespace {

namespace py = pybind11;

c10::IValue to_ivalue(const py::handle& object) {
  if (PyLong_Check(object.ptr())) return object.cast<int64_t>();
  if (const at::Tensor* tensor = tensor_in(object.ptr())) return *tensor;
  return object.cast<double>();
}

class PythonReplay final : public Replay {
 public:
  explicit PythonReplay(py::object function) : function_(std::move(function)) {}
  ~PythonReplay() override {
    PyObject* function = function_.release().ptr();
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(function);
    PyGILState_Release(state);
  }

  Tensors gradients(std::span<const c10::IValue> inputs, const Tensors& tangents,
                    const Dims& wanted, const Dims& cuts,
                    const std::string& reason) const override {
    const py::gil_scoped_acquire acquire;
    py::list arguments;
    py::list given;
    for (const c10::IValue& input : inputs) arguments.append(to_object(input));
    for (const at::Tensor& tangent : tangents) given.append(to_object(tangent));
    Tensors found;
    for (const py::handle each : function_(arguments, given, wanted, cuts, reason))
      found.push_back(each.is_none() ? at::Tensor() : to_ivalue(each).toTensor());
    return found;
  }

 private:
  py::object function_;
};

}  // namespace

py::list run_trainable(const std::shared_ptr<const Trainable>& trainable, ModuleCache& own,
                       const py::sequence& given, const py::object& replay) {
  std::vector<c10::IValue> values;
  values.reserve(given.size());
  for (const py::handle argument : given) values.push_back(to_ivalue(argument));
  ModuleCache& cache = cache_in_use(own);
  cache.note(trainable->forward());
  cache.note(trainable->backward());
  auto fallback = replay.is_none() ? nullptr : std::make_shared<const PythonReplay>(replay);
  auto profile = cache.profile;
  {
    const py::gil_scoped_release release;
    const ForkGate gate;
    values =
        run_with_gradients(trainable, std::move(values), std::move(fallback), std::move(profile));
  }
  count_engine_call(own);
  py::list results;
  for (const c10::IValue& result : values) results.append(to_object(result));
  return results;
}

void bind_training(py::module_& module) {
  using Result = Wiring::Result;
  py::class_<Result>(module, "Result")
      .def(py::init<>())
      .def_readwrite("is_differentiable", &Result::is_differentiable)
      .def_readwrite("is_returned", &Result::is_returned)
      .def_readwrite("written", &Result::written)
      .def_readwrite("base", &Result::base)
      .def_readwrite("is_detached", &Result::is_detached)
      .def_readwrite("sources", &Result::sources);

  py::class_<Trainable, std::shared_ptr<Trainable>>(module, "Trainable")
      .def(py::init([](Graph& joint, std::vector<Result> results, Dims varied) {
        const py::gil_scoped_release release;
        Wiring wiring{.results = std::move(results), .varied = std::move(varied)};
        return std::make_shared<Trainable>(split(std::move(joint), std::move(wiring)), true);
      }))
      .def(
          "forward",
          [](const Trainable& self) { return std::const_pointer_cast<Executable>(self.forward()); })
      .def("backward",
           [](const Trainable& self) {
             return std::const_pointer_cast<Executable>(self.backward());
           })
      .def("run",
           [](const std::shared_ptr<Trainable>& self, ModuleCache& own, const py::sequence& given,
              const py::object& replay) { return run_trainable(self, own, given, replay); });

  module.def("may_repeat_a_call_without_gradients", &may_repeat_a_call_without_gradients);
  module.def("draw_seed", [] { return static_cast<int64_t>(AtenMemory().draw_seed()); });
  module.def("fill_dropout_factors", [](const py::handle& object, int64_t seed, double rate) {
    const at::Tensor out = to_ivalue(object).toTensor();
    require(out.is_cpu() && out.is_contiguous(), "expected a contiguous tensor on the CPU");
    kernels::Dropout(seed, rate).fill(0, out.numel(), out.mutable_data_ptr<float>());
  });
}

}  // namespace strop
