"""Decides which frames are captured for `strop.compile`, when, and by which thread."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from strop import _private
from strop._common import background, garbage
from strop._common.errors import first_line
from strop._common.snapshot import Snapshot
from strop._compiler import recurrent
from strop._compiler.capturing import stored
from strop._compiler.capturing.policy import Call, History, Policy, current
from strop._compiler.capturing.tracer import Tracer
from strop._compiler.dynamo_backend import DynamoBackend
from strop._native import native

MOST_CAPTURES = 64  # Of one function.
MOST_FAILURES = 3  # In a row, of captures of calls that then ran without error.


class Handler(Tracer):
    """There is one, so that instances of a class share their programs."""

    def __init__(self, backend: DynamoBackend) -> None:
        super().__init__(backend)
        self._histories: dict[int, History] = {}

    def _history(self, code: CodeType) -> History:
        # Code objects compare by value, so they are told apart by address.
        if id(code) not in self._histories:
            weakref.finalize(code, self._histories.pop, id(code), None)
        return self._histories.setdefault(id(code), History())

    def captures_of(self, code: CodeType) -> list[Any]:
        return [*super().captures_of(code), *map(_private.code_of, self._history(code).usable())]

    def has_brief_captures(self, code: CodeType) -> bool:
        return self._history(code).has_brief

    def _refusal(self, code: CodeType, policy: Policy, history: History) -> str | None:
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

    def handle(self, frame: _private.Frame, state: Any) -> Any:
        if (hook := native.current_hook()) is None:
            return None
        policy, cache = hook.policy, hook.cache
        history = self._history(frame.f_code)
        if history.skip is not None:
            skip, history.skip = history.skip, None
            return skip
        for outcome in history.usable():
            if _private.is_for(_private.code_of(outcome), frame):
                history.ready = [x for x in history.ready if x is not outcome]
                return outcome
        if (refusal := self._refusal(frame.f_code, policy, history)) is not None:
            with _private.capture_turn() as mine:
                if mine and not policy.may_capture and (again := self._guarded_again(frame, state)):
                    return again
            cache.count_eager(refusal)
            if not policy.may_capture and policy.on_miss is not None and not history.failures:
                policy.on_miss(lambda: _private.readable(self._failing_guard(frame)))
            return None
        call = Call(frame, state, policy, history, cache.engine_calls > 0)
        if policy.in_background:
            cache.count_eager(self._leave_to_background(call))
            return None
        with _private.capture_turn() as mine:
            if not mine:
                cache.count_eager("another thread was capturing")
                return None
            try:
                with garbage.no_collections():
                    outcome = self._obtain(call)
            except Exception as error:
                reason = _failure(error)
                current.if_valid.append(lambda: history.failures.append(reason))
                cache.count_eager(reason)
                return None
        if _private.was_captured(outcome):
            return outcome
        current.if_valid.append(lambda: setattr(history, "skip", outcome))
        return _private.for_this_call(outcome)

    def _leave_to_background(self, call: Call) -> str:
        """Gives the reason why this call is eager. Its capture starts once it has succeeded."""
        modes = _private.ThreadModes()
        if not modes.can_be_taken_on:
            return "a mode is active that the background thread cannot take on"
        snapshot = Snapshot(call.frame.f_locals, call.history.uncopied)
        later = replace(
            call, frame=_private.detached(call.frame, snapshot.names), snapshot=snapshot
        )

        def job() -> None:
            with (
                _private.capture_turn(waits=True),
                garbage.no_collections(ages=True),
                modes.taken_on(),
                _private.restoring_nothing(),
            ):
                self._capture_snapshot(later)

        current.if_valid.append(lambda: background.submit(id(later.history), job))
        return "it was being captured in the background"

    def _capture_snapshot(self, call: Call) -> None:
        frame, history, snapshot = call.frame, call.history, call.snapshot
        assert snapshot is not None
        try:
            snapshot.finish()
            if (
                snapshot.is_lazy
                or self._refusal(frame.f_code, call.policy, history) is not None
                or any(_private.is_for(each, frame) for each in self.captures_of(frame.f_code))
            ):
                return
            outcome = self._obtain(call)
        except Exception as error:
            history.failures.append(_failure(error))
            return
        if outcome is not None and _private.was_captured(outcome):
            history.ready = [*history.usable(), outcome]
        else:
            history.skip = outcome

    def _guarded_again(self, frame: _private.Frame, state: Any) -> Any:
        """A capture without gradients serves inference mode or not, and any number of threads."""
        captures = self.captures_of(frame.f_code)
        recipes = map(_private.recipe_of, captures if len(captures) < MOST_CAPTURES else ())
        for recipe in filter(None, recipes):
            fits = recipe.fits(frame.f_locals, frame.f_globals) is not None
            if fits and (outcome := recipe.guarded(frame, state)):
                return outcome
        return None

    def _obtain(self, call: Call) -> Any:
        """By the cheapest way there is. None if a snapshot turned out to be misleading."""
        frame, policy, history = call.frame, call.policy, call.history
        if outcome := self._guarded_again(frame, call.state):
            return outcome
        sizes, guard = self._sizes_for(call)
        key = call.stored_key = policy.stored_key(frame)
        if key is not None and (
            outcome := stored.load(frame, call.state, key, sizes, self._backend)
        ):
            policy.loaded += 1
            history.has_brief = True
            return outcome
        return self._capture(call, sizes, guard)


def _failure(error: Exception) -> str:
    known = (reason for reason in recurrent.REFUSALS if reason in str(error))
    return next(known, f"capture failed: {first_line(error)}")


handler = Handler(DynamoBackend())

_entries: "weakref.WeakValueDictionary[object, FunctionType]" = weakref.WeakValueDictionary()


def entry_for(module: nn.Module, needs_whole_graphs: bool = False) -> Callable[..., Any]:
    """The function in which capture starts. Dynamo skips the `forward` of torch's own modules.

    Captures belong to a function's code, so modules of one architecture get one copy of it, and
    neither search nor use up the captures of another.
    """
    key = (
        needs_whole_graphs and handler.has_brief_captures(entry_for(module).__code__),
        tuple(type(child) for child in module.modules()),
        tuple(None if nn.parameter.is_lazy(p) else p.shape for p in module.parameters()),
    )
    entry = _entries.get(key)
    if entry is None:
        name = f"{type(module).__name__}_{abs(hash(key)):x}"
        entry = _entries[key] = _private.with_own_code(_private.call_plainly, name)
    return entry
