"""A sharded model's whole parameters: `strop.gathered`, `state_dict` and `load_state_dict`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from strop import _private
from strop._common.calls import check_module
from strop._native import native
from strop._parallel.data_parallel import (
    DataParallel,
    MethodOverride,
    broadcast_buffers,
    parallel_models_in,
    remove_overrides,
    slice_of,
)
from strop._parallel.methods import is_unit
from strop._parallel.optimizer_state import serve_optimizer_states
from strop._private import LOAD, SAVE

Model = TypeVar("Model", bound=nn.Module)


@contextlib.contextmanager
def _pinned(
    parallel: DataParallel, numbers: list[int], what: str, keep: native.Keep
) -> Iterator[None]:
    assert parallel.shards is not None
    parallel.shards.pin(numbers, what)
    try:
        yield
    finally:
        parallel.shards.unpin(numbers, what, keep)


class _Ties:
    """The whole parameters in the latest state dict, so that tied ones stay one tensor."""

    def __init__(self) -> None:
        self._state: Any = lambda: None
        self._keys: dict[int, str] = {}

    def tie(self, state: dict[str, Any], key: str, parameter: Tensor) -> None:
        if self._state() is not state:
            self._state = (lambda: None) if type(state) is dict else weakref.ref(state)
            self._keys = {}
        state[key] = state.get(self._keys.setdefault(id(parameter), key), state[key])


class _Saving(MethodOverride):
    ties: _Ties

    def __call__(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        module: Any = self.module()
        save: Any = self.__func__
        own = _private.parameters_of(module)
        if id(module) in self.parallel.lists_slices:
            save(module, state, prefix, keep_vars)
            state.update({prefix + name: p for name, p in own.items() if p is not None})
            return
        numbers = self.parallel.numbers_in(module, recurse=False)
        with _pinned(self.parallel, numbers, "state_dict()", native.Keep.nothing):
            save(module, state, prefix, False)
        if type(module)._save_to_state_dict is nn.Module._save_to_state_dict:
            for name, parameter in own.items():
                if parameter is not None:
                    self.ties.tie(state, prefix + name, parameter)


class _Loading(MethodOverride):
    def __call__(self, state: dict[str, Any], prefix: str, facts: Any, *reports: Any) -> None:
        module: Any = self.module()
        numbers = self.parallel.numbers_in(module, recurse=False)
        for name in _private.parameters_of(module):
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and native.sliced_from(value) is not None:
                raise RuntimeError(
                    f"'{prefix}{name}' in this state dict is a slice, and must be whole; "
                    "make it inside `with strop.gathered(model):`, or copy_ it to the parameter"
                )
        facts = {**facts, "assign_to_params_buffers": False}  # It would drop the sharded ones.
        with _pinned(self.parallel, numbers, "load_state_dict()", native.Keep.own):
            self.__func__(module, state, prefix, facts, *reports)


def serve_state_dicts(root: nn.Module, parallel: DataParallel) -> None:
    ties = _Ties()
    for module in root.modules():
        if parallel.numbers_in(module, recurse=False):
            _Saving(module, SAVE, parallel).ties = ties
            _Loading(module, LOAD, parallel)


@contextlib.contextmanager
def listing_slices(root: nn.Module) -> Iterator[None]:
    """Makes `state_dict` give the sharded parameters themselves.

    Saving code of a module's own may compute with them, so all that is below it is gathered.
    """
    parallel_models, below = parallel_models_in(root), set()
    for module in root.modules() if parallel_models else ():
        if _private.has_own_saving(module):
            below |= set(module.modules())
    try:
        for parallel in parallel_models:
            if not parallel.pinned:
                parallel.lists_slices = {id(each) for each in root.modules() if each not in below}
        yield
    finally:
        for parallel in parallel_models:
            parallel.lists_slices = set()


def _is_rebuilt(root: nn.Module, parallel: DataParallel) -> bool:
    parts = [(slice_of(p), p) for p in root.parameters()]
    return len(parts) != len(parallel.parameters) or any(
        part is None or part.whole != p.shape for part, p in parts
    )


def _shard_again(root: nn.Module, parallel: DataParallel) -> None:
    """The old engine goes away with its pins, so the parameters stay whole until the new one."""
    assert parallel.again is not None
    units = [module for module in root.modules() if is_unit(module) and module is not root]
    remove_overrides(root, parallel)
    for parameter in root.parameters():
        parameter.grad = None
    parallel.again(root, units=units)
    if parallel.engine is not None and parallel.engine.buffers is not None:
        broadcast_buffers(root)


@contextlib.contextmanager
def _gathered(module: nn.Module, parallel: DataParallel) -> Iterator[None]:
    shards, numbers, was_whole = (
        parallel.shards,
        parallel.numbers_in(module),
        parallel.wholly_pinned,
    )
    assert shards is not None
    shards.pin(numbers, "strop.gathered")
    parallel.pinned += 1
    parallel.wholly_pinned = was_whole or len(numbers) == len(parallel.parameters)
    is_outermost_whole = parallel.wholly_pinned and parallel.pinned == 1
    keep: native.Keep | None = native.Keep.nothing
    try:
        yield
        serve_optimizer_states(parallel.group)
        if is_outermost_whole and (root := parallel.root()) is not None:
            answers = parallel.group.gather_texts(
                "the end of strop.gathered", str(_is_rebuilt(root, parallel))
            )
            if "True" in answers:
                keep = None
                return _shard_again(root, parallel)
        keep = native.Keep.rank_zero
    finally:
        parallel.pinned -= 1
        parallel.wholly_pinned = was_whole
        if keep is not None:
            shards.unpin(numbers, "the end of strop.gathered", keep)


@contextlib.contextmanager
def gathered(model: Model) -> Iterator[Model]:
    """Gives every rank the whole parameters of `model`, which may be a part of a sharded one.

    All ranks must enter and leave. In between, each may call the model as it likes, but not train
    it. Rank 0's changes to the parameters are kept, unless the block raises.
    """
    check_module(model, "gathered")
    with contextlib.ExitStack() as stack:
        for parallel in parallel_models_in(model):
            if parallel.shards is not None:
                stack.enter_context(_gathered(model, parallel))
        yield model
