"""`strop.compile` and `strop.restore`: they change how a module is called, and nothing else."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from strop import _private
from strop._common import buffers, generation
from strop._common.calls import call_with, calls_in, check_module
from strop._compiler.compiled_call import CompiledCall
from strop._native import native

Model = TypeVar("Model", bound=nn.Module)


def _warm_up(model: nn.Module, calls: list[Any]) -> None:
    """Dynamo tells apart three ways to call without gradients, and a server may use any.

    A model in training mode is called with gradients too, and keeps its running statistics.
    """
    ways = [(False, False, False), (True, False, False), (True, True, False)]
    trains = any(module.training for module in model.modules())
    ways += [(False, False, True)] * (trains and any(p.requires_grad for p in model.parameters()))
    with torch.random.fork_rng([]), buffers.preserved(model) if trains else nullcontext():
        for (inference, fresh_inputs, gradients), call in itertools.product(ways, calls):
            with torch.inference_mode(fresh_inputs):
                copied = _private.copy_tensors(
                    dict(call) if isinstance(call, Mapping) else call, gradients
                )
            with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
                call_with(model, copied)


def _called_directly(model: nn.Module) -> list[nn.Module]:
    """The model, and the modules in it that `generate` calls without going through it."""
    generators = [module for module in model.modules() if generation.generates(module)][:1]
    encoders = [x for x in map(generation.encoder_of, generators) if x is not None]
    return list(dict.fromkeys([model, *generators, *encoders]))


def _hook_of(module: nn.Module) -> CompiledCall:
    hook = _private.call_hook(module)
    if not isinstance(hook, CompiledCall):
        hook = CompiledCall(module)
        _private.set_call_hook(module, hook)
    return hook


def reach_callees(model: nn.Module, left_alone: Collection[nn.Module] = ()) -> None:
    """For a model that was compiled by other means, compiles what `generate` calls by itself."""
    if isinstance(_private.call_hook(model), CompiledCall):
        for module in _called_directly(model):
            if module not in left_alone:
                _hook_of(module)


def compile(
    model: Model, *, warmup: Iterable[Any] | None = None, zero_padding: bool | None = None
) -> Model:
    """Makes calls of `model` run on Strop's engine. Works in place, and returns `model`.

    Without `warmup`, each new kind of call is captured when it first comes. `warmup` is an iterable
    of calls, each a tensor, a tuple of arguments or a dict of keywords. They are run and captured
    now, and nothing is captured later: a call unlike them runs eagerly.

    With `zero_padding`, calls without gradients may skip the positions that the attention mask
    hides, and return zeros there. None keeps the earlier setting, which at first is off.
    """
    check_module(model, "compile")
    target = _private.without_torch_compile(model)
    calls = None if warmup is None else calls_in(warmup, "warmup")
    hooks = [_hook_of(module) for module in _called_directly(target)]
    if zero_padding is not None:
        hooks[0].set_zero_padding(bool(zero_padding))
    if calls is not None:
        for hook in hooks:
            hook.policy.may_capture = True
        _warm_up(target, list(calls))
        for hook in hooks:
            hook.policy.may_capture = False
    return model


def restore(model: Model) -> Model:
    """Makes `model` and every module in it plain eager again, in place. Returns `model`."""
    check_module(model, "restore")
    for module in model.modules():
        if isinstance(_private.call_hook(module), CompiledCall):
            _private.set_call_hook(module, None)
    for parameter in model.parameters():
        native.unwatch(parameter)
    return model
