"""Races contestants on one workload: checks their values, then times them in interleaved rounds."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from bench.harness import avx2
from bench.harness.job import Contestant, Job, Setup, Workload, in_float32, training_step
from bench.harness.stats import Summary, Turn, summarize
from bench.harness.values import HALF_TOLERANCE, TOLERANCE, Values, flatten, max_error
from bench.harness.worker import Worker, WorkerError


@dataclass
class Result:
    """Has either a `summary` or a `failure`."""

    summary: Summary | None = None
    first_result_s: float | None = None
    peak_bytes: int | None = None
    max_error: float | None = None
    failure: str | None = None
    failure_detail: str | None = None


def race(
    workload: Workload, contestants: Sequence[Contestant], setup: Setup, rounds: int, seconds: float
) -> dict[str, Result]:
    """`seconds` is shared among all turns; a turn overruns it if a call is longer than the turn."""
    is_narrow = workload.dtype != "fp32" or setup.matmul_precision == "medium"
    with contextlib.ExitStack() as stack:
        lanes: dict[str, _Lane] = {}
        # Nothing is timed while loading, so the workers do it at once.
        for contestant in contestants:
            if workload.admits(contestant.name):
                worker = Worker(setup.threads, avx2.ENVIRONMENT if setup.avx2 else None)
                stack.callback(worker.close)
                worker.send("load", Job(workload, contestant, setup))
                lanes[contestant.name] = _Lane(worker, HALF_TOLERANCE if is_narrow else TOLERANCE)
        expected = _eager_values(workload)

        def running() -> list[_Lane]:
            return [lane for lane in lanes.values() if lane.result.failure is None]

        for lane in running():
            lane.await_load()
        for lane in running():
            lane.prepare(expected)
        turn_s = seconds / rounds / max(len(running()), 1)
        order = random.Random(0)  # Shuffled, so that nobody always follows the same neighbour.
        for _ in range(rounds):
            for lane in order.sample(running(), len(running())):
                lane.take_turn(turn_s, expected)
        for lane in running():
            lane.finish()
    return {name: lane.result for name, lane in lanes.items()}


def _eager_values(workload: Workload) -> Values:
    model, inputs = workload.build()
    if workload.dtype != "fp32":
        model, inputs = in_float32(model, inputs)
    if workload.trains:
        return flatten(training_step(model, lambda: model(*inputs)))
    with torch.inference_mode():
        return flatten(model(*inputs))


class _Lane:
    """One contestant's progress through a race. A failure at any step takes it out."""

    def __init__(self, worker: Worker, tolerance: float) -> None:
        self._tolerance = tolerance
        self.result = Result()
        self._worker = worker
        self._turns: list[Turn] = []

    def await_load(self) -> None:
        with self._recording_failure():
            self._worker.receive()

    def prepare(self, expected: Values) -> None:
        with self._recording_failure():
            self.result.first_result_s, outputs = self._worker.call("prepare")
            self._check(outputs, expected)

    def take_turn(self, seconds: float, expected: Values) -> None:
        with self._recording_failure():
            turn, outputs = self._worker.call("turn", seconds)
            self._check(outputs, expected)  # Again, as callers that race may corrupt each other.
            self._turns.append(turn)

    def finish(self) -> None:
        with self._recording_failure():
            self.result.peak_bytes = self._worker.call("peak_bytes")
            self.result.summary = summarize(self._turns)

    def _check(self, outputs: list[Values], expected: Values) -> None:
        error = max(max_error(output, expected) for output in outputs)
        self.result.max_error = max(error, self.result.max_error or 0.0)
        if error > self._tolerance:
            self._fail(f"wrong values: max error {error:.1e}, tolerance {self._tolerance:.0e}")

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            self._fail(str(error), error.detail)

    def _fail(self, reason: str, detail: str | None = None) -> None:
        self.result.failure, self.result.failure_detail = reason, detail
        self._worker.close()
