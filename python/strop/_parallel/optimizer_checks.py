"""Keeps optimizers and clipping from taking slices for whole parameters."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from strop import _private
from strop._common import random_state
from strop._native import native
from strop._parallel import muon, optimizer_state
from strop._parallel.data_parallel import parallel_models, ranks_sharing

_ELEMENTWISE = (
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)

_checked: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()
_stepping: "weakref.WeakSet[optim.Optimizer]" = weakref.WeakSet()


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
    if muon.is_torchs_muon(optimizer):
        return False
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


def check_optimizer(optimizer: optim.Optimizer) -> bool:
    """Whether it has slices. Refuses it if it cannot work on them, and else slices its state."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if not any(s.shards and id(p) in s.numbers for s in parallel_models for p in parameters):
        return False
    name = type(optimizer).__name__
    if isinstance(optimizer, optim.SparseAdam):
        raise TypeError(
            f"{name} needs sparse gradients, and those of a sharded model are dense; use the "
            "strategy 'replicate'"
        )
    if optimizer not in _checked and _needs_shapes(optimizer):
        raise TypeError(
            f"{name} needs whole parameters, and those of a sharded model are slices; use the "
            f"strategy 'replicate', or an optimizer that treats each element on its own, as AdamW"
        )
    _checked.add(optimizer)
    optimizer_state.slice_state(optimizer)
    return True


def _guarded(closure: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        native.set_guarding(True)
        loss = closure(*args, **kwargs)
        native.set_guarding(False)
        return loss

    return functools.wraps(closure, updated=())(run) if callable(closure) else closure


def _before_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
    has_slices = check_optimizer(optimizer)
    name = type(optimizer).__name__
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for parallel in parallel_models:
        if parallel.engine is None or held.isdisjoint(parallel.numbers):
            continue
        if parallel.pinned:
            raise RuntimeError(f"{name} cannot step inside strop.gathered")
        if parallel.depth and parallel.shards is not None:
            mine = (number for key, number in parallel.numbers.items() if key in held)
            if not all(native.shows_slices(parallel.shards, [number]) for number in mine):
                raise RuntimeError(
                    f"{name} cannot step inside a call or a method for which parameters are "
                    "gathered; step after it has returned"
                )
        if parallel.shards is not None and parallel.shards.holds_back():
            raise RuntimeError(
                f"{name} would step without the gradients that no_backward_sync has held back; "
                "run the last backward of a step outside it"
            )
    if not has_slices or not native.is_guarding():
        return None
    # It has passed its check, which its closure has not. If it raises, the next call of the model
    # turns the guard on again.
    native.set_guarding(False)
    _stepping.add(optimizer)
    closures = {key: _guarded(value) for key, value in kwargs.items() if key == "closure"}
    return (args[0], *map(_guarded, args[1:2]), *args[2:]), kwargs | closures


def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if any(parallel.depth for parallel in parallel_models):  # A method of the model is stepping.
        torch.clear_autocast_cache()
    if optimizer in _stepping:
        _stepping.remove(optimizer)
        native.set_guarding(True)


def _unscale(original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any) -> Any:
    """A gradient may overflow in one rank's slice alone, and all must then skip the step."""
    flags = original(scaler, optimizer, *args)
    if (group := ranks_sharing(optimizer)) is not None:
        for flag in flags.values():
            flag.copy_(group.gather_tensors("unscaling gradients", flag).amax(0))
    return flags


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
    """From now on. None of this does anything for other models."""
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))
    _private.intercept(optim.Optimizer, "state_dict", optimizer_state.state_dict)
    _private.intercept(optim.Optimizer, "load_state_dict", optimizer_state.load_state_dict)
    _private.intercept_muon(torch.compiler.disable(muon.step_muon))
    _private.intercept_unscaling(_unscale)
    _private.intercept_total_norm(torch.compiler.disable(_norm_over_ranks))
