"""Keeps optimizers and clipping from taking slices for whole parameters."""

import functools
import inspect
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from strop import _private
from strop._common import random_state
from strop._native import native
from strop._parallel.data_parallel import Slice, parallel_models, slice_of

_ELEMENTWISE = (
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)

_checked: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()


def is_whole_state(name: str, value: Any, part: Slice) -> bool:
    """Whether this state has an element for each one of the whole parameter."""
    shape = getattr(value, "shape", None)
    return shape is not None and native.is_state_by_element(str(name), tuple(shape), part.whole)


def _trained(
    optimizer: optim.Optimizer,
    group: dict[str, Any],
    start: list[Tensor],
    steps: list[list[Tensor]],
) -> list[Tensor]:
    """The parameters after these steps by an optimizer like this one."""
    parameters: list[Tensor] = [nn.Parameter(x) for x in start]
    accepted = inspect.signature(type(optimizer)).parameters
    given = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    twin: Any = type(optimizer)(parameters, **given)
    options = twin.param_groups[0]
    options |= {key: x for key, x in group.items() if isinstance(x, bool) and key in options}
    if options.get("lr") is not None:
        options["lr"] = 0.01  # A warm-up may have it at zero.
    getattr(twin, "train", int)()
    for gradients in steps:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        twin.step()
    return parameters


def _needs_shapes(optimizer: optim.Optimizer) -> bool:
    """One that is not known is tried on a small matrix, whole and in pieces."""
    kind = type(optimizer)
    if any(native.is_known_to_need_shapes(base.__name__) for base in kind.__mro__):
        return True
    inner = [x for x in vars(optimizer).values() if isinstance(x, optim.Optimizer)]
    if kind in _ELEMENTWISE or inner:
        return any(map(_needs_shapes, inner))
    try:
        with random_state.forked(), torch.device("cpu"), torch.enable_grad():
            for group in optimizer.param_groups:
                if not native.treats_elements_alone(functools.partial(_trained, optimizer, group)):
                    return True
    except Exception as error:
        warnings.warn(
            f"{kind.__name__} gets slices of the parameters, which is right only if it treats each "
            f"element on its own, and that could not be tried: {error}",
            stacklevel=2,
        )
    return False


def check_optimizer(optimizer: optim.Optimizer) -> None:
    """Refuses one that cannot work, and slices the state that it made for whole parameters."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    mine = [s for s in parallel_models if s.engine and any(id(p) in s.numbers for p in parameters)]
    name = type(optimizer).__name__
    if any(s.shards for s in mine) and isinstance(optimizer, optim.SparseAdam):
        raise TypeError(f"{name} needs sparse gradients, and the ranks average them as dense ones")
    if not any(parallel.shards for parallel in mine):
        return
    if optimizer not in _checked and _needs_shapes(optimizer):
        raise TypeError(
            f"{name} needs whole parameters, and those of a sharded model are slices; use the "
            f"strategy 'replicate', or an optimizer that treats each element on its own, as AdamW"
        )
    _checked.add(optimizer)
    for parameter, state in optimizer.state.items():
        if isinstance(state, dict) and (part := slice_of(parameter)) and part.whole != part.shape:
            for key, value in state.items():
                if isinstance(value, Tensor) and is_whole_state(key, value, part):
                    state[key] = part.of(value).clone()


def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    check_optimizer(optimizer)
    name = type(optimizer).__name__
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for parallel in parallel_models:
        if parallel.engine is None or held.isdisjoint(parallel.numbers):
            continue
        if parallel.pinned:
            raise RuntimeError(f"{name} cannot step inside strop.gathered")
        if parallel.shards is not None and parallel.shards.holds_back():
            raise RuntimeError(
                f"{name} would step without the gradients that no_backward_sync has held back; "
                "run the last backward of a step outside it"
            )


def _norm_over_ranks(tensors: list[Tensor], order: float) -> Tensor | None:
    """None unless some are sharded parameters, or their gradients."""
    groups = {
        id(x): parallel.group
        for parallel in parallel_models
        if parallel.shards is not None
        for p in parallel.parameters
        for x in (p.grad, None if parallel.pinned else p)
        if x is not None
    }
    slices = [x for x in tensors if id(x) in groups]
    if not slices:
        return None
    whole = [x for x in tensors if id(x) not in groups]
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors)).to_real()
    return groups[id(slices[0])].total_norm(slices, whole, order).to(slices[0].device, dtype)


@functools.cache
def watch() -> None:
    """From now on. Neither hook does anything for other models."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    _private.intercept_total_norm(torch.compiler.disable(_norm_over_ranks))
