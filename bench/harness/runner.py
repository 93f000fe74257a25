"""The inside of a worker process: holds one contestant's model and answers the parent."""

import importlib
import re
import sys
import time
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from bench.harness import avx2
from bench.harness.job import Job, training_step
from bench.harness.stats import Turn
from bench.harness.timing import Callers, synchronised, wait_until_idle
from bench.harness.values import Values, flatten


class Runner:
    """Its methods are the requests that a worker serves, in the order they come."""

    def load(self, job: Job) -> None:
        if job.setup.avx2:
            avx2.hold_later_libraries()
        torch.set_num_threads(job.setup.threads)
        for module in job.contestant.imports:
            importlib.import_module(module)
        if job.setup.avx2 and "strop" in job.contestant.imports:
            avx2.hold_strop()
        self._job, self._imported = job, memory("VmRSS")
        self._model, self._inputs = job.workload.build(
            job.contestant.name == "strop", job.setup.device
        )
        if job.setup.device == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # Or convolutions would not be in float32.
            torch.cuda.synchronize()

    def prepare(self) -> tuple[float, list[Values]]:
        """Returns the time to the first result, and the outputs of the first few calls."""
        contestant = self._job.contestant
        start = time.perf_counter()
        with torch.no_grad():
            calls = contestant.prepare(self._model, self._inputs, self._job.setup)
        if self._job.workload.trains:
            calls = [partial(training_step, self._model, call) for call in calls]
        if self._job.setup.device == "cuda":
            calls = [partial(synchronised, call) for call in calls]
        with torch.inference_mode():
            outputs = [flatten(calls[0]())]
            first_result_s = time.perf_counter() - start
            # Some contestants profile their first calls and only then settle on a plan.
            outputs += [flatten(call()) for call in calls for _ in range(3)]
            if self._job.setup.avx2:
                avx2.require_held(calls[0])
        if contestant.verify:
            contestant.verify(self._model)
        self._callers = Callers(calls)
        return first_result_s, outputs

    def turn(self, seconds: float) -> tuple[Turn, list[Values]]:
        return self._callers.turn(seconds)

    def peak_bytes(self) -> int:
        if self._job.setup.device == "cuda":
            return torch.cuda.max_memory_reserved()  # A CUDA graph's pool counts only as reserved.
        # Not getrusage: its ru_maxrss starts at the parent's size and survives exec.
        return memory("VmHWM") - self._imported


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def serve(parent: Connection) -> None:
    """Answers `(method, args)` with `(result, None)` or `(None, (reason, traceback))`."""
    runner = Runner()
    while True:
        try:
            method, args = parent.recv()
        except EOFError:
            return
        try:
            reply = getattr(runner, method)(*args), None
        except avx2.NotHeldError as error:
            reply = None, (str(error), traceback.format_exc())
        except Exception as error:
            headline = str(error).strip().partition("\n")[0]
            reply = None, (f"{type(error).__name__}: {headline}", traceback.format_exc())
        wait_until_idle()  # The reply starts another contestant's turn.
        parent.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
