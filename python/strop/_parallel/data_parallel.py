"""A model on several ranks: what stands around its calls, and which tensors are slices."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from strop import _private
from strop._common.nested import mapped, tensors_in
from strop._common.state_parts import members
from strop._compiler import CompiledCall
from strop._native import native
from strop._parallel.meta_init import is_blank
from strop._parallel.precision import Precision, cast
from strop._parallel.sparse_gradients import accept_sparse_gradients, densify_for, sparse_tables
from strop._private import CALL, outside_dynamo, set_eval_frame

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Mesh: TypeAlias = "Sequence[int] | DeviceMesh | None"


def set_mesh(group: native.Group, device_mesh: Mesh) -> None:
    """Takes `(replicas, shards)`, or a `DeviceMesh` of that shape."""
    if device_mesh is None:
        return
    shape: Any = device_mesh
    if isinstance(ranks := getattr(device_mesh, "mesh", None), Tensor):
        if ranks.flatten().tolist() != sorted(ranks.flatten().tolist()):
            raise ValueError(f"device_mesh must have its ranks in order, unlike {ranks.tolist()}")
        shape = (1, *ranks.shape) if ranks.ndim == 1 else tuple(ranks.shape)
    if not isinstance(shape, Sequence) or [type(x) for x in shape] != [int, int]:
        raise TypeError(f"device_mesh must be (replicas, shards), not {device_mesh!r}")
    try:
        group.set_mesh(*shape)
    except native.Failure as error:
        raise ValueError(str(error)) from None


@dataclass(eq=False)
class DataParallel:
    """It lives as long as the model, which it holds weakly."""

    root: "weakref.ref[nn.Module]"
    group: native.Group
    parameters: list[nn.Parameter]
    engine: native.DataParallel | None = None  # One rank has nothing to exchange.
    autocast: Precision | None = None
    compute_dtype: torch.dtype | None = None
    blank: dict[str, Tensor] = field(default_factory=dict)  # Left without values by `meta`.
    pinned: int = 0  # How many `gathered` contexts are open.
    wholly_pinned: bool = False
    lists_slices: set[int] = field(default_factory=set)  # Modules, while a checkpoint is made.
    again: Callable[..., object] | None = None  # Shards the model anew.
    depth: int = 0

    def __post_init__(self) -> None:
        self.numbers = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        parallel_models.add(self)
        if isinstance(self.engine, native.Replicas) and (root := self.root()) is not None:
            for table in sparse_tables(root):
                self.engine.expect_sparse(self.numbers[id(table)])
            accept_sparse_gradients()
            _densify_before_steps()

    @property
    def shards(self) -> native.Shards | None:
        return self.engine if isinstance(self.engine, native.Shards) else None

    def numbers_in(self, module: nn.Module, recurse: bool = True) -> list[int]:
        found = (self.numbers.get(id(p)) for p in module.parameters(recurse))
        return [number for number in found if number is not None]

    def check(self) -> None:
        native.set_guarding(True)  # A step that raised has left it off.
        if self.blank and not self.pinned:
            flags = torch.tensor([x.numel() > 0 and is_blank(x) for x in self.blank.values()])
            flags = self.group.gather_tensors("the first call", flags).any(0)
            self.blank = {k: x for (k, x), f in zip(self.blank.items(), flags, strict=True) if f}
            if self.blank:
                raise RuntimeError(
                    f"these were built on meta, and have been neither initialised nor loaded: "
                    f"{', '.join(self.blank)}; give their modules reset_parameters, or pass init="
                )
        root = self.root()
        if root is None or self.engine is None or self.pinned or not torch.is_grad_enabled():
            return
        for name, parameter in root.named_parameters():
            if parameter.requires_grad and id(parameter) not in self.numbers:
                raise RuntimeError(
                    f"'{name}' was added or replaced after the model was set up, so the ranks "
                    "would each train their own; change the model first, or inside strop.gathered"
                )


parallel_models: "weakref.WeakSet[DataParallel]" = weakref.WeakSet()


@functools.cache
def _densify_before_steps() -> None:
    def densify(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parallel in parallel_models:
            if isinstance(parallel.engine, native.Replicas):
                densify_for(optimizer, parallel.numbers)

    register_optimizer_step_pre_hook(torch.compiler.disable(densify))


class Slice(NamedTuple):
    """Where a sharded parameter's elements on this rank lie among all of them."""

    whole: tuple[int, ...]
    begin: int
    shape: tuple[int, ...]
    parallel: DataParallel

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[self.begin : self.begin + self.shape[-1]].view(self.shape)


def slice_of(parameter: object) -> Slice | None:
    for parallel in parallel_models:
        if (
            parallel.shards is not None
            and (number := parallel.numbers.get(id(parameter))) is not None
        ):
            whole, begin, shape = parallel.shards.slice(number)
            return Slice(tuple(whole), begin, tuple(shape), parallel)
    return None


def ranks_sharing(state: Any) -> native.Group | None:
    """The ranks over which some of the state is sharded."""
    if not any(parallel.shards for parallel in parallel_models):
        return None
    found: Any = [state]
    if isinstance(state, nn.Module):
        found = state.parameters()
    elif isinstance(state, torch.optim.Optimizer):
        found = (p for group in state.param_groups for p in group["params"])
    elif (parts := state if isinstance(state, Mapping) else members(state)) is not None:
        return next(filter(None, map(ranks_sharing, parts.values())), None)
    return next((part.parallel.group for part in map(slice_of, found) if part), None)


