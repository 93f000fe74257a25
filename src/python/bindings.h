#pragma once

#include <pybind11/pybind11.h>

namespace strop {

void bind_graph(pybind11::module_& module);
void bind_change_watcher(pybind11::module_& module);
void bind_capturing(pybind11::module_& module);
void bind_engine(pybind11::module_& module);
void bind_features(pybind11::module_& module);
void bind_fingerprints(pybind11::module_& module);
void bind_forks(pybind11::module_& module);
void bind_tune(pybind11::module_& module);
void bind_store(pybind11::module_& module);
void bind_state(pybind11::module_& module);
void bind_generator(pybind11::module_& module);
void bind_package(pybind11::module_& module);
void bind_distributed(pybind11::module_& module);
void bind_slices(pybind11::module_& module);

}  // namespace strop
