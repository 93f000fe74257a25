"""Leaves a forked child no lock of a thread that it does not have.

A fork waits for another thread's capture, which has locks and patches of torch, and for its run of
the engine. Dynamo checks guards at moments that Strop cannot see, so the child frees those locks.
"""

import contextlib
import os
import threading

from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardManagerType, RootGuardManager

from strop._native import native
from strop._private import compatibility
from strop._private.aot import _patching


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks = contextlib.ExitStack()


_held = _Held()


@compatibility.or_give_up()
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


def _before() -> None:
    _take_locks()
    native.close_fork_gate()


def _in_parent() -> None:
    native.open_fork_gate()
    _held.locks.close()


def _in_child() -> None:
    native.open_fork_gate_in_child()
    _held.locks.close()
    _free_guards()


@compatibility.or_give_up()
def _free_guards() -> None:
    """Each check of a capture's guards lets go of the GIL, takes their mutex, and waits for the GIL
    again. So that is just where a busy thread is likely to be while another forks."""
    offsets: list[int | None] = []
    probe = RootGuardManager()
    probe.lambda_manager(
        python_lambda=lambda _: offsets.append(native.offset_of_held_mutex(probe)),
        source="",
        example_value=None,
        guard_manager_enum=GuardManagerType.GUARD_MANAGER,
    )
    probe.check({})
    if offsets[0] is not None:
        for guards in native.renew_mutexes(RootGuardManager, offsets[0]):
            guards.check({})  # Failing, it forgets the objects that the lost check was comparing.


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
