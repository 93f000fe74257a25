"""`strop.load`: everything that can fail comes first, and can be undone. Copying comes last."""

import copy
import os
import warnings
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from strop import _parallel, _private
from strop._checkpoint import device_maps, key_matching, plain_values, pretrained, readers, records
from strop._checkpoint.module_loading import ModuleLoad
from strop._checkpoint.readers import LoadError, ModuleState, Stored, with_stored
from strop._common import random_state, state_parts
from strop._common.paths import PathLike, joined
from strop._common.wrappers import plain_trees
from strop._native import native
from strop._parallel import ranks_sharing, slice_of
from strop._tuning import restore_choices

_MOST_NAMES = 20


class LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _numbered(optimizer: torch.optim.Optimizer, saved: Any, known: dict[int, str]) -> Any:
    """This rank's state, in torch's form. Parameters are matched by name if both have names."""
    groups, state = [], dict(saved["state"])
    numbers: dict[Any, int] = {}
    positions = native.match_parameter_groups(
        [[k if isinstance(k, str) else None for k in x["params"]] for x in saved["param_groups"]],
        [[known.get(id(p)) for p in x["params"]] for x in optimizer.param_groups],
    )
    for group, stored, places in zip(
        optimizer.param_groups, saved["param_groups"], positions, strict=True
    ):
        keys = [stored["params"][place] for place in places]
        for key, parameter in zip(keys, group["params"], strict=True):
            numbers[key] = len(numbers)
            part = slice_of(parameter)
            shape = parameter.shape if part is None else part.whole
            for name, value in state.get(key, {}).items():
                is_alike = isinstance(value, Stored | Tensor) and len(value.shape) == len(shape)
                if part is not None and _parallel.is_whole_state(name, value, part):
                    state[key] = {**state[key], name: readers.sliced(value, part)}
                elif is_alike and any(
                    a not in (1, b) for a, b in zip(value.shape, shape, strict=True)
                ):
                    raise ValueError(
                        f"{name} of '{key}' has the shape {list(value.shape)}, expected "
                        f"{list(shape)}"
                    )
        groups.append({**group, **stored, "params": [numbers[key] for key in keys]})
    state = {numbers.get(key, key): each for key, each in state.items()}
    return {**saved, "state": state, "param_groups": groups}


def _own_part(source: Any, target: Any) -> Any:
    part = slice_of(target)
    if part is None or not isinstance(source, Stored | Tensor):
        return source
    return readers.sliced(source, part) if source.shape == part.whole != target.shape else source


