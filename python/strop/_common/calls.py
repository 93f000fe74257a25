"""Checks of what users pass as a model, and as the calls to make of it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from strop import _private
from strop._common import state_parts


def call_with(model: Callable[..., Any], call: Any) -> Any:
    """A call is a tuple of arguments, a dict of keywords, or one argument, such as some texts."""
    if isinstance(call, list) and call and all(isinstance(item, str) for item in call):
        return model(call)
    if isinstance(call, Mapping):
        return model(**call)
    return model(*call) if isinstance(call, tuple | list) else model(call)


def calls_in(data: Any, name: str) -> Iterable[Any]:
    if isinstance(data, Tensor | Mapping | str) or not isinstance(data, Iterable):
        raise TypeError(
            f"{name} must be an iterable of calls, not a {type(data).__name__}: "
            "for one call, pass [call]"
        )
    return data


def check_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"strop.{function} takes a torch.nn.Module, not a {type(model).__name__}")


def held_by(target: Any) -> dict[str, nn.Module]:
    """The modules that can be found by looking at a pipeline or a function, by their paths."""
    while isinstance(target, functools.partial) or hasattr(target, "__self__"):
        target = target.func if isinstance(target, functools.partial) else target.__self__
    held = dict(state_parts.modules_in(target))
    if (code := getattr(target, "__code__", None)) is not None:
        names = {name: target.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, target.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                names[name] = cell.cell_contents
        for name, value in names.items():
            if isinstance(value, nn.Module) or (callable(value) and not isinstance(value, type)):
                held |= dict(state_parts.modules_in(value, name))
    elif not isinstance(target, nn.Module | type | ModuleType):
        owners = (*reversed(type(target).__mro__), target)
        names = {name: x for each in owners for name, x in getattr(each, "__dict__", {}).items()}
        held |= {name: x for name, x in names.items() if isinstance(x, nn.Module)}
    return held


def models_in(target: Any, function: str) -> dict[str, nn.Module]:
    """A module, or those of a pipeline that are in no other, without `torch.compile`'s wrapper."""
    held = {path: _private.without_torch_compile(x) for path, x in held_by(target).items()}
    if not held:
        hint = '; for a function, use torch.compile(function, backend="strop")'
        raise TypeError(
            f"strop.{function} takes a torch.nn.Module or a pipeline that holds one, "
            f"not a {type(target).__name__}" + (hint if function == "compile" else "")
        )
    models: dict[str, nn.Module] = {}
    for path, module in held.items():
        if not any(module is part for model in models.values() for part in model.modules()):
            inside = set(map(id, module.modules()))
            models = {key: x for key, x in models.items() if id(x) not in inside} | {path: module}
    return models
