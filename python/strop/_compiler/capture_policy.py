"""Decides which frames Dynamo captures for `strop.compile`, and with which sizes symbolic."""

import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from strop import _private
from strop._common.errors import first_line
from strop._compiler import module_paths, undecomposed_ops
from strop._compiler.dynamo_backend import DynamoBackend
from strop._native import native

MOST_CAPTURES = 64  # Of one function.
MOST_FAILURES = 3  # In a row, of captures of calls that then ran without error.

_INTEGER = re.compile(r"([\w.\[\]']+) == -?\d+")
_MODE = re.compile("dispatch key set mismatch|GLOBAL_STATE")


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
    traces_hooks: bool = True
    recompiles: list[str] = field(default_factory=list)
    captured: set[int] = field(default_factory=set)  # The addresses of code.
    streaks: dict[int, _Streak] = field(default_factory=dict)  # By the address of the code.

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
class _History:
    """What has been learnt about one function, whichever module ran it."""

    is_dynamic: bool = False
    images: list[Any] | None = None  # Their sizes in the first capture, without the batch.
    counters: list[str] = field(default_factory=list)  # Integer attributes that have changed.
    lists: set[str] = field(default_factory=set)  # Inputs that hold the ids of lists.
    failures: list[str] = field(default_factory=list)
    skip: Any = None  # Dynamo's verdict on a function that it cannot capture.


class _Current(threading.local):
    def __init__(self) -> None:
        # A bad input makes capture fail too, and must not spoil it for good ones. So a failure
        # counts only when the eager call has ended without an error.
        self.if_valid: list[Callable[[], None]] = []


current = _Current()


class Handler(_private.FrameHandler):
    """There is one, so that instances of a class share their programs."""

    def __init__(self, backend: DynamoBackend) -> None:
        super().__init__(backend)
        self._backend = backend
        self._histories: dict[int, _History] = {}

    def _history(self, code: CodeType) -> _History:
        # Code objects compare by value, so they are told apart by address.
        if id(code) not in self._histories:
            weakref.finalize(code, self._histories.pop, id(code), None)
        return self._histories.setdefault(id(code), _History())

    def _refusal(self, code: CodeType, policy: Policy, history: _History) -> str | None:
        streak = policy.streaks.get(id(code))
        if not policy.may_capture:
            return "the call is unlike those of the warm-up"
        if len(history.failures) >= MOST_FAILURES:
            return history.failures[-1]
        if streak is not None and streak.is_too_long():
            return f"it was captured too often, because this keeps changing: {streak.subject}"
        if len(self.captures_of(code)) >= MOST_CAPTURES:
            return f"it was captured too often: {MOST_CAPTURES} times"
        if any(hook.__code__ is code for hook in policy.untraced_hooks()):
            return "a hook runs in Python"
        return None

    def handle(self, frame: _private.Frame, capture: _private.StartCapture) -> Any:
        if (hook := native.current_hook()) is None:
            return None
        policy, cache = hook.policy, hook.cache
        history = self._history(frame.f_code)
        if history.skip is not None:
            skip, history.skip = history.skip, None
            return skip
        if (refusal := self._refusal(frame.f_code, policy, history)) is not None:
            cache.count_eager(refusal)
            if not policy.may_capture and policy.on_miss is not None and not history.failures:
                why = self.why_no_capture_fits
                policy.on_miss(lambda: _readable(min(why(frame), key=_is_of_mode, default="")))
            return None
        with _private.capture_turn() as mine:
            if not mine:
                cache.count_eager("another thread was capturing")
                return None
            try:
                outcome = self._capture(frame, capture, policy, history)
            except Exception as error:
                known = undecomposed_ops.NO_RECURRENCE
                reason = known if known in str(error) else f"capture failed: {first_line(error)}"
                current.if_valid.append(lambda: history.failures.append(reason))
                cache.count_eager(reason)
                return None
        if _private.was_captured(outcome):
            return outcome
        current.if_valid.append(lambda: setattr(history, "skip", outcome))
        return _private.for_this_call(outcome)

    def _capture(
        self,
        frame: _private.Frame,
        capture: _private.StartCapture,
        policy: Policy,
        history: _History,
    ) -> Any:
        is_first = not self.captures_of(frame.f_code)
        has_run = native.current_hook().cache.engine_calls > 0
        # Where calls alternate between modes, it is the capture in this call's mode that tells.
        guard = min(self.why_no_capture_fits(frame), key=_is_of_mode, default="")
        if counter := _INTEGER.fullmatch(guard):
            history.counters.append(counter[1])
        # A capture is quicker with fixed sizes. Once calls vary by more than a mode, all sizes may.
        history.is_dynamic = not is_first and (history.is_dynamic or not _is_of_mode(guard))
        images = _image_sizes(frame.f_locals)
        history.images = images if is_first else history.images
        # Symbolic heights and widths can take minutes to trace, so they wait until they do vary.
        sizes: _private.Sizes = "changed" if images and images == history.images else "all"
        start = time.monotonic()
        with (
            undecomposed_ops.whole_recurrent_layers(),
            undecomposed_ops.whole_resizes(),
            undecomposed_ops.autocast_encoder_layers(),
            _private.left_to_python(policy.untraced_hooks()),
        ):
            try:
                lists = history.lists if history.is_dynamic else ()
                outcome = capture(sizes if history.is_dynamic else "none", history.counters, lists)
            except Exception:
                if not history.is_dynamic:
                    raise
                outcome = capture("none", [], [])
        history.lists |= self._backend.take_list_sources()
        history.failures.clear()
        if _private.was_captured(outcome):
            # Until this module has run the function, the captures that do not fit are others'.
            if not is_first and (has_run or id(frame.f_code) in policy.captured):
                policy.note_recompile(frame.f_code, _readable(guard), time.monotonic() - start)
            policy.captured.add(id(frame.f_code))
        return outcome


def _image_sizes(names: Mapping[str, Any]) -> list[Any]:
    args, kwargs = names.get("args"), names.get("kwargs")
    given = [*names.values(), *(args if type(args) is tuple else ())]
    given += kwargs.values() if type(kwargs) is dict else ()
    return [x.shape[1:] for x in given if type(x) is Tensor and not x.is_nested and x.dim() >= 4]


def _is_of_mode(guard: str) -> bool:
    return _MODE.search(guard) is not None


def _readable(guard: str) -> str:
    member = rf"\._(?:modules|parameters|buffers)\[({module_paths.QUOTED})\]"
    return re.sub(member, lambda found: f".{module_paths.unquoted(found[1])}", guard)


handler = Handler(DynamoBackend())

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
        name = f"{type(module).__name__}_{abs(hash(key)):x}"
        entry = _entries[key] = _private.with_own_code(_private.call_plainly, name)
    return entry
