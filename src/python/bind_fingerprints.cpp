// What ties a tuning choice to the weights that it was checked on.
#include <torch/csrc/utils/pybind.h>

#include "aten/fingerprint.h"
#include "python/bindings.h"
#include "python/tensor_objects.h"

namespace strop {
namespace {

namespace py = pybind11;

/// Fingerprints of the tensors at some places: keys of dicts, such as a module's parameters.
class Fingerprints {
 public:
  explicit Fingerprints(bool in_turns) : in_turns_(in_turns) {}

  void add(const py::dict& table, const py::object& key, bool is_parameter) {
    places_.push_back(
        {table, key, Fingerprint(table[key].cast<at::Tensor>(), is_parameter, in_turns_)});
  }

  /// The place must go on holding this very object, which is not a tensor.
  void pin(const py::dict& table, const py::object& key) {
    pins_.emplace_back(table, key, table[key]);
  }

  bool hold() {
    return std::ranges::all_of(pins_,
                               [](const auto& pin) {
                                 return PyDict_GetItem(std::get<0>(pin).ptr(),
                                                       std::get<1>(pin).ptr()) ==
                                        std::get<2>(pin).ptr();
                               }) &&
           std::ranges::all_of(places_, [](Place& place) {
             PyObject* object = PyDict_GetItem(place.table.ptr(), place.key.ptr());
             const at::Tensor* tensor = object != nullptr ? tensor_in(object) : nullptr;
             return tensor != nullptr && place.fingerprint.holds(*tensor);
           });
  }

  uint64_t checksum() const {
    uint64_t all = 0;
    for (const Place& place : places_) all = all * 0x100000001b3 + place.fingerprint.checksum();
    return all;
  }

 private:
  struct Place {
    py::dict table;
    py::object key;
    Fingerprint fingerprint;
  };
  bool in_turns_;
  std::vector<Place> places_;
  std::vector<std::tuple<py::dict, py::object, py::object>> pins_;
};

}  // namespace

void bind_fingerprints(py::module_& module) {
  py::class_<Fingerprints>(module, "Fingerprints")
      .def(py::init<bool>(), py::arg("in_turns") = false)
      .def("add", &Fingerprints::add)
      .def("pin", &Fingerprints::pin)
      .def("hold", &Fingerprints::hold)
      .def("checksum", &Fingerprints::checksum);
}

}  // namespace strop
