// Running programs from Python, and what `strop.explain` reads.
#include <pybind11/stl.h>

#include "aten/internals.h"
#include "aten/invocation.h"
#include "base/printable.h"
#include "base/quota.h"
#include "graph/print.h"
#include "kernels/instructions.h"
#include "passes/match.h"
#include "python/bindings.h"
#include "python/calling.h"
#include "python/exceptions.h"
#include "python/fork_gate.h"
#include "python/tensor_objects.h"
#include "python/without_gil.h"
#include "runtime/frame.h"

namespace strop {
namespace {

namespace py = pybind11;

/// A call of a compiled module that is in progress on this thread.
struct Scope {
  std::shared_ptr<ModuleCache> cache;
  py::handle hook;
  bool ran_engine = false;
  bool grows_caches = false;
  std::string why_eager;
};

thread_local std::vector<Scope> scopes;

/// Gives `body(why it must be eager, args, kwargs)`, which starts with no frame handler and may set
/// one. Ctrl-C can land between any two steps of Python, so what must be undone is undone here.
py::object call_in_scope(const std::shared_ptr<ModuleCache>& cache, const py::handle& hook,
                         const py::handle& set_handler, const py::handle& body,
                         const py::handle& args, const py::handle& kwargs) {
  const py::object why_eager = py::cast(thread_needs_eager());
  scopes.push_back({cache, hook});
  const py::object outer_handler = set_handler(py::none());
  const std::array operands{why_eager.ptr(), args.ptr(), kwargs.ptr()};
  auto result = py::reinterpret_steal<py::object>(
      PyObject_Vectorcall(body.ptr(), operands.data(), operands.size(), nullptr));
  {
    const py::error_scope pending;
    set_handler(outer_handler);
  }
  const Scope scope = std::move(scopes.back());
  scopes.pop_back();
  ++(scope.ran_engine ? cache->engine_calls : cache->eager_calls[scope.why_eager]);
  if (!result) throw py::error_already_set();
  return result;
}

/// This thread's spare invocation. A custom op may call back into Python, and so need a second.
class Borrowed {
 public:
  Borrowed() : invocation_(spare_ ? std::move(spare_) : std::make_unique<Invocation>()) {}
  ~Borrowed() {
    invocation_->clear();
    spare_ = std::move(invocation_);
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;

  Invocation* operator->() const { return invocation_.get(); }

 private:
  static inline thread_local std::unique_ptr<Invocation> spare_;
  std::unique_ptr<Invocation> invocation_;
};

const at::Tensor& expect_tensor(const py::handle& object) {
  const at::Tensor* tensor = tensor_in(object.ptr());
  if (tensor == nullptr) throw py::type_error("expected a tensor");
  return *tensor;
}

void require_unshared(const py::tuple& arguments, const std::vector<size_t>& written) {
  const auto storage_of = [](py::handle object) -> const void* {
    const at::Tensor* tensor = tensor_in(object.ptr());
    return tensor != nullptr && tensor->has_storage() ? tensor->storage().unsafeGetStorageImpl()
                                                      : nullptr;
  };
  std::vector<const void*> storages;
  for (const py::handle argument : arguments) storages.push_back(storage_of(argument));
  for (const size_t index : written) {
    require(storages.at(index) == nullptr || std::ranges::count(storages, storages[index]) == 1,
            "an input that it writes to shares its memory with another");
  }
}

std::vector<std::tuple<std::string, std::string, std::string>> foreign_nodes(
    const Executable& executable) {
  std::vector<std::tuple<std::string, std::string, std::string>> nodes;
  for (const Node* node : executable.program().schedule()) {
    if (node->is_foreign()) nodes.emplace_back(node->op, node->path, node->reason);
  }
  return nodes;
}

}  // namespace

py::object to_object(const c10::IValue& value) {
  if (value.isTensor()) {
    PyObject* object = object_of(value.toTensor());
    if (object == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(object);
  }
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  require(value.isNone(), "a result is neither a tensor nor a number");
  return py::none();
}

ModuleCache& cache_in_use(ModuleCache& own) { return scopes.empty() ? own : *scopes.back().cache; }

void count_engine_call(ModuleCache& own) {
  if (scopes.empty()) {
    ++own.engine_calls;
  } else {
    scopes.back().ran_engine = true;
  }
}

py::list run_executable(const std::shared_ptr<const Executable>& executable, ModuleCache& own,
                        const py::sequence& given) {
  const auto arguments =
      py::reinterpret_steal<py::object>(PySequence_Fast(given.ptr(), "expected a sequence"));
  const Borrowed invocation;
  invocation->start(executable);
  for (PyObject* argument : std::span(PySequence_Fast_ITEMS(arguments.ptr()),
                                      PySequence_Fast_GET_SIZE(arguments.ptr()))) {
    if (PyLong_Check(argument)) {
      invocation->add(Number(py::cast<int64_t>(argument)));
    } else if (const at::Tensor* tensor = tensor_in(argument)) {
      invocation->add(*tensor);
    } else {
      invocation->add(Number(py::cast<double>(argument)));
    }
  }
  invocation->prepare(cache_in_use(own));
  {
    const WithoutGil released;
    const ForkGate gate;
    invocation->run(!scopes.empty() && scopes.back().grows_caches);
  }
  count_engine_call(own);
  py::list results;
  for (const c10::IValue& result : invocation->results()) results.append(to_object(result));
  return results;
}

void bind_engine(py::module_& module) {
  bind_exception<Error>(module, "Failure");

  py::class_<Quantization>(module, "Quantization")
      .def(py::init(&Quantization::named), py::arg("name"),
           py::arg("input_rms") = std::vector<float>(),
           py::arg("input_ranges") = std::vector<float>());

  py::class_<Executable, std::shared_ptr<Executable>>(module, "Executable")
      .def(py::init([](Graph& graph, bool with_passes) {
        const py::gil_scoped_release release;
        return std::make_shared<Executable>(std::move(graph), with_passes);
      }))
      .def("run", [](const std::shared_ptr<Executable>& self, ModuleCache& own,
                     const py::sequence& given) { return run_executable(self, own, given); })
      .def("quantized",
           [](const Executable& self, const std::vector<Quantization>& precisions) {
             return std::make_shared<Executable>(self, Executable::Variation{precisions});
           })
      .def("fusions", &Executable::fusions)
      .def("foreign_nodes", &foreign_nodes)
      .def("kernel_count",
           [](const Executable& self) {
             return std::ranges::count_if(self.program().schedule(), [](const Node* node) {
               return !node->is_foreign() && node->op != "output" && !is_view(node);
             });
           })
      .def("text", [](const Executable& self) { return describe(self.program().graph()); })
      .def("plans_made", [](const Executable& self) { return self.plans().made(); })
      .def("arena_bytes", [](const Executable& self) {
        std::vector<int64_t> sizes;
        for (const auto& plan : self.plans().plans()) sizes.push_back(plan->arena_bytes);
        return sizes;
      });

  py::class_<Profile, std::shared_ptr<Profile>>(module, "Profile")
      .def(py::init<>())
      .def("seconds_by_op", &Profile::seconds_by_op)
      .def("seconds_by_module", &Profile::seconds_by_module)
      .def("events", [](const Profile& self) {
        py::list events;
        for (const auto& e : self.events())
          events.append(py::make_tuple(e.op, e.path, e.start, e.seconds, e.thread));
        return events;
      });

  py::class_<ModuleCache, std::shared_ptr<ModuleCache>>(module, "ModuleCache")
      .def(py::init<>())
      .def_readwrite("engine_calls", &ModuleCache::engine_calls)
      .def_readwrite("eager_calls", &ModuleCache::eager_calls)
      .def_readwrite("profile", &ModuleCache::profile)
      .def("set_precisions",
           [](ModuleCache& self, const std::vector<std::pair<py::object, Quantization>>& given) {
             std::vector<std::pair<at::Tensor, Quantization>> precisions;
             precisions.reserve(given.size());
             for (const auto& [parameter, precision] : given)
               precisions.emplace_back(expect_tensor(parameter), precision);
             self.set_precisions(precisions);
           })
      .def("has_quantized",
           [](const ModuleCache& self, const py::handle& parameter) {
             return self.has_quantized(expect_tensor(parameter));
           })
      .def_readwrite("paces_copies", &ModuleCache::paces_copies)
      .def("set_zeroes_padding", &ModuleCache::set_zeroes_padding)
      .def("weight_bytes", &ModuleCache::weight_bytes)
      .def("executables",
           [](const ModuleCache& self) {
             std::vector<std::shared_ptr<Executable>> all;
             for (const auto& each : self.executables())
               all.push_back(std::const_pointer_cast<Executable>(each));
             return all;
           })
      .def("count_replay",
           [](ModuleCache& self, const std::string& reason) { ++self.eager_calls[reason]; })
      .def("count_eager", [](ModuleCache& self, const std::string& reason) {
        if (scopes.empty()) {
          ++self.eager_calls[reason];
        } else {
          scopes.back().why_eager = reason;
        }
      });

  bind_training(module);
  module.def("call_in_scope", &call_in_scope);
  module.def("current_hook",
             [] { return scopes.empty() ? py::handle(Py_None) : scopes.back().hook; });
  module.def("count_as_engine_call", [] { scopes.at(scopes.size() - 1).ran_engine = true; });
  module.def("grow_caches", [] { scopes.at(scopes.size() - 1).grows_caches = true; });
  module.def("current_cache", [] { return scopes.empty() ? nullptr : scopes.back().cache; });
  module.def("require_unshared", &require_unshared);
  module.def("instruction_set", &kernels::instruction_set);
  module.def("use_instructions", [](const std::string& name) {
    const std::map<std::string, std::optional<kernels::Instructions>> choices{
        {"own", std::nullopt},
        {"widening", kernels::Instructions()},
        {"dots", kernels::Instructions{.pair_dots = true}},
        {"twin", kernels::Instructions{.tiles = kernels::amx_twin()}}};
    kernels::use_instructions(choices.at(name));
  });
  module.def("printable", &printable);
  module.def("processors_of_quota", [] { return Quota::read().processors; });
  module.def("pooled_bytes", &Frame::pooled_bytes);
  module.def("unwatch", [](const py::handle& parameter) {
    if (const at::Tensor* tensor = tensor_in(parameter.ptr())) unwatch(*tensor);
  });
}

}  // namespace strop
