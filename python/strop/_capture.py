"""Decides which frames Dynamo captures for `strop.compile`, and with which sizes symbolic."""

import re
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from strop import _private, _whole_ops
from strop._backend import Backend, first_line
from strop._native import native

MOST_CAPTURES = 32  # Of one function.
MOST_REPEATS = 6  # In a row, for one reason: the sign of state that changes on every call.
MOST_FAILURES = 3  # In a row, of captures of calls that then ran without error.

_MODE = re.compile("dispatch key set mismatch|GLOBAL_STATE")


@dataclass
class Policy:
    """One compiled module's say in capturing, and what it has been told."""

    may_capture: bool = True
    recompiles: list[str] = field(default_factory=list)


@dataclass
class _History:
    reasons: list[str] = field(default_factory=list)
    is_dynamic: bool = False
    failures: int = 0
    refusal: str | None = None
    skip: Any = None  # Dynamo's verdict on a function that it cannot capture.

    def count_failure(self, reason: str) -> None:
        self.failures += 1
        if self.failures >= MOST_FAILURES:
            self.refusal = reason


class _Current(threading.local):
    def __init__(self) -> None:
        self.policy: Policy | None = None
        # A bad input makes capture fail too, and must not spoil it for good ones. So a failure
        # counts only when the eager call has ended without an error.
        self.if_valid: list[Callable[[], None]] = []


current = _Current()


class Handler(_private.FrameHandler):
    """There is one, so that instances of a class share their programs."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._histories: dict[int, _History] = {}

    def _history(self, code: CodeType) -> _History:
        # Code objects compare by value, so they are told apart by address.
        if id(code) not in self._histories:
            weakref.finalize(code, self._histories.pop, id(code), None)
        return self._histories.setdefault(id(code), _History())

    def handle(self, frame: _private.Frame, capture: Callable[[bool], Any]) -> Any:
        policy, ledger = current.policy, native.current_ledger()
        if policy is None or ledger is None:
            return None
        history = self._history(frame.f_code)
        if history.skip is not None:
            skip, history.skip = history.skip, None
            return skip
        if not policy.may_capture:
            return ledger.count_eager("the call is unlike those of the warm-up")
        if history.refusal is not None and (history.failures or self.captures_of(frame.f_code)):
            return ledger.count_eager(history.refusal)
        with _private.capture_turn() as mine:
            if not mine:
                return ledger.count_eager("another thread was capturing")
            try:
                outcome = self._capture(frame, capture, policy, history)
            except Exception as error:
                reason = f"capture failed: {first_line(error)}"
                current.if_valid.append(lambda: history.count_failure(reason))
                return ledger.count_eager(reason)
        if _private.was_captured(outcome):
            return outcome
        current.if_valid.append(lambda: setattr(history, "skip", outcome))
        return _private.for_this_call(outcome)

    def _capture(
        self,
        frame: _private.Frame,
        capture: Callable[[bool], Any],
        policy: Policy,
        history: _History,
    ) -> Any:
        is_first = not self.captures_of(frame.f_code)
        if is_first:
            history.reasons, history.refusal, history.is_dynamic = [], None, False
        reason = None if is_first else _readable(self.why_no_capture_fits(frame))
        # A capture is quicker with fixed sizes. Once calls vary by more than a mode, all sizes may.
        history.is_dynamic |= reason is not None and not _MODE.search(reason)
        with _whole_ops.whole_recurrent_layers(), _whole_ops.whole_resizes():
            try:
                outcome = capture(history.is_dynamic)
            except Exception:
                if not history.is_dynamic:
                    raise
                outcome = capture(False)
        history.failures = 0
        if reason is not None and _private.was_captured(outcome):
            policy.recompiles.append(reason)
            history.reasons.append(re.split(" ==|[.,] expected", reason)[0])
            latest = history.reasons[-MOST_REPEATS:]
            if len(history.reasons) + 1 >= MOST_CAPTURES or latest == [latest[0]] * MOST_REPEATS:
                history.refusal = (
                    f"{frame.f_code.co_name} was captured too often, last for: {reason}"
                )
        return outcome


def _readable(guard: str) -> str:
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", guard)


handler = Handler(Backend())

_entries: "weakref.WeakValueDictionary[object, FunctionType]" = weakref.WeakValueDictionary()


def entry_for(module: nn.Module) -> Callable[..., Any]:
    """The function in which capture starts. Dynamo skips the `forward` of torch's own modules.

    Captures belong to a function's code, so modules of one architecture get one copy of it, and
    neither search nor use up the captures of another.
    """
    key = (
        tuple(type(child) for child in module.modules()),
        tuple(None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters()),
    )
    entry = _entries.get(key)
    if entry is None:
        template = _private.call_plainly
        code = template.__code__.replace(co_name=f"{type(module).__name__}_{abs(hash(key)):x}")
        entry = _entries[key] = FunctionType(
            code, {"__name__": __name__, "__builtins__": __builtins__}
        )
    return entry
