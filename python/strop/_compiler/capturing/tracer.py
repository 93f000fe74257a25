"""Has Dynamo trace a call: with which sizes symbolic, and with which short cuts."""

import contextlib
import re
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from strop import _private
from strop._common.snapshot import Snapshot
from strop._compiler import recurrent, undecomposed_ops
from strop._compiler.capturing import stored
from strop._compiler.capturing.policy import Call, Policy
from strop._compiler.dynamo_backend import DynamoBackend, Made

_INTEGER = re.compile(r"([\w.\[\]']+) == -?\d+")
_MODE = re.compile("dispatch key set mismatch|GLOBAL_STATE")


class Tracer(_private.FrameHandler):
    def __init__(self, backend: DynamoBackend) -> None:
        super().__init__(backend)
        self._backend = backend

    def _failing_guard(self, frame: _private.Frame) -> str:
        """Where calls alternate between modes, it is the capture in this call's mode that tells."""
        return min(self.why_no_capture_fits(frame), key=_is_of_mode, default="")

    def _sizes_for(self, call: Call) -> tuple[_private.Sizes, str]:
        """Which sizes the call's capture is to have symbolic, and the guard that calls for one."""
        frame, history = call.frame, call.history
        is_first = not self.captures_of(frame.f_code)
        guard = self._failing_guard(frame)
        if counter := _INTEGER.fullmatch(guard):
            history.counters.append(counter[1])
        # A capture is quicker with fixed sizes. Once calls vary by more than a mode, all sizes may.
        history.is_dynamic = not is_first and (history.is_dynamic or not _is_of_mode(guard))
        images = _image_sizes(frame.f_locals)
        history.images = images if is_first else history.images
        history.is_dynamic |= call.snapshot is not None and not images  # Nobody waits for it.
        if not history.is_dynamic:
            return "none", guard
        # Symbolic heights and widths can take minutes to trace, so they wait until they do vary.
        return "changed" if images and images == history.images else "all", guard

    def _capture(self, call: Call, sizes: _private.Sizes, guard: str) -> Any:
        frame, policy, history = call.frame, call.policy, call.history
        is_first = not self.captures_of(frame.f_code)
        start = time.monotonic()
        try:
            outcome = self._traced_for_two(call) if sizes == "all" else None
            outcome = outcome or self._traced(call, sizes)
        except Exception as error:
            if not history.is_dynamic and not _private.is_fault_of_tracing(error):
                raise
            outcome = self._traced(call, None)
        history.lists |= self._backend.take_list_sources()
        history.failures.clear()
        if outcome is not None and _private.was_captured(outcome):
            # Until this module has run the function, the captures that do not fit are others'.
            if not is_first and (call.has_run or id(frame.f_code) in policy.captured):
                policy.note_recompile(
                    frame.f_code, _private.readable(guard), time.monotonic() - start
                )
            policy.captured.add(id(frame.f_code))
            policy.traced += 1
        return outcome

    def _traced_for_two(self, call: Call) -> Any:
        """A batch of one would be taken for a constant, so a larger one is traced in its place."""
        if call.history.needs_true_batch or not _may_admit_single_batches(call.policy):
            return None
        larger = Snapshot(call.frame.f_locals, call.history.uncopied, _private.as_batch_of_two)
        if not larger.has_stand_ins:
            return None
        outcome = None
        with contextlib.suppress(Exception):
            outcome = self._traced(call, "all", larger)
        call.history.needs_true_batch = outcome is None
        return outcome

    def _traced(
        self, call: Call, sizes: _private.Sizes | None, stand_in: Snapshot | None = None
    ) -> Any:
        """Traces the call, or a stand-in for it, and stores the capture. None if it is not
        right for the call. With no `sizes`, it does so in the plainest way."""
        policy, history, key = call.policy, call.history, call.stored_key
        frame = call.frame if stand_in is None else _private.detached(call.frame, stand_in.names)
        snapshots = [x for x in (call.snapshot, stand_in) if x is not None]
        wrong: set[int] = set()

        def check_copies(reached: list[Any], identified: list[Any]) -> None:
            wrong.update(*(x.wrongly_copied(reached, identified) for x in snapshots))

        recorder = _private.Recorder(check_copies if snapshots else None)
        made = self._backend.made = Made(key is not None)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self._backend, "made", Made())
            stack.enter_context(recurrent.whole_recurrent_layers())
            stack.enter_context(undecomposed_ops.whole_resizes())
            stack.enter_context(undecomposed_ops.autocast_encoder_layers())
            stack.enter_context(_private.left_to_python(policy.untraced_hooks()))
            stack.enter_context(recorder.watching())
            if sizes is not None and not policy.needs_whole_graphs:
                stack.enter_context(_private.repeating_layers())
            if sizes in ("changed", "all") and _may_admit_single_batches(policy):
                stack.enter_context(_private.admitting_single_batches())
            counters, lists = (
                history.counters if sizes else (),
                history.lists if history.is_dynamic and sizes else (),
            )
            outcome = self.trace(frame, call.state, sizes or "none", counters, lists)
        history.has_brief |= made.is_brief
        history.uncopied |= wrong
        is_captured = _private.was_captured(outcome)
        if wrong or not all(x.has_steady_tensors() for x in snapshots):
            return None
        if stand_in is not None and not (
            is_captured and _private.is_for(_private.code_of(outcome), call.frame)
        ):
            return None
        if is_captured and not made.trains:
            with stored.unless_unportable(frame):
                recipe = recorder.finish(outcome)
                if key is not None:
                    stored.store(frame, key, sizes or "none", recipe, recorder, made.program())
        return outcome


def _may_admit_single_batches(policy: Policy) -> bool:
    """Other backends are built for the sizes that were traced."""
    return _private.Recorder.is_available() and not (
        torch.is_grad_enabled() or policy.needs_whole_graphs
    )


def _image_sizes(names: Mapping[str, Any]) -> list[Any]:
    args, kwargs = names.get("args"), names.get("kwargs")
    given = [*names.values(), *(args if type(args) is tuple else ())]
    given += kwargs.values() if type(kwargs) is dict else ()
    return [x.shape[1:] for x in given if type(x) is Tensor and not x.is_nested and x.dim() >= 4]


def _is_of_mode(guard: str) -> bool:
    return _MODE.search(guard) is not None
