"""A KV cache grows in place only while `generate` has it, because its strides are not eager's."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private


@dataclass
class _Generation:
    model: nn.Module
    cache: Any = None


class _Current(threading.local):
    generation: _Generation | None = None


_current = _Current()


def _cache_in(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))  # By Transformers' version.


def is_generates_own(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether this call has the first cache that the model got. A logits processor may call it
    with another."""
    generation, cache = _current.generation, _cache_in(kwargs)
    if generation is None or generation.model is not model or not hasattr(cache, "__dict__"):
        return False
    if generation.cache is None:
        generation.cache = cache
    return generation.cache is cache


def _with_eagers_strides(value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value
    if isinstance(value, Tensor):
        if value.dim() == 4 and _private.is_copy_on_write(value):
            with torch.inference_mode(value.is_inference()):
                seen[id(value)] = value, value.clone(memory_format=torch.contiguous_format)
    elif type(value) is list:
        value[:] = [_with_eagers_strides(item, seen) for item in value]
    elif type(value) is tuple:
        seen[id(value)] = value, tuple(_with_eagers_strides(item, seen) for item in value)
    elif not callable(value):
        table = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        table.update({key: _with_eagers_strides(item, seen) for key, item in table.items()})
    return seen[id(value)][1]


@functools.cache
def watch_generate(is_compiled: Callable[[nn.Module], bool]) -> None:
    from transformers import GenerationMixin

    original: Any = GenerationMixin.generate

    @functools.wraps(original)
    def generate(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_compiled(model):
            return original(model, *args, **kwargs)
        outer, mine, result = _current.generation, _Generation(model), None
        try:
            _current.generation = mine
            result = original(model, *args, **kwargs)
            return result
        finally:
            _current.generation = outer
            if not isinstance(result, Tensor) or _cache_in(kwargs) is not None:
                _with_eagers_strides(mine.cache, {})

    GenerationMixin.generate = generate  # type: ignore[method-assign,assignment,unused-ignore]
