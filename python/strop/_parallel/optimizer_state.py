"""`state_dict` and `load_state_dict` of an optimizer whose parameters are sharded."""

import contextvars
import itertools
import json
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from strop._common.nested import mapped, tensors_in
from strop._native import native
from strop._parallel.data_parallel import Slice, slice_of

State = dict[str, Any]

# For each parameter whose state is sliced: the first element, their number, and the whole's.
_RANGES = "strop_slices"
_MEETING = "the end of strop.gathered, or optimizer.state_dict() inside it"
_EVERY_RANK = -1
_ADVICE = "save the one that state_dict() gives inside strop.gathered, or use strop.save"

_known: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
_serials = itertools.count()
_keeps_slices = contextvars.ContextVar("keeps_slices", default=False)


def is_whole_state(name: str, value: Any, part: Slice) -> bool:
    """Whether this state has an element for each one of the whole parameter."""
    shape = getattr(value, "shape", None)
    return shape is not None and native.is_state_by_element(str(name), tuple(shape), part.whole)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _keys(state: State) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def _sliced(kept: Any, part: Slice) -> Any:
    def change(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape == part.shape:
            return value
        return mapped(value, lambda x: part.of(x).clone() if is_whole_state(name, x, part) else x)

    if not isinstance(kept, dict) or part.whole == part.shape:
        return kept
    return {name: change(name, value) for name, value in kept.items()}


def _note(optimizer: Optimizer) -> None:
    if optimizer not in _known:
        _known[optimizer] = next(_serials)


def slice_state(optimizer: Optimizer) -> None:
    """That which it made before its parameters were sharded."""
    _note(optimizer)
    for parameter, kept in optimizer.state.items():
        if isinstance(kept, dict) and (part := slice_of(parameter)) is not None:
            kept.update(_sliced(kept, part))


def _without_ranges(state: State) -> State:
    return {name: value for name, value in state.items() if name != _RANGES}


def own_optimizer_state(optimizer: Optimizer) -> State:
    """With the optimizer's own tensors, even inside `strop.gathered`."""
    token = _keeps_slices.set(True)
    try:
        return _without_ranges(optimizer.state_dict())
    finally:
        _keeps_slices.reset(token)


def _whole(kept: Any, part: Slice, finish: Callable[[Tensor], Tensor | None]) -> Any:
    """One parameter's state, with each tensor that is sliced on every rank put together."""
    group, tensors = part.parallel.group, list(tensors_in(kept))
    flags = torch.tensor([x.shape == part.shape for x in tensors], dtype=torch.bool)
    are_sliced = group.gather_tensors("optimizer.state_dict()", flags).all(0)
    wholes = {}
    for tensor, is_sliced in zip(tensors, are_sliced, strict=True):
        if is_sliced:
            portion = native.Portion(tensor, part.begin, part.whole, _EVERY_RANK)
            (whole,) = native.gather_wholes(group, "optimizer.state_dict()", [portion])
            wholes[id(tensor)] = finish(whole)
    return mapped(kept, lambda x: wholes.get(id(x), x))


def _wholes_at(optimizer: Optimizer, places: list[int]) -> dict[int, Any]:
    parameters = _parameters(optimizer)
    parts: Any = {i: slice_of(parameters[i]) for i in places}
    return {i: _whole(optimizer.state[parameters[i]], parts[i], lambda x: x) for i in places}


def whole_optimizer_state(optimizer: Optimizer, keep: bool = True) -> State:
    """As one process's `state_dict`, on the CPU. Every rank must call it; unless it is to `keep`
    the result, that has no state. The model stays sharded."""
    state = own_optimizer_state(optimizer)
    entries = dict(state["state"])
    for key, parameter in zip(_keys(state), _parameters(optimizer), strict=True):
        if key in entries and (part := slice_of(parameter)) is not None:
            entries[key] = _whole(entries[key], part, lambda x: x.cpu() if keep else None)
    return state | {"state": mapped(entries, Tensor.cpu) if keep else {}}


def _identity(optimizer: Optimizer) -> list[Any]:
    """It is the same on all ranks."""
    parts = [(slice_of(p), p) for p in _parameters(optimizer)]
    held = [part and [part.parallel.numbers[id(p)], *part.whole] for part, p in parts]
    return [type(optimizer).__name__, held]


def serve_optimizer_states(group: native.Group) -> None:
    """For the end of `strop.gathered`, since other ranks may still ask for a whole state in it."""
    while request := next(filter(None, group.gather_texts(_MEETING, "")), None):
        identity, places, serial = json.loads(request)
        alike = [x for x in _known if x.state and _identity(x) == identity]
        alike = [x for x in alike if len(alike) == 1 or _known[x] == serial]
        if not alike:
            raise RuntimeError(
                f"this rank cannot tell which {identity[0]}'s state another wants inside "
                "strop.gathered; call its state_dict() on every rank"
            )
        _wholes_at(alike[0], places)


def _is_whole_now(parameter: Tensor, part: Slice) -> bool:
    shards = part.parallel.shards
    return shards is not None and native.is_pinned(shards, part.parallel.numbers[id(parameter)])


def state_dict(original: Callable[[Optimizer], State], optimizer: Optimizer) -> State:
    parameters = _parameters(optimizer)
    parts = {i: part for i, p in enumerate(parameters) if (part := slice_of(p)) is not None}
    if not parts:
        return original(optimizer)
    slice_state(optimizer)
    state = original(optimizer)
    keys, entries, ranges = _keys(state), dict(state["state"]), {}
    wanted: dict[native.Group, list[int]] = {}
    for i, part in parts.items():
        if not entries.get(keys[i]):
            continue
        if _is_whole_now(parameters[i], part) and not _keeps_slices.get():
            wanted.setdefault(part.parallel.group, []).append(i)
        else:
            ranges[keys[i]] = [part.begin, part.shape[-1], math.prod(part.whole)]
    for group, places in wanted.items():
        request = [_identity(optimizer), places, _known[optimizer]]
        others = filter(None, group.gather_texts(_MEETING, json.dumps(request)))
        if any(json.loads(other)[:2] != request[:2] for other in others):
            raise RuntimeError("inside strop.gathered, ranks want different optimizers' states")
        entries |= {keys[i]: kept for i, kept in _wholes_at(optimizer, places).items()}
    return state | {"state": entries} | ({_RANGES: ranges} if ranges else {})


def _fitted(kept: Any, parameter: Tensor, saved_range: list[int] | None, key: Any) -> Any:
    part = slice_of(parameter)
    count = parameter.numel() if part is None else math.prod(part.whole)
    begin, own = (0, count) if part is None else (part.begin, part.shape[-1])
    if saved_range is not None:
        first, length, total = saved_range
        if (length, total) != (own, count) or (own > 0 and first != begin):
            raise ValueError(
                f"this optimizer state is another rank's: it has {length} of the {total} elements "
                f"of parameter {key}, from {first} on, and this rank has {own} of {count}, from "
                f"{begin} on; {_ADVICE}"
            )
        return kept
    if part is None or not isinstance(kept, dict):
        return kept
    kept = _sliced(kept, part)
    for name, value in kept.items():
        is_alike = isinstance(value, Tensor) and value.ndim == len(part.shape)
        if is_alike and value.shape != part.shape and (value.numel() != 1 or value.ndim > 1):
            raise ValueError(
                f"{name} of parameter {key} has the shape {list(value.shape)}, which is neither "
                f"the whole's, {list(part.whole)}, nor this rank's slice's; {_ADVICE}"
            )
    return kept


def load_state_dict(
    original: Callable[[Optimizer, State], None], optimizer: Optimizer, state_dict: State
) -> None:
    parameters = _parameters(optimizer)
    is_usual = "state" in state_dict and "param_groups" in state_dict
    if not is_usual or len(_keys(state_dict)) != len(parameters):
        return original(optimizer, state_dict)  # A hook knows this form, or else torch refuses it.
    if _RANGES not in state_dict and not any(map(slice_of, parameters)):
        return original(optimizer, state_dict)
    _note(optimizer)
    entries, ranges = dict(state_dict["state"]), state_dict.get(_RANGES, {})
    for key, parameter in zip(_keys(state_dict), parameters, strict=True):
        if key in entries:
            entries[key] = _fitted(entries[key], parameter, ranges.get(key), key)
    return original(optimizer, _without_ranges(state_dict) | {"state": entries})
