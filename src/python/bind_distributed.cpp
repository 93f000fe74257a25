// Many processes, for `strop.shard` and `strop.Job`. Whatever may wait lets go of the GIL.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/launch.h"
#include "distributed/loader_position.h"
#include "distributed/optimizer_check.h"
#include "distributed/ranks/files.h"
#include "distributed/replicated/replicas.h"
#include "distributed/sharded/shards.h"
#include "distributed/uneven/join.h"
#include "python/bindings.h"
#include "python/exceptions.h"
#include "python/transferring.h"

namespace strop {
namespace {

namespace py = pybind11;
using namespace distributed;
using Waits = py::call_guard<py::gil_scoped_release>;
using Given = std::vector<std::tuple<std::string, at::Tensor, c10::ScalarType>>;

std::vector<Parameter> parameters_of(const Given& given) {
  std::vector<Parameter> parameters;
  parameters.reserve(given.size());
  for (const auto& [name, tensor, compute] : given) parameters.push_back({name, tensor, compute});
  return parameters;
}

void bind_group(py::module_& module) {
  bind_exception<RankError>(module, "RankError");
  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def(py::init<>())
      .def(py::init<const std::string&, const std::string&, double>())
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("shard", &Group::shard)
      .def_property_readonly("shards", &Group::shards)
      .def("set_mesh", &Group::set_mesh)
      .def("sent_bytes", &Group::sent_bytes, Waits())
      .def_property("timeout", &Group::timeout, &Group::set_timeout)
      .def("failure", &Group::failure, Waits())
      .def("close", &Group::close, Waits())
      .def(
          "meet", [](Group& self, const std::string& what) { self.exchange(what); }, Waits())
      .def("gather_tensors",
           py::overload_cast<const std::string&, const at::Tensor&>(&Group::all_gather), Waits())
      .def("gather_texts",
           py::overload_cast<const std::string&, const std::string&>(&Group::all_gather), Waits())
      .def("conclude", &Group::conclude, Waits())
      .def("broadcast",
           py::overload_cast<const std::string&, const at::Tensor&, int>(&Group::broadcast),
           Waits())
      .def("broadcast_bytes",
           [](Group& self, const std::string& what, std::string data, int source) {
             {
               const py::gil_scoped_release release;
               data = self.broadcast(what, data, source);
             }
             return py::bytes(data);
           })
      .def("require_same", &Group::require_same, Waits())
      .def("total_norm", &total_norm, Waits())
      .def("save",
           [](Group& self, const store::Path& path, const NamedTensors& tensors,
              const std::map<std::string, std::pair<Dims, int64_t>>& given,
              const std::map<std::string, std::string>& metadata, const py::object& report) {
             Slices slices;
             for (const auto& [name, slice] : given) slices[name] = {slice.first, slice.second};
             transferring(report, false, [&](const auto& progress) {
               save_together(self, path, tensors, slices, metadata, progress);
             });
           });
  py::class_<SharedFile>(module, "SharedFile")
      .def(py::init<Group&, const store::Path&>(), Waits())
      .def_property_readonly("path", &SharedFile::path);
  py::class_<LocalRanks>(module, "LocalRanks")
      .def(py::init<int, const std::string&, double, int>(), py::arg("count"), py::arg("folder"),
           py::arg("timeout"), py::arg("nodes") = 1, Waits())
      .def_property_readonly("threads", &LocalRanks::threads)
      .def("variables", &LocalRanks::variables)
      .def("wait", &LocalRanks::wait, Waits());
  module.def("local_variables", &local_variables);
  module.def("launcher_variables", &launcher_variables);
  module.def("adopt_launcher", &adopt_launcher);
  module.def("machine_of", &machine_of);
  module.def("launch_mismatch", &launch_mismatch);
  module.def("store_file", &store_file);
  module.def("prepare_to_join", &prepare_to_join);
  module.def("note_joined", &note_joined);
  module.def(
      "attempt_name", [](double timeout) { return attempt_name(milliseconds_of(timeout)); },
      Waits());
}

void bind_units(py::module_& module) {
  py::enum_<Tree::Container>(module, "Container")
      .value("none", Tree::Container::none)
      .value("list", Tree::Container::list)
      .value("sequence", Tree::Container::sequence);
  py::class_<Tree>(module, "Tree")
      .def(py::init<>())
      .def_readwrite("counts", &Tree::counts)
      .def("add",
           [](Tree& self, std::string path, int parent, int number, bool is_callable,
              std::vector<std::pair<std::string, int>> parameters, Tree::Container container) {
             self.places.push_back(
                 {std::move(path), parent, number, is_callable, std::move(parameters), container});
             return self.places.size() - 1;
           })
      .def("modules_of_size", &modules_of_size)
      .def("default_modules", &default_modules)
      .def("divide", &divide);
  py::class_<Unit>(module, "Unit")
      .def_readonly("module", &Unit::module)
      .def_readonly("holds", &Unit::holds)
      .def_readonly("names", &Unit::names);
}

void bind_optimizer_check(py::module_& module) {
  module.def("is_known_to_need_shapes", &is_known_to_need_shapes);
  module.def("is_state_by_element", &is_state_by_element);
  module.def("treats_elements_alone",
             [](const std::function<Tensors(const Tensors&, const std::vector<Tensors>&)>& train) {
               return treats_elements_alone(train);
             });
}

void bind_loader_position(py::module_& module) {
  using Position = LoaderPosition;
  using I = int64_t;
  py::class_<Position>(module, "LoaderPosition")
      .def(py::init<I, I, bool, I, bool, I, I, I, bool>(), py::arg("rank"), py::arg("size"),
           py::arg("is_shared"), py::arg("batch"), py::arg("drops_last"), py::arg("seed"),
           py::arg("epoch") = 0, py::arg("position") = 0, py::arg("has_begun") = false)
      .def("__reduce__",
           [](const Position& p) {
             return py::make_tuple(
                 py::type::of<Position>(),
                 py::make_tuple(p.rank, p.size, p.is_shared, p.batch, p.drops_last, p.seed, p.epoch,
                                p.position, p.has_begun));
           })
      .def_readonly("rank", &Position::rank)
      .def_readonly("seed", &Position::seed)
      .def_readonly("epoch", &Position::epoch)
      .def_readonly("position", &Position::position)
      .def("takers", &Position::takers)
      .def("step_items", &Position::step_items)
      .def("steps", &Position::steps)
      .def("own_places", &Position::own_places)
      .def("set_epoch", &Position::set_epoch)
      .def("begin_epoch", &Position::begin_epoch)
      .def("advance", &Position::advance)
      .def("end_epoch", &Position::end_epoch)
      .def("ranks", &Position::ranks)
      .def("resume", &Position::resume);
}

}  // namespace

void bind_distributed(py::module_& module) {
  bind_group(module);
  bind_units(module);
  bind_optimizer_check(module);
  bind_loader_position(module);
  py::class_<DataParallel, std::shared_ptr<DataParallel>>(module, "DataParallel")
      .def_readwrite("sends", &DataParallel::sends)
      .def_readwrite("buffers", &DataParallel::buffers)
      .def("share_buffers", &DataParallel::share_buffers, Waits())
      .def("enter", &DataParallel::enter, Waits())
      .def("leave", &DataParallel::leave, Waits())
      .def("watch", &DataParallel::watch, Waits())
      .def("watch_loss", &DataParallel::watch_loss);
  py::class_<Replicas, DataParallel, std::shared_ptr<Replicas>>(module, "Replicas")
      .def(py::init([](std::shared_ptr<Group> group, const Given& given) {
        const py::gil_scoped_release release;
        return std::make_shared<Replicas>(std::move(group), parameters_of(given));
      }))
      .def("expect_sparse", &Replicas::expect_sparse);
  py::class_<Join>(module, "Join")
      .def(py::init<std::vector<std::shared_ptr<DataParallel>>>(), Waits())
      .def("order", &Join::order, Waits())
      .def("note_order_done", &Join::note_order_done, Waits())
      .def("stand_in",
           [](Join& self) -> py::object {
             std::optional<std::string> order;
             {
               const py::gil_scoped_release release;
               order = self.stand_in();
             }
             return order ? py::object(py::bytes(*order)) : py::none();
           })
      .def("finish", &Join::finish, Waits())
      .def("close", &Join::close, Waits());
  py::enum_<Shards::Keep>(module, "Keep")
      .value("nothing", Shards::Keep::nothing)
      .value("own", Shards::Keep::own)
      .value("rank_zero", Shards::Keep::rank_zero);
  py::class_<Shards, DataParallel, std::shared_ptr<Shards>>(module, "Shards")
      .def(py::init([](std::shared_ptr<Group> group, const Given& given,
                       const std::vector<Unit>& units, c10::Device device, bool keep_gathered) {
        const py::gil_scoped_release release;
        return std::make_shared<Shards>(std::move(group), parameters_of(given), units, device,
                                        keep_gathered);
      }))
      .def("fill", &Shards::fill, Waits())
      .def("adopt", &Shards::adopt)
      .def("holds_back", &Shards::holds_back, Waits())
      .def("is_gathered", &Shards::is_gathered)
      .def("slice",
           [](const Shards& self, int parameter) {
             const Member& member = self.member(parameter);
             return std::tuple(member.sizes(), member.own().begin, member.slice().sizes().vec());
           })
      .def("pin", &Shards::pin, Waits())
      .def("unpin", &Shards::unpin, Waits());
  module.def("show", &show);
}

}  // namespace strop
