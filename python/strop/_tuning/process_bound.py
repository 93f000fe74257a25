"""Other runtimes' threads do not survive a fork, and their destructors would wait for them."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

_Owner = TypeVar("_Owner")
_Call = Callable[..., Sequence[Tensor]]

_owners: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _leak_owners() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _owners.clear()


os.register_at_fork(after_in_child=_leak_owners)


def leaked_by_children(owner: _Owner) -> _Owner:
    """A forked child never destroys this owner of threads, even as it exits."""
    _owners.add(owner)
    return owner


def in_this_process(call: _Call) -> _Call:
    """In a forked child the result fails, which gives its calls to the engine."""
    process = os.getpid()
    leaked_by_children(call)

    def checked(*inputs: Tensor) -> Sequence[Tensor]:
        if os.getpid() != process:
            raise RuntimeError("its threads stayed in the process that this one was forked from")
        return call(*inputs)

    return checked