def parallel_models_in(module: nn.Module) -> list[DataParallel]:
    """Those that the module is a part of, or has as parts. Their order is the same on all ranks."""
    held = (
        x for each in module.modules() for x in vars(each).values() if isinstance(x, MethodOverride)
    )
    return list(dict.fromkeys(each.parallel for each in held))


def broadcast_buffers(module: nn.Module) -> None:
    """From now on, as in DDP, the ranks begin a call with the first one's buffers."""
    for parallel in parallel_models_in(module):
        if parallel.engine is not None:
            parallel.engine.buffers = functools.partial(_buffers_of, parallel.root)


def _buffers_of(root: "weakref.ref[nn.Module]") -> list[Tensor]:
    return [] if (module := root()) is None else list(module.buffers())


class MethodOverride:
    """An attribute of one module that takes the place of a method of its class."""

    def __init__(self, module: nn.Module, name: str, parallel: DataParallel) -> None:
        self.module, self.parallel = weakref.ref(module), parallel
        self.__func__: Any = getattr(type(module), name, None)
        vars(module)[name] = self
        if name != "__getstate__":
            _Copying(module, "__getstate__", parallel)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """For modules that copy their attributes themselves."""
        self.check_whole()
        return functools.partial(self.__func__, memo[id(self.module())])

    def check_whole(self) -> None:
        module: Any = self.module()
        for name, parameter in module.named_parameters():
            if (part := slice_of(parameter)) is not None and (
                not self.parallel.pinned or parameter.shape != part.whole
            ):
                raise RuntimeError(
                    f"a copy or a pickle of this {type(module).__name__} would have only a slice "
                    f"of '{name}'; make it inside `with strop.gathered(model):`"
                )


class _Copying(MethodOverride):
    """Copies and pickles are plain modules."""

    def __call__(self) -> Any:
        self.check_whole()
        state = self.__func__(self.module())
        return {key: value for key, value in state.items() if not isinstance(value, MethodOverride)}


def remove_overrides(root: nn.Module, parallel: DataParallel) -> None:
    for module in root.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, MethodOverride) and value.parallel is parallel:
                del vars(module)[name]
    parallel_models.discard(parallel)


class UnitCall(MethodOverride):
    """Runs a unit's hooks and `forward` with its parameters gathered.

    Whoever compiles the model, before or after, has Dynamo stop here and start again inside.
    """

    def __init__(
        self, module: nn.Module, parallel: DataParallel, number: int, is_leaf: bool
    ) -> None:
        super().__init__(module, CALL, parallel)
        self.number = number
        self.names: list[tuple[str, str, str]] = []
        self._run = _private.call_by_class
        if is_leaf:
            shapes = [getattr(slice_of(p), "whole", p.shape) for p in module.parameters()]
            self._run = _private.trampoline((*map(type, module.modules()), *shapes))
        for hook in map(_private.call_hook, module.modules()):
            if isinstance(hook, CompiledCall):
                hook.policy.may_capture = True  # What a warm-up captured no longer fits.
        hook = _private.call_hook(module)
        if not isinstance(hook, CompiledCall | None):  # `nn.Module.compile` has bound the method.
            self._run = outside_dynamo(lambda _, args, kwargs: hook(*args, **kwargs))
            _private.set_call_hook(module, None)

    @outside_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = set_eval_frame(None)
        parallel, module = self.parallel, self.module()
        is_outermost = parallel.depth == 0
        try:
            with contextlib.ExitStack() as stack:
                if is_outermost and (self.number == 0 or parallel.blank):
                    parallel.check()
                if parallel.engine is not None and not parallel.wholly_pinned:
                    if self.number == 0:
                        parallel.engine.share_buffers()
                    parallel.engine.enter(self.number)
                    stack.callback(parallel.engine.leave, self.number)
                parallel.depth += 1
                stack.callback(setattr, parallel, "depth", parallel.depth - 1)
                lowered = None if parallel.pinned else parallel.compute_dtype
                if lowered is not None:
                    args, kwargs = cast((args, kwargs), lowered, torch.float32)
                finish = None
                if (precision := parallel.autocast) and (is_outermost or self.number == 0):
                    finish = precision.outputs()
                    args, kwargs = precision.inputs((args, kwargs))
                    stack.enter_context(precision())
                set_eval_frame(handler)
                try:
                    result = self._run(module, args, kwargs)  # type: ignore[arg-type]
                finally:
                    set_eval_frame(None)
                if lowered is not None and self.number == 0:
                    result = cast(result, torch.float32, lowered)
                if finish is not None and self.number == 0:
                    result = finish(result)
                return self._hand_over(result)
        finally:
            set_eval_frame(handler)

    def _hand_over(self, result: Any) -> Any:
        engine, shards = self.parallel.engine, self.parallel.shards
        if shards is not None and not self.parallel.wholly_pinned:
            result = mapped(result, lambda x: x.clone() if shards.is_gathered(x) else x)
        if engine is not None and not self.parallel.wholly_pinned:
            for tensor in tensors_in(result):
                engine.watch(tensor)
        return result
