#pragma once

#include <pybind11/pybind11.h>

#include "torch/ledger.h"
#include "torch/trainable.h"

namespace strop {

/// Runs a program on Python's tensors and numbers. `own` is the ledger for calls that no compiled
/// module makes: those of `torch.compile` and of opened files.
pybind11::list run_executable(const std::shared_ptr<const Executable>& executable, Ledger& own,
                              const pybind11::sequence& given);

/// The same, with gradients. `replay` is None, or what `Replay::gradients` calls.
pybind11::list run_trainable(const std::shared_ptr<const Trainable>& trainable, Ledger& own,
                             const pybind11::sequence& given, const pybind11::object& replay);

/// The ledger of the compiled module that is being called, or else `own`.
Ledger& ledger_in_use(Ledger& own);
void count_engine_call(Ledger& own);

pybind11::object to_object(const c10::IValue& value);

void bind_training(pybind11::module_& module);

}  // namespace strop