def _sliced_like(old: Any, new: Any) -> Any:
    """For what was computed from slices, as a moving average is. The file has it whole."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if (extent := native.extent_of(old)) is not None and list(new.shape) == extent[0]:
            with _parallel.guarding(True):
                return torch.empty_like(old).copy_(new)
    elif isinstance(old, Mapping) and type(new) is dict:
        return {key: _sliced_like(old.get(key), item) for key, item in new.items()}
    elif isinstance(old, list | tuple) and type(new) in (list, tuple) and len(old) == len(new):
        return type(new)(map(_sliced_like, old, new))
    return new


class _Load:
    def __init__(self, roots: dict[str, nn.Module], undo: ExitStack, is_published: bool) -> None:
        self.result = LoadResult([], [])
        self._roots, self._undo, self._is_published = roots, undo, is_published
        self._readings: dict[str, pretrained.Reading] = {}
        self._slots = {path: list(device_maps.slots_of(root, path)) for path, root in roots.items()}
        self._states: dict[str, ModuleState] = {}
        self._holders: list[tuple[str, Any, Any]] = []  # Optimizers and the like.
        self._values: list[tuple[Any, Any, Any]] = []
        self._loads: dict[str, ModuleLoad] = {}
        self._errors: list[str] = []

    def pair(self, target: Any, saved: Any, path: str = "") -> None:
        """Finds what the file has for each part of the state."""
        members = state_parts.members(target)
        if isinstance(target, nn.Module):
            self._states[path] = self._state_for(path, saved)
        elif state_parts.has_state(target):
            self._holders.append((path, target, saved))
        else:
            members = members or dict(target)
            saved = key_matching.entries(members, saved, lambda x: self._names_in(joined(path, x)))
            for key in saved.keys() & plain_values.plain_fields(target, members):
                self._values.append((vars(target), key, saved[key]))
            for key, member in members.items():
                if key not in saved:
                    self.result.missing_keys.append(joined(path, str(key)))
                elif state_parts.has_state(member) or state_parts.members(member):
                    self.pair(member, saved[key], joined(path, str(key)))
                elif isinstance(target, MutableMapping | list):
                    self._values.append((target, key, saved[key]))
                else:
                    self._errors.append(
                        f"'{joined(path, str(key))}' is in a {type(target).__name__}, which "
                        f"cannot be changed"
                    )

    def _state_for(self, path: str, saved: Any) -> ModuleState:
        root = self._roots[path]
        for name, module in root.named_modules(prefix=path):
            if _private.is_offloaded(module):
                raise LoadError(
                    f"Accelerate has offloaded '{name or '(root)'}', and would put its old weights "
                    "back in the next call; load first, and offload afterwards"
                )
        state = key_matching.state_for(saved, self._names_in(path))
        if not pretrained.has_rules(root):
            return state
        self._readings[path] = pretrained.Reading(root, state, self._is_published, self._undo)
        self._slots[path] = list(device_maps.slots_of(root, path))  # It may have untied some.
        return self._readings[path].state

    def _names_in(self, path: str) -> list[str]:
        names = [slot.path.removeprefix(f"{path}." if path else "") for slot in self._slots[path]]
        return names + _private.extra_state_keys(self._roots[path])

    def _refuse(self, path: str, holder: Any, error: Exception) -> None:
        cause = error if isinstance(error, native.Failure) else repr(error)
        self._errors.append(f"'{path}' does not suit its {type(holder).__name__}: {cause}")

    def verify(self, device_map: Any) -> None:
        """Checks what this rank will read. The ranks' slices together cover each tensor."""
        slots = self._used = [slot for path in self._states for slot in self._slots[path]]
        modules = [
            name
            for path, root in self._roots.items()
            for name, _ in root.named_modules(prefix=path, remove_duplicate=False)
        ]
        device_maps.choose_devices(slots, modules, device_map)
        self._unread = {slot.path for slot in slots if slot.device.type == "meta"}
        self._sources = {
            joined(path, key): x for path, state in self._states.items() for key, x in state.items()
        }
        known, holders, self._holders = (
            state_parts.names_by_identity(self._roots),
            self._holders,
            [],
        )
        for path, holder, saved in holders:
            try:
                is_optimizer = isinstance(holder, torch.optim.Optimizer)
                self._holders.append(
                    (path, holder, _numbered(holder, saved, known) if is_optimizer else saved)
                )
            except Exception as error:
                self._refuse(path, holder, error)
        self._values = [(x, key, _own_part(saved, x[key])) for x, key, saved in self._values]
        targets = {slot.path: slot.tensor for slot in slots}
        own = [
            _own_part(source, targets.get(key))
            for key, source in self._sources.items()
            if key not in self._unread
        ]
        needed: list[Stored] = []
        with_stored([own, [x for _, _, x in (*self._holders, *self._values)]], needed.append)
        readers.verify(needed)

    def prepare(self) -> None:
        blank = device_maps.place(self._used, self._sources.get, self._undo)
        filled = set()
        for path, state in self._states.items():
            skipped = {key for key in state if joined(path, key) in self._unread}
            load = self._loads[path] = ModuleLoad(
                self._roots[path], path, state, skipped, self._undo
            )
            keys = load.missing, load.unexpected
            if path in self._readings:
                keys = self._readings[path].unexcused(*keys)
            for all_keys, own in zip(self.result, keys, strict=True):
                all_keys.extend(joined(path, key) for key in own)
            self._errors += load.errors
            filled |= {joined(path, key) for key in load.filled}
        self._blank = [(names, way_back) for names, way_back in blank if filled.isdisjoint(names)]
        for path, holder, saved in self._holders:
            try:
                self._give(holder, with_stored(saved, Stored.read))
            except Exception as error:
                self._refuse(path, holder, error)
        self._values = [
            (target, key, _sliced_like(target[key], with_stored(x, Stored.read)))
            for target, key, x in self._values
        ]

    def _give(self, holder: Any, saved: Any) -> None:
        restore: Any
        backup: Any
        if isinstance(holder, torch.Generator):
            restore, backup = holder.set_state, holder.get_state()
        elif isinstance(holder, torch.optim.Optimizer):  # It replaces its state, and changes none.
            restore, backup = holder.load_state_dict, _parallel.own_optimizer_state(holder)
        else:
            own = holder.state_dict()
            restore, backup = holder.load_state_dict, copy.deepcopy(own)
            saved = _sliced_like(own, saved)
        self._undo.callback(restore, backup)
        with _parallel.guarding(True):
            restore(saved)

    def check(self, strict: bool) -> None:
        heads = {joined(path, key) for path, x in self._readings.items() for key in x.heads}
        unexpected = [key for key in self.result.unexpected_keys if key not in heads]
        problems = [
            f"{kind} keys: {_listed(keys)}"
            for kind, keys in (("missing", self.result.missing_keys), ("unexpected", unexpected))
            if keys and strict
        ]
        if self._errors:
            problems.append(_listed(self._errors))
        if problems:
            raise LoadError("it does not fit: " + "; ".join(problems))

    @property
    def resumes(self) -> bool:
        return any(isinstance(holder, torch.optim.Optimizer) for _, holder, _ in self._holders)

    def commit(self) -> None:
        for _, way_back in self._blank:
            way_back.close()
        self._undo.pop_all()
        copies = {key: pair for load in self._loads.values() for key, pair in load.copies.items()}
        readers.copy_all(copies.values())
        for target, key, value in self._values:
            old = target[key]
            if (
                isinstance(old, Tensor)
                and isinstance(value, Tensor)
                and not old.is_meta
                and (old.shape, old.dtype) == (value.shape, value.dtype)
            ):
                old.copy_(value)
            else:
                target[key] = records.like(old, value)
        for path, load in self._loads.items():
            load.finish()
            restore_choices(self._roots[path], path, self._states[path].choices)
        blank = {names[0] for names, _ in self._blank}
        for path, reading in self._readings.items():
            if all(x.path in blank for x in self._slots[path] if x.tensor.is_meta):
                reading.fill_buffers()
        if left := [x.path for x in self._used if x.path in blank and x.tensor.is_meta]:
            warnings.warn(
                f"these are not in the file, and stay on meta: {_listed(left)}", stacklevel=4
            )


