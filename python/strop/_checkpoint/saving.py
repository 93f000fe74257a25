"""`strop.save`"""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from strop import _parallel, _private
from strop._checkpoint import plain_values
from strop._common import state_parts
from strop._common.nested import tensors_in
from strop._common.paths import PathLike, joined
from strop._common.progress import progress
from strop._common.wrappers import plain_trees
from strop._native import native
from strop._parallel import Slice, ranks_sharing, slice_of
from strop._tuning import describe_choices

Filters = Mapping[str, Callable[[str, Any], bool]]


class Collector:
    """Turns a state into named tensors, and the tree that says how they and the rest are nested."""

    def __init__(self, roots: Mapping[str, nn.Module], filters: Filters | None = None) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._roots, self._filters = roots, filters or {}
        self._slices: dict[str, Slice] = {}
        self._sliced_state: dict[int, Slice] = {}

    def _filtered(self, state: Any, path: str) -> Any:
        if path not in self._filters or not isinstance(state, Mapping):
            return state
        return {key: value for key, value in state.items() if self._filters[path](key, value)}

    def add(self, value: Any, path: str = "") -> native.StateNode:
        if isinstance(value, nn.Module):
            return self._module(self._roots[path], path)
        if isinstance(value, torch.optim.Optimizer):
            value = self._by_name(value)
        elif isinstance(value, torch.Generator):
            value = value.get_state()
        elif state_parts.has_state(value):
            value = value.state_dict()
        elif (members := state_parts.members(value)) is not None:
            items = []
            members |= plain_values.plain_fields(value, members)
            for key, member in members.items():
                items += [self.add(key, path), self.add(member, joined(path, str(key)))]
            return native.StateNode.of_items(native.StateKind.dict, items)
        return plain_values.node_of(self._filtered(value, path), path, self.keep)

    def keep(self, name: str, tensor: Tensor) -> str:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{name}' cannot be saved: it is lazy, and the model has not run yet")
        if name in self.tensors:
            raise ValueError(f"two tensors of the state would have the name '{name}'")
        self.tensors[name] = tensor
        part = self._sliced_state.get(id(tensor)) or slice_of(tensor)
        if part is not None and tensor.shape == part.shape:
            self._slices[name] = part
        return name

    def _module(self, module: nn.Module, path: str) -> native.StateNode:
        choices = describe_choices(module)
        with _parallel.listing_slices(module):
            whole = module.state_dict()
        state, values = self._filtered(whole, path), {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                self.keep(joined(path, key), value)
            else:
                values[key] = plain_values.node_of(value, joined(path, key), self.keep)
        versions = {
            key: plain_values.node_of(facts, joined(path, key), self.keep)
            for key, facts in _private.state_versions(whole).items()
            if facts != {"version": 1}
        }
        return native.StateNode.of_module(path, list(state), values, versions, json.dumps(choices))

    def _by_name(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """A parameter of no module in the state keeps its number."""
        known = state_parts.names_by_identity(self._roots)
        _parallel.check_optimizer(optimizer)
        for parameter, kept in optimizer.state.items():
            if (part := slice_of(parameter)) is not None:
                self._sliced_state |= {id(x): part for x in tensors_in(kept)}
        state = _parallel.own_optimizer_state(optimizer)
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

    def write(
        self,
        path: PathLike,
        tree: native.StateNode,
        metadata: Mapping[str, str],
        group: native.Group | None = None,
    ) -> None:
        metadata = {**metadata, native.STATE_KEY: tree.encode()}
        total = sum(x.numel() * x.element_size() for x in self.tensors.values())
        tensors = list(self.tensors.items())
        slices = {name: (part.whole, part.begin) for name, part in self._slices.items()}
        for name, tensor in tensors if group is not None else ():  # Such as a moving average.
            if (extent := native.extent_of(tensor)) is not None:
                slices.setdefault(name, (tuple(extent[0]), extent[1]))
        try:
            with progress("Saving", total if group is None or group.rank == 0 else 0) as report:
                if slices or (group is not None and group.size > 1):
                    group = group or next(iter(self._slices.values())).parallel.group
                    group.save(path, tensors, slices, metadata, report)
                else:
                    native.save_tensors(path, tensors, metadata, report)
        except native.Failure as error:
            raise ValueError(str(error)) from None


def save(state: Any, path: PathLike) -> None:
    """Writes a safetensors file with the plain model's keys, whatever wraps the model or its parts.

    `state` is a module; a dict of modules, optimizers, schedulers and plain values; or an object
    whose attributes are modules. The old file stays whole until the new one is safely on the disk.
    If any of it is sharded, every rank must call this, and they write the file together.
    """
    save_on(ranks_sharing(state), state, path, {}, {})


def save_on(
    group: native.Group | None,
    state: Any,
    path: PathLike,
    metadata: Mapping[str, str],
    filters: Filters,
) -> None:
    state_parts.check_state(state, "save")
    modules = dict(state_parts.modules_in(state))
    with state_parts.gc_paused(), _parallel.guarding(False), plain_trees(modules.values()) as roots:
        collector = Collector(dict(zip(modules, roots, strict=True)), filters)
        with _parallel.together(group, "saving a checkpoint"):
            tree = collector.add(state)
        collector.write(os.fspath(path), tree, metadata, group)
