"""Times calls inside a worker process."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bench.harness.job import Call
from bench.harness.stats import Turn
from bench.harness.values import Values, flatten

WARM_UP = 0.2  # The unmeasured share of a turn: it wakes thread pools and refills the CPU's caches.


def synchronised(call: Call) -> Any:
    """A call on a GPU only queues its work, so the clock must wait for that."""
    output = call()
    torch.cuda.synchronize()
    return output


class Callers:
    """One thread for each call, kept between turns because OpenMP gives each its own team."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        # The first call runs on the main thread, which already has a team. With an idle team to
        # spare, libgomp would see more threads than cores and stop spinning between operators.
        self._threads = [ThreadPoolExecutor(1) for _ in calls[1:]]

    def turn(self, seconds: float) -> tuple[Turn, list[Values]]:
        """Warms up, then measures. Also returns each caller's last output."""
        self._run(seconds * WARM_UP)
        start = time.perf_counter()
        latencies, outputs = zip(*self._run(seconds * (1 - WARM_UP)), strict=True)
        elapsed = time.perf_counter() - start
        pooled = [latency for caller in latencies for latency in caller]
        return Turn(pooled, len(pooled) / elapsed), [flatten(output) for output in outputs]

    def _run(self, seconds: float) -> list[tuple[list[float], Any]]:
        deadline = time.perf_counter() + seconds
        others = [
            thread.submit(_call_until, call, deadline)
            for thread, call in zip(self._threads, self._calls[1:], strict=True)
        ]
        return [_call_until(self._calls[0], deadline), *(other.result() for other in others)]


def _call_until(call: Call, deadline: float) -> tuple[list[float], Any]:
    """Calls at least once."""
    latencies = []
    with torch.inference_mode():
        while True:
            start = time.perf_counter()
            output = call()
            end = time.perf_counter()
            latencies.append(end - start)
            if end >= deadline:
                return latencies, output


def wait_until_idle(step_s: float = 0.02, limit_s: float = 1.0) -> None:
    """Sleeps until this process's threads stop spinning, which they do long after a call."""
    deadline = time.perf_counter() + limit_s
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(step_s)
        if time.process_time() - used < step_s / 10:
            return
