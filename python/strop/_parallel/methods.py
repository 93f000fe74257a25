"""The ways into a model that pass by its call: its other methods, and calls of its parts."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private
from strop._common.nested import mapped, tensors_in
from strop._native import native
from strop._parallel.data_parallel import DataParallel, MethodOverride, UnitCall, slice_of
from strop._parallel.method_reads import own_methods, reads_of
from strop._parallel.precision import cast
from strop._private import CALL, outside_dynamo, set_eval_frame

Holders = dict[int, int]  # The unit that holds each parameter, by their numbers.
_MARKING = "mark_forward_method"


class _Entrance(MethodOverride):
    """Gathers the units that hold these parameters, and sets the precision, unless a call around
    it has. Otherwise it is idle, and Dynamo does not see it."""

    gives_parameters = False  # Whether one that is among its results stays itself.

    def __init__(
        self,
        module: nn.Module,
        name: str,
        parallel: DataParallel,
        parameters: Iterable[nn.Parameter],
        holders: Holders,
        converts: bool = True,
    ) -> None:
        super().__init__(module, name, parallel)
        self._name, self._converts = name, converts and _is_lowered(parallel)
        self._was_outermost = False
        needs: dict[int, list[int]] = {}
        for number in (parallel.numbers[id(p)] for p in parameters if parallel.shards):
            needs.setdefault(holders[number], []).append(number)
        self._needs = sorted(needs.items())

    def _missing(self) -> list[int]:
        shards: Any = self.parallel.shards
        return [unit for unit, held in self._needs if native.shows_slices(shards, held)]

    def _is_outermost(self) -> bool:
        """A checkpoint's repeat of a call must do as that call did."""
        if _private.is_in_backward():
            return self._was_outermost and self.parallel.depth == 0
        self._was_outermost = self.parallel.depth == 0
        return self._was_outermost

    def is_idle(self) -> bool:
        return not (self._converts and self._is_outermost()) and not self._missing()

    @outside_dynamo
    def _run(self, module: Any, args: Any, kwargs: Any) -> Any:
        return getattr(type(module), self._name)(module, *args, **kwargs)

    def _runner(self) -> Callable[[Any, Any, Any], Any]:
        return self._run

    @outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handler = set_eval_frame(None)
        try:
            if not self.is_idle():
                return self._enter(handler, args, kwargs)
        finally:
            set_eval_frame(handler)
        return self._run(self.module(), args, kwargs)

    @outside_dynamo
    def _enter(self, handler: Any, args: Any, kwargs: Any) -> Any:
        parallel, missing, run = self.parallel, self._missing(), self._runner()
        converts = self._converts and self._is_outermost()
        precision = parallel.autocast if converts else None
        lowered = parallel.compute_dtype if converts and not parallel.pinned else None
        if missing and parallel.depth == 0 and not self.gives_parameters:
            parallel.check()
        with contextlib.ExitStack() as stack:
            calls = [stack.enter_context(_unit_call(parallel, unit)) for unit in missing]
            parallel.depth += 1
            stack.callback(setattr, parallel, "depth", parallel.depth - 1)
            if lowered is not None:
                args, kwargs = cast((args, kwargs), lowered, torch.float32)
            if precision is not None:
                finish = precision.outputs()
                args, kwargs = precision.inputs((args, kwargs))
                stack.enter_context(precision())
            set_eval_frame(handler)
            try:
                result = run(self.module(), args, kwargs)
            finally:
                set_eval_frame(None)
            if lowered is not None:
                result = self._changed(result, lambda x: cast(x, torch.float32, lowered))
            if precision is not None:
                result = self._changed(result, finish)
            shards: Any = parallel.shards
            for call in reversed(calls):
                result = self._changed(result, lambda x: x.clone() if shards.is_gathered(x) else x)
                for tensor in tensors_in(result):
                    shards.watch(tensor)
                call.close()
            return result

    def _changed(self, result: Any, change: Callable[[Tensor], Tensor]) -> Any:
        kept = nn.Parameter if self.gives_parameters else ()
        return mapped(result, lambda x: x if isinstance(x, kept) else change(x))


class _PartCall(_Entrance):
    """For a module that is no unit."""

    _start: Callable[[Any, Any, Any], Any] | None = None

    def _runner(self) -> Callable[[Any, Any, Any], Any]:
        module: Any = self.module()
        if self._start is None and not any(map(is_unit, module.modules())):
            shapes = [getattr(slice_of(p), "whole", p.shape) for p in module.parameters()]
            self._start = _private.trampoline((*map(type, module.modules()), *shapes))
        return self._start or self._run


