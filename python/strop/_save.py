"""`strop.save`"""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private, _state, _values
from strop._choice import describe_choices
from strop._native import native
from strop._paths import joined
from strop._progress import progress
from strop._wrappers import plain_trees

PathLike = str | os.PathLike[str]
STATE_KEY = "strop.state"


class Collector:
    """Turns a state into named tensors, and the JSON that says how they and the rest are nested."""

    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._roots = roots

    def add(self, value: Any, path: str = "") -> Any:
        if isinstance(value, nn.Module):
            return self._module(self._roots[path], path)
        if isinstance(value, torch.optim.Optimizer):
            value = self._by_name(value)
        elif isinstance(value, torch.Generator):
            value = value.get_state()
        elif _state.has_state(value):
            value = value.state_dict()
        elif (members := _state.members(value)) is not None:
            pairs = [
                [self.add(key, path), self.add(member, joined(path, str(key)))]
                for key, member in members.items()
            ]
            return {"dict": pairs}
        return _values.encode(value, path, self.keep)

    def keep(self, name: str, tensor: Tensor) -> str:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{name}' cannot be saved: it is lazy, and the model has not run yet")
        if name in self.tensors:
            raise ValueError(f"two tensors of the state would have the name '{name}'")
        self.tensors[name] = tensor
        return name

    def _module(self, module: nn.Module, path: str) -> Any:
        choices = describe_choices(module)
        state = module.state_dict()
        values = {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                self.keep(joined(path, key), value)
            else:
                values[key] = _values.encode(value, joined(path, key), self.keep)
        versions = {
            key: _values.encode(facts, joined(path, key), self.keep)
            for key, facts in _private.state_versions(state).items()
            if facts != {"version": 1}
        }
        return {
            "module": {
                "path": path,
                "keys": list(state),
                "values": values,
                "versions": versions,
                "choices": choices,
            }
        }

    def _by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """A parameter of no module in the state keeps its number."""
        known = _state.parameter_names(self._roots)
        state = optimizer.state_dict()
        names = {
            number: known.get(id(parameter), number)
            for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=True)
            for parameter, number in zip(group["params"], saved["params"], strict=True)
        }
        return state | {
            "state": {names.get(number, number): each for number, each in state["state"].items()},
            "param_groups": [
                group | {"params": [names[n] for n in group["params"]]}
                for group in state["param_groups"]
            ],
        }

    def write(self, path: PathLike, tree: Any, metadata: Mapping[str, str]) -> None:
        metadata = {**metadata, STATE_KEY: json.dumps(tree, separators=(",", ":"))}
        total = sum(x.numel() * x.element_size() for x in self.tensors.values())
        try:
            with progress("Saving", total) as report:
                native.save_tensors(path, list(self.tensors.items()), metadata, report)
        except native.Failure as error:
            raise ValueError(str(error)) from None


def save(state: Any, path: PathLike) -> None:
    """Writes a safetensors file with the plain model's keys, whatever wraps the model or its parts.

    `state` is a module; a dict of modules, optimizers, schedulers and plain values; or an object
    whose attributes are modules. The old file stays whole until the new one is safely on the disk.
    """
    _state.check_state(state, "save")
    modules = dict(_state.modules_in(state))
    with _state.collector_paused(), plain_trees(modules.values()) as roots:
        collector = Collector(dict(zip(modules, roots, strict=True)))
        tree = collector.add(state)
        collector.write(os.fspath(path), tree, {})
