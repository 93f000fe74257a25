#pragma once

#include <pybind11/pybind11.h>

#include "torch/ledger.h"

namespace strop {

/// Runs a program on Python's tensors and numbers. `own` is the ledger for calls that no compiled
/// module makes: those of `torch.compile` and of opened files.
pybind11::list run_executable(const std::shared_ptr<const Executable>& executable, Ledger& own,
                              const pybind11::sequence& given);

}  // namespace strop
