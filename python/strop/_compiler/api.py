"""`strop.compile` and `strop.restore`: they change how a module is called, and nothing else."""

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from strop import _private
from strop._common import buffers
from strop._common.calls import call_with, calls_in, models_in
from strop._compiler import capturing
from strop._compiler.compiled_call import CompiledCall
from strop._compiler.reporting import EngineModule
from strop._native import native

Model = TypeVar("Model")


def _warm_up(target: Any, model: nn.Module, calls: list[Any]) -> None:
    """Dynamo tells apart three ways to call without gradients, and a server may use any.

    A model in training mode is called with gradients too, and keeps its running statistics.
    `model` has all the modules that `target` holds.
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
                call_with(target, copied)


class _FirstMiss:
    """Warns of the first valid call that a warm-up did not cover, in any of its modules."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, failing_guard: Callable[[], str]) -> None:
        if not self._has_warned:
            name, guard = type(native.current_hook().policy.module()).__name__, failing_guard()
            how = f"it differs in this: {guard}" if guard else "the warm-up never made such a call"
            capturing.current.if_valid.append(lambda: self._warn(name, how))

    def _warn(self, name: str, how: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"a call of {name} is unlike those of Strop's warm-up, and ran eagerly; {how}. Add "
                "such a call to the warm-up. strop.explain counts later ones, which do not warn",
                stacklevel=6,
            )


def _hooks_in(model: nn.Module) -> list[CompiledCall]:
    return [x for x in map(_private.call_hook, model.modules()) if isinstance(x, CompiledCall)]


def _capture_now(model: nn.Module, run: Callable[[], object], is_empty: bool) -> None:
    """Captures while `run` runs, and never afterwards, unless that would leave nothing compiled.

    A warm-up that `is_empty` only keeps what earlier calls have captured.
    """
    hooks = _hooks_in(model)
    before = 0 if is_empty else sum(hook.cache.engine_calls for hook in hooks)
    in_background = [hook for hook in hooks if hook.policy.in_background]
    for hook in hooks:
        hook.policy.may_capture = True
        hook.set_background(False)
    try:
        run()
    finally:
        for hook in in_background:
            hook.set_background(True)
    hooks = _hooks_in(model)  # It may have added modules.
    if sum(hook.cache.engine_calls for hook in hooks) == before:
        reasons = dict.fromkeys(x for hook in hooks for x in hook.cache.eager_calls if x)
        was_called = any(hook.cache.eager_calls for hook in hooks)
        cause = "ran only eagerly" if was_called else "called no module of this model"
        warnings.warn(
            f"Strop's warm-up {'; '.join([cause, *reasons])}, so it has prepared nothing. "
            "Calls will be captured as they come",
            stacklevel=3,
        )
        return
    on_miss = _FirstMiss()
    for hook in hooks:
        hook.policy.may_capture, hook.policy.on_miss = hook.policy.in_background, on_miss


def _reach(module: nn.Module, parent: CompiledCall, left_alone: Collection[int] = ()) -> None:
    """Gives a child's hook to the module, and to each one in it, unless it has a hook."""
    pending, seen = [(module, parent)], set(left_alone)
    while pending:
        module, parent = pending.pop()
        hook = _private.call_hook(module)
        # A parametrization is called by reading an attribute. The others are compiled already.
        if (
            id(module) in seen
            or isinstance(module, ParametrizationList | EngineModule)
            or _private.without_torch_compile(module) is not module
            or not isinstance(hook, CompiledCall | None)
        ):
            continue
        seen.add(id(module))
        if hook is None:
            hook = CompiledCall(module, is_child=True)
            hook.follow(parent)
            _private.set_call_hook(module, hook)
        pending += [(child, hook) for child in module.children()]


def _reach_new_child(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_dynamo_compiling() or child is None:
        return
    if isinstance(hook := _private.call_hook(parent), CompiledCall):
        _reach(child, hook)


def reach_children(model: nn.Module, left_alone: Iterable[nn.Module] = ()) -> None:
    """If the model is compiled, so are the calls that other code makes of the modules in it."""
    if isinstance(hook := _private.call_hook(model), CompiledCall):
        _private.watch_new_children(_reach_new_child)
        _reach(model, hook, [id(module) for module in left_alone if module is not model])


def _compile(model: nn.Module) -> CompiledCall:
    hook = _private.call_hook(model)
    if not isinstance(hook, CompiledCall):
        hook = CompiledCall(model)
        _private.set_call_hook(model, hook)
    elif hook.is_child:
        hook.is_child, hook.was_passed_over, hook.policy.may_capture = False, False, True
    reach_children(model)
    return hook


def compile(
    model: Model,
    *,
    warmup: Iterable[Any] | Callable[[], object] | None = None,
    zero_padding: bool | None = None,
    background: bool | None = None,
) -> Model:
    """Makes calls of `model`, and of the modules in it, run on Strop's engine.

    `model` is a module, or a pipeline that holds modules. Works in place, and returns `model`.

    Without `warmup`, each new kind of call is captured when it first comes. `warmup` is a function
    that uses the model as it is served, or an iterable of calls, each a tensor, a tuple of
    arguments or a dict of keywords. They are run and captured now, and nothing is captured later:
    a call unlike them runs eagerly, and the first one warns.

    With `zero_padding`, calls without gradients may skip the positions that the attention mask
    hides, and return zeros there.

    With `background`, a call that needs a capture runs eagerly while another thread captures it,
    after a warm-up too. For both, None keeps the earlier setting, which at first is off.
    """
    models = list(models_in(model, "compile").values())
    function = warmup if callable(warmup) and not isinstance(warmup, Iterable) else None
    calls = [] if warmup is None or function is not None else list(calls_in(warmup, "warmup"))
    for hook in map(_compile, models):
        if zero_padding is not None:
            hook.set_zero_padding(bool(zero_padding))
    for hook in (x for root in models for x in _hooks_in(root)) if background is not None else ():
        hook.set_background(bool(background))
        hook.policy.may_capture |= bool(background)
    if warmup is not None:
        whole = nn.ModuleList().eval().extend(models)
        target = models[0] if isinstance(model, nn.Module) else model
        run = functools.partial(_warm_up, target, whole, calls) if function is None else function
        _capture_now(whole, run, is_empty=function is None and not calls)
    return model


def restore(model: Model) -> Model:
    """Makes a module or a pipeline, and every module in it, plain eager again. Returns `model`."""
    for root in models_in(model, "restore").values():
        for module in root.modules():
            if isinstance(_private.call_hook(module), CompiledCall):
                _private.set_call_hook(module, None)
        for parameter in root.parameters():
            native.unwatch(parameter)
    return model