def load(
    state: Any,
    path: PathLike,
    device_map: Mapping[str, device_maps.Device] | device_maps.Device | None = None,
    strict: bool = True,
) -> LoadResult:
    """Loads a file into `state`, in place. If it raises `LoadError`, nothing has changed.

    `state` is what `save` takes; a dict's plain values are replaced. `path` is a safetensors file,
    a Hugging Face folder, or a file from `torch.save`. `device_map` sends the parts at dotted paths
    to devices. Without `strict`, keys that are missing or unexpected are returned, not refused.
    If any of the state is sharded, every rank must call this.
    """
    return load_on(ranks_sharing(state), state, path, device_map, strict)[0]


def _rest(tree: Any, state: Any) -> dict[str, Any]:
    """The entries that the state does not have. Their tensors stay in the file until touched."""
    if not isinstance(tree, Mapping) or not isinstance(state, Mapping):
        return {}
    if state and (isinstance(tree, ModuleState) or not any(key in tree for key in state)):
        return {}  # The whole file was taken for a module's.
    rest = {key: value for key, value in tree.items() if key not in state}
    needed: list[Stored] = []
    with_stored(rest, needed.append)
    readers.verify(needed)
    return dict(with_stored(rest, lambda x: x.read() if x.is_array else x.view()))


def load_on(
    group: native.Group | None,
    state: Any,
    path: PathLike,
    device_map: Any,
    strict: bool,
    wants_rest: bool = False,
) -> tuple[LoadResult, dict[str, Any]]:
    """If one rank refuses the file, all do."""
    state_parts.check_state(state, "load")
    modules = dict(state_parts.modules_in(state))
    with (
        readers.refusing(os.fspath(path)),
        state_parts.gc_paused(),
        plain_trees(modules.values()) as roots,
        torch.no_grad(),
        _parallel.guarding(False),
        ExitStack() as undo,
    ):
        loading = _Load(dict(zip(modules, roots, strict=True)), undo, pretrained.is_published(path))
        shared = None if group is None else native.SharedFile(group, path)
        with _parallel.together(group, "loading a checkpoint", LoadError):
            tree = readers.read_tree(path if shared is None else shared.path)
            loading.pair(state, tree)
            loading.verify(device_map)
            rest = _rest(tree, state) if wants_rest else {}
        with _parallel.together(group, "loading a checkpoint", LoadError):
            loading.prepare()
            loading.check(strict)
            if loading.resumes and (states := readers.metadata_in(tree).get(native.RANDOM_KEY)):
                undo.callback(random_state.restore, random_state.snapshot())
                random_state.resume(states, 0 if group is None else group.rank)
        with _parallel.together(group, "loading a checkpoint"):
            try:
                loading.commit()
            except native.Failure as error:  # A `LoadError` would say that nothing has changed.
                raise RuntimeError(f"the load stopped part of the way: {error}") from None
    return loading.result, rest
