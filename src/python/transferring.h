#pragma once

#include <pybind11/pybind11.h>

namespace strop {

/// Runs `body(progress)` without the GIL. Ctrl-C stops it, unless it `must_finish`.
template <class Body>
void transferring(const pybind11::object& report, bool must_finish, const Body& body) {
  std::exception_ptr postponed;
  const auto progress = [&](int64_t bytes) {
    const pybind11::gil_scoped_acquire acquire;
    try {
      if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
      report(bytes);
    } catch (const pybind11::error_already_set&) {
      if (!must_finish) throw;
      postponed = std::current_exception();
    }
  };
  {
    const pybind11::gil_scoped_release release;
    body(progress);
  }
  if (postponed) std::rethrow_exception(postponed);
}

}  // namespace strop
