"""How a module is called. `nn.Module.compile` attaches at the same place."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch._dynamo.eval_frame import skip_code as _skip_code
from torch._dynamo.variables import ConstantVariable, UnspecializedNNModuleVariable
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from strop._private import compatibility
from strop._private.devices import synchronise

CALL_HOOK = "_compiled_call_impl"


def skip_code(code: CodeType) -> None:
    """No capture starts in it."""
    with compatibility.or_give_up():
        _skip_code(code)


def call_hook(module: nn.Module) -> Any:
    return module.__dict__.get(CALL_HOOK)


def set_call_hook(module: nn.Module, hook: Callable[..., Any] | None) -> None:
    if hook is None:
        module.__dict__.pop(CALL_HOOK, None)
    else:
        module.__dict__[CALL_HOOK] = hook


def call_plainly(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks and `forward`. It is also where capture starts."""
    return self._call_impl(*args, **kwargs)


def with_own_code(function: Callable[..., Any], name: str) -> FunctionType:
    """Captures belong to a function's code, so this copy has its own. It has no globals."""
    code = function.__code__.replace(co_name=name)
    return FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__})


def all_calls_through(
    function: Callable[[nn.Module, Any, Any], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Takes the place of every module's `__call__`. Hooks would turn off torch's fast paths."""
    return mock.patch.object(
        nn.Module, "__call__", lambda self, *args, **kwargs: function(self, args, kwargs)
    )


def set_default_call_hook(function: Callable[[nn.Module, Any, Any], Any]) -> None:
    """For the modules that have none of their own."""

    def hook(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_impl(*args, **kwargs)
        return function(self, args, kwargs)

    nn.Module._compiled_call_impl = hook


class Stopwatch:
    """A call hook that times each call of its module, through `hook` if there is one."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.hook: Callable[..., Any] | None = None
        self.seconds = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        synchronise()  # What was queued before is not this module's.
        start = time.perf_counter()
        result = (self.hook or self._module._call_impl)(*args, **kwargs)
        synchronise()
        self.seconds += time.perf_counter() - start
        return result


_CALLER = nn.Module._wrapped_call_impl.__code__


def module_calling_hook() -> nn.Module | None:
    """For what a call hook calls. There is none if Dynamo has inlined the module's `__call__`."""
    frame = sys._getframe(3)
    return frame.f_locals["self"] if frame.f_code is _CALLER else None


def call_past_hook(default: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    """For a call hook: does what the module's `__call__` would have done without it."""
    frame = sys._getframe(2)
    module = frame.f_locals["self"] if frame.f_code is _CALLER else default()
    return module._call_impl(*args, **kwargs)


def is_inside_others_work() -> bool:
    """Whether this call is a piece of one that `torch.compile` or `torch.fx` has in hand, or one
    that a backward pass repeats."""
    return (
        eval_frame.get_eval_frame_callback() is not None
        or torch._C._current_graph_task_id() != -1
        or is_fx_symbolic_tracing()
    )


skip_code(call_past_hook.__code__)
skip_code(is_inside_others_work.__code__)


@functools.cache
@compatibility.or_give_up()
def hide_from_dynamo(kind: type) -> None:
    """Dynamo will trace and guard a module with a call hook of this kind as if it had none.

    It does so by itself only for a module with no other hook, and no `__call__` of its own.
    """
    variable: Any = UnspecializedNNModuleVariable
    method = "tp_getattro_impl" if "tp_getattro_impl" in vars(variable) else "var_getattr"
    original = getattr(variable, method)

    @functools.wraps(original)
    def attribute(self: Any, tx: Any, name: str) -> Any:
        if name == CALL_HOOK and isinstance(call_hook(self.value), kind):
            return ConstantVariable.create(None)
        return original(self, tx, name)

    setattr(variable, method, attribute)


@compatibility.or_give_up()
def watch_new_children(function: Callable[[nn.Module, str, Any], None]) -> None:
    """A capture may guard its key, which torch's own way would take from a counter."""
    hooks: Any = nn.modules.module._global_module_registration_hooks
    hooks.setdefault("strop", function)


def without_torch_compile(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped to make this module, or else the module."""
    # By name, so that checkpoints work wherever torch may move the class.
    is_wrapper = any(kind.__name__ == "OptimizedModule" for kind in type(module).__mro__)
    return module.get_submodule("_orig_mod") if is_wrapper else module


def may_be_computed_again() -> bool:
    """Whether a checkpoint, or a backward pass that repeats one, may be making this call."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or torch._C._current_graph_task_id() != -1
