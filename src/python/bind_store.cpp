// Files, for `strop.save`, `strop.load`, `strop.export` and `strop.open`.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/checkpoint.h"
#include "python/bindings.h"
#include "python/transferring.h"
#include "store/folder.h"
#include "store/names.h"
#include "store/omissions.h"

namespace strop {
namespace {

namespace py = pybind11;
using Strings = std::vector<std::string>;

/// For each name: the entry that holds it, its dtype, its sizes and its bytes.
py::list entries(const Checkpoint& file) {
  py::list all;
  const auto add = [&](const std::string& name) {
    const store::Entry& entry = file.entry(name);
    Checkpoint::dtype_of(entry);
    all.append(py::make_tuple(name, entry.name, entry.type->name,
                              py::tuple(py::cast(Checkpoint::sizes_of(entry))), entry.bytes));
  };
  for (const store::Entry& entry : file.reader().header().entries) add(entry.name);
  for (const auto& tie : file.reader().header().ties) add(tie.first);
  return all;
}

}  // namespace

void bind_store(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const store::SystemError& error) {
      errno = error.code;
      PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path.c_str());
    }
  });

  module.attr("OMITTED_KEY") = store::kOmittedKey;
  module.def("save_tensors", [](const store::Path& path, const NamedTensors& tensors,
                                const std::map<std::string, std::string>& metadata,
                                const py::object& report) {
    transferring(report, false,
                 [&](const auto& progress) { save_tensors(path, tensors, metadata, progress); });
  });
  py::class_<Checkpoint>(module, "Checkpoint")
      .def(py::init<const store::Path&>())
      .def("entries", &entries)
      .def("metadata", [](const Checkpoint& self) { return self.reader().header().metadata; })
      .def("has_checksums",
           [](const Checkpoint& self) { return self.reader().header().checksums.has_value(); })
      .def("omitted", [](const Checkpoint& self) { return store::omitted_from(self.reader()); })
      .def("require_originals",
           [](const Checkpoint& self, const std::string& purpose) {
             store::require_originals(self.reader(), purpose);
           })
      .def("view", &Checkpoint::view)
      .def("verify",
           [](const Checkpoint& self,
              const std::vector<std::tuple<std::string, int64_t, int64_t>>& given,
              const py::object& report) {
             std::vector<Checkpoint::Part> parts;
             parts.reserve(given.size());
             for (const auto& [name, begin, count] : given) parts.push_back({name, begin, count});
             transferring(report, false,
                          [&](const auto& progress) { self.verify({}, progress, parts); });
           })
      .def("read_into", [](const Checkpoint& self, const NamedTensors& targets, const Dims& begins,
                           const py::object& report) {
        transferring(report, true,
                     [&](const auto& progress) { self.read_into(targets, progress, begins); });
      });
  module.def("cover_paths", [](const Strings& keys, const Strings& paths) {
    return store::cover_paths(keys, paths);
  });
  py::class_<store::KeyMatcher>(module, "KeyMatcher")
      .def(py::init<Strings, Strings>())
      .def("match",
           [](const store::KeyMatcher& self, const Strings& keys) { return self.match(keys); });
  py::class_<store::CheckpointFiles>(module, "CheckpointFiles")
      .def(py::init(&store::files_at))
      .def_readonly("files", &store::CheckpointFiles::files)
      .def_readonly("listed", &store::CheckpointFiles::listed)
      .def("lacking", &store::CheckpointFiles::lacking);
}

}  // namespace strop
