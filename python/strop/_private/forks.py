"""Makes `fork` wait for another thread's capture.

The child would have the capture's locks and its patches of torch, and no thread to undo them.
"""

import contextlib
import os
import threading

from torch._dynamo import convert_frame

from strop._private.aot import _patching


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks = contextlib.ExitStack()


_held = _Held()


def _take_locks() -> None:
    """Tracing may take them in either order, so this never waits while it has one."""
    first, second = convert_frame.compile_lock, _patching
    while True:
        _held.locks.enter_context(first)
        if second.acquire(blocking=False):
            _held.locks.callback(second.release)
            return
        _held.locks.close()
        first, second = second, first


def _release_locks() -> None:
    _held.locks.close()


os.register_at_fork(
    before=_take_locks, after_in_parent=_release_locks, after_in_child=_release_locks
)
