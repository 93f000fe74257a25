"""What is known of a compiled module, of a function, and of a call that needs a capture."""

import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from strop import _private
from strop._common.snapshot import Snapshot
from strop._compiler.capturing import stored


@dataclass
class _Streak:
    """Captures in a row for one reason: the sign of state that changes on every call."""

    subject: str = ""
    count: int = 0
    seconds: float = 0

    def is_too_long(self) -> bool:
        return self.count >= 16 or (self.count >= 4 and self.seconds >= 10)


@dataclass
class Policy:
    """One compiled module's say in capturing, and what it has been told."""

    module: "weakref.ref[nn.Module]"
    may_capture: bool = True
    # After a warm-up. It gets a function that gives the failing guard, or "" with no capture.
    on_miss: Callable[[Callable[[], str]], None] | None = None
    in_background: bool = False
    needs_whole_graphs: bool = False  # For another backend.
    traces_hooks: bool = True
    traced: int = 0  # How many captures were made for it,
    loaded: int = 0  # and how many came from the cache.
    recompiles: list[str] = field(default_factory=list)
    captured: set[int] = field(default_factory=set)  # The addresses of code.
    streaks: dict[int, _Streak] = field(default_factory=dict)  # By the address of the code.

    def stored_key(self, frame: _private.Frame) -> str | None:
        """The key under which the frame's captures are kept on disk, if they are."""
        module = None if self.needs_whole_graphs else self.module()
        return None if module is None else stored.key_for(frame, module)

    def untraced_hooks(self) -> list[FunctionType]:
        module = self.module()
        return [] if self.traces_hooks or module is None else _private.hook_functions(module)

    def note_recompile(self, code: CodeType, reason: str, seconds: float) -> None:
        self.recompiles.append(reason)
        subject = re.split(" ==|[.,] expected", reason)[0]
        streak = self.streaks.get(id(code))
        if streak is None or streak.subject != subject:
            streak = self.streaks[id(code)] = _Streak(subject)
        streak.count += 1
        streak.seconds += seconds
        if streak.is_too_long() and self.traces_hooks:
            # Most often a hook is adding to a list. Hooks then run in Python, between programs.
            self.traces_hooks = False
            if self.untraced_hooks():
                del self.streaks[id(code)]


@dataclass
class History:
    """What has been learnt about one function, whichever module ran it."""

    is_dynamic: bool = False
    images: list[Any] | None = None  # Their sizes in the first capture, without the batch.
    counters: list[str] = field(default_factory=list)  # Integer attributes that have changed.
    lists: set[str] = field(default_factory=set)  # Inputs that hold the ids of lists.
    failures: list[str] = field(default_factory=list)
    ready: list[Any] = field(default_factory=list)  # Made in the background, and not used yet.
    uncopied: set[int] = field(default_factory=set)  # What a snapshot must not copy, by address.
    needs_true_batch: bool = False  # A capture for two did not serve one.
    has_brief: bool = False  # Some capture has no whole graph.
    skip: Any = None  # Dynamo's verdict on a function that it cannot capture.

    def usable(self) -> list[Any]:
        return [outcome for outcome in self.ready if not _private.was_reset(outcome)]


@dataclass
class Call:
    """One that no capture fits."""

    frame: _private.Frame
    state: Any
    policy: Policy
    history: History
    has_run: bool  # The module has been on the engine before.
    snapshot: Snapshot | None = None  # If the frame is one.
    stored_key: str | None = None  # Once it has been looked for on disk.


class _Current(threading.local):
    def __init__(self) -> None:
        # A bad input makes capture fail too, and must not spoil it for good ones. So a failure
        # counts only when the eager call has ended without an error.
        self.if_valid: list[Callable[[], None]] = []


current = _Current()
