// What `strop.tune` decides with, and what ties its choices to their weights.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "python/tensor_objects.h"
#include "torch/seal.h"
#include "tune/accuracy.h"
#include "tune/race.h"

namespace strop {
namespace {

namespace py = pybind11;

/// Seals on the tensors at some places: keys of dicts, such as a module's parameters.
class Seals {
 public:
  void add(const py::dict& table, const py::object& key, bool is_parameter) {
    places_.push_back({table, key, Seal(table[key].cast<at::Tensor>(), is_parameter)});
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
             return tensor != nullptr && place.seal.holds(*tensor);
           });
  }

  uint64_t checksum() const {
    uint64_t all = 0;
    for (const Place& place : places_) all = all * 0x100000001b3 + place.seal.checksum();
    return all;
  }

 private:
  struct Place {
    py::dict table;
    py::object key;
    Seal seal;
  };
  std::vector<Place> places_;
  std::vector<std::tuple<py::dict, py::object, py::object>> pins_;
};

std::span<const double> doubles_in(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<double>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace

void bind_tune(py::module_& module) {
  using Errors = std::function<double(const std::vector<size_t>&)>;
  py::class_<Seals>(module, "Seals")
      .def(py::init<>())
      .def("add", &Seals::add)
      .def("pin", &Seals::pin)
      .def("hold", &Seals::hold)
      .def("checksum", &Seals::checksum);
  module.def("relative_error", [](const at::Tensor& actual, const at::Tensor& expected) {
    const auto plain = [](const at::Tensor& x) { return x.to(at::kCPU, at::kDouble).contiguous(); };
    return tune::relative_error(doubles_in(plain(actual)), doubles_in(plain(expected)));
  });
  module.def("choose_layers",
             [](const std::vector<double>& savings, double tolerance, const Errors& searched,
                const Errors& held_out, const std::function<bool()>& has_time) {
               return tune::choose_layers(savings, tolerance, searched, held_out, has_time);
             });
  module.def("race", [](size_t contenders, const std::function<double(size_t)>& turn,
                        double seconds) { return tune::race(contenders, turn, seconds); });
  module.def("winner", [](const std::vector<tune::Times>& times, bool first_win) {
    return tune::winner(times, first_win);
  });
  module.def("sweep",
             [](const std::function<std::optional<double>(int64_t)>& time, double most_seconds) {
               std::optional<tune::Throughput> best;
               std::map<int64_t, double> tried;
               for (const auto& [batch, seconds] : tune::sweep(time, most_seconds, best))
                 tried[batch] = seconds;
               return std::pair(best ? std::optional(best->batch) : std::nullopt, tried);
             });
}

}  // namespace strop