class _Method(_Entrance):
    """It passes for the bound method, and like that keeps its module alive."""

    gives_parameters = True

    def __init__(self, module: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(module, name, *args, **kwargs)
        bound = MethodType(self.__func__, module)
        functools.update_wrapper(self, bound, updated=())
        self.__self__, self.__signature__ = module, inspect.signature(bound)


class _Generate(_Method):
    """A rank that has finished goes on giving the others its slices, until they have too."""

    def is_idle(self) -> bool:
        return not self._needs_others() and super().is_idle()

    def _needs_others(self) -> bool:
        parallel, shards = self.parallel, self.parallel.shards
        assert shards is not None
        return not (parallel.depth or parallel.wholly_pinned or native.is_joined(shards))

    @outside_dynamo
    def _enter(self, handler: Any, args: Any, kwargs: Any) -> Any:
        if not self._needs_others():
            return super()._enter(handler, args, kwargs)
        self.parallel.group.meet("generate() outside strop.gathered")
        self.parallel.check()  # A rank may make no call.
        with contextlib.closing(native.Join([self.parallel.shards])) as join:  # type: ignore[list-item]
            set_eval_frame(handler)
            try:
                result = self(*args, **kwargs)
            finally:
                set_eval_frame(None)
            join.stand_in()
            join.finish()
        return result


class _Marking(MethodOverride):
    """Fabric's `mark_forward_method`: the method is then one call of the root unit."""

    holders: Holders

    def __call__(self, method: Callable[..., Any] | str) -> None:
        root: Any = self.module()
        if not isinstance(method, str | MethodType | _Method):
            raise TypeError(f"expected a method or its name, not a {type(method).__name__}")
        name = method if isinstance(method, str) else method.__name__  # type: ignore[union-attr]
        if name == "forward":
            raise ValueError("forward needs no mark")
        if not isinstance(getattr(root, name, None), MethodType | _Method):
            raise AttributeError(f"{type(root).__name__} has no method '{name}'")
        # PEFT's models hand on the methods that they lack.
        owner, parallel = getattr(root, name).__self__, self.parallel
        if (
            (parallel.shards is None and not _is_lowered(parallel))
            or not isinstance(inspect.getattr_static(type(owner), name, None), FunctionType)
            or isinstance(vars(owner).get(name), MethodType)
            or (reads := reads_of(owner, name)).trains
        ):
            return
        kind = _Generate if isinstance(vars(owner).get(name), _Generate) else _Method
        kind(owner, name, parallel, [*_outside_units(root), *reads.parameters], self.holders)

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


def _is_lowered(parallel: DataParallel) -> bool:
    return parallel.autocast is not None or parallel.compute_dtype is not None


def _unit_call(parallel: DataParallel, unit: int) -> contextlib.ExitStack:
    assert parallel.shards is not None
    call = contextlib.ExitStack()
    parallel.shards.enter(unit)
    call.callback(parallel.shards.leave, unit)
    return call


def is_unit(module: nn.Module) -> bool:
    return isinstance(vars(module).get(CALL), UnitCall)


def _outside_units(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not is_unit(child):
            yield from _outside_units(child)


def _serve(module: nn.Module, parallel: DataParallel, holders: Holders) -> None:
    if not is_unit(module) and type(module).forward is not nn.Module.forward:
        _PartCall(module, CALL, parallel, _outside_units(module), holders)
    module_class: Any = type(module)
    for name in own_methods(module_class):
        if name in vars(module):
            continue
        reads = reads_of(module, name)
        # What it wrote would be rounded, and a step of training needs the slices.
        if reads.trains or (reads.writes and _is_lowered(parallel)):
            continue
        converts = bool(reads.parameters) or (reads.calls_layers and not name.startswith("_"))
        if name == "generate" and parallel.shards is not None:
            _Generate(module, name, parallel, reads.parameters, holders, converts)
        elif (reads.parameters and parallel.shards) or (converts and _is_lowered(parallel)):
            _Method(module, name, parallel, reads.parameters, holders)


def serve_methods(root: nn.Module, parallel: DataParallel, holders: Holders) -> None:
    """After the units have their calls."""
    if not hasattr(type(root), _MARKING):
        _Marking(root, _MARKING, parallel).holders = holders
    if parallel.shards is None and not _is_lowered(parallel):
        return
    _private.hide_idle_overrides(_Entrance)
    for module in root.modules():
        if next(module.parameters(), None) is not None:
            _serve(module, parallel, holders)
