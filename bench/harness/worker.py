"""The parent's handle on a worker process.

Each contestant has a process to itself, so its memory, caches and thread pools are its own.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

TIMEOUT_S = 900  # For one request; the slowest is a cold compilation.


class WorkerError(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason)
        self.detail = detail  # A traceback, or the end of the process's output.


class Worker:
    """Calls the methods of a `bench.harness.runner.Runner` in a new process. Must be closed.

    `settings` are further variables for its environment.
    """

    def __init__(self, threads: int, settings: Mapping[str, str] | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "output.log")
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "bench.harness.runner", str(far_end.fileno())],
                env=_environment(self._scratch.name, threads) | dict(settings or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # A process group, so that its compilers end with it.
            )

    def send(self, method: str, *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a dead worker.
            self._pipe.send((method, args))

    def receive(self) -> Any:
        try:
            if not self._pipe.poll(TIMEOUT_S):
                raise WorkerError(f"no answer in {TIMEOUT_S} s", self._output())
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerError(f"the process died: {how}", self._output()) from None
        if failure:
            raise WorkerError(*failure)
        return result

    def call(self, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        if self._pipe.closed:
            return
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._scratch.cleanup()

    def _output(self) -> str:
        return self._log.read_text(errors="replace")[-4000:]


def _environment(scratch: str, threads: int) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        # Cold compile caches. Inductor keeps precompiled headers under TMPDIR, outside its cache.
        "TMPDIR": scratch,
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(scratch, "inductor"),
        "TRITON_CACHE_DIR": os.path.join(scratch, "triton"),
        "XDG_CACHE_HOME": os.path.join(scratch, "cache"),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,  # Where the race has put any published weights.
        "HF_HUB_OFFLINE": "1",
    }
