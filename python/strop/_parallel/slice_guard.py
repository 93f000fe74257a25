"""The Python side of the guard of slices, whose rules are in src/distributed/slices."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from strop import _private
from strop._native import native


@contextlib.contextmanager
def guarding(on: bool) -> Iterator[None]:
    """It is off for code that knows slices for what they are."""
    was_on = native.is_guarding()
    native.set_guarding(on)
    try:
        yield
    finally:
        native.set_guarding(was_on)


def _print(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    with guarding(False):
        return original(*args, **kwargs)


def _initialise(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Left alone, they would work out a fan from a slice's shape, or pass over an empty one."""
    if isinstance(tensor, Tensor) and (name := native.sliced_from(tensor)) is not None:
        raise RuntimeError(
            f"'{name}' is sharded, and an initialiser would see only this rank's slice of it; "
            "initialise it before it is sharded, or inside `with strop.gathered(model):`"
        )
    return original(tensor, *args, **kwargs)


def _copy(original: Callable[..., Tensor], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """Torch copies the storage, which is a whole unit's, and would lose the mark."""
    if type(tensor) is not Tensor or tensor.requires_grad or native.extent_of(tensor) is None:
        return original(tensor, memo)
    with guarding(True):
        return tensor.clone()


def _why_not_captured(tensor: Tensor) -> str | None:
    """A capture would hide its ops from the guard."""
    return native.sliced_from(tensor) and "it uses a slice of a sharded parameter"


@functools.cache
def _watch() -> None:
    native.guard_indexing(Tensor)
    native.guard_indexing(nn.Parameter)
    _private.intercept(Tensor, "__deepcopy__", _copy)
    _private.intercept_printing(_print)
    _private.intercept_initialisers(_initialise)
    _private.keep_from_dynamo(_why_not_captured)


def guard_slices(shards: native.Shards, count: int, group: native.Group) -> None:
    """Of the first `count` parameters, before they are adopted."""
    _watch()
    for number in range(count):
        native.guard_slice(shards, number, group)
