"""The one thread that captures in the background. It lives only while there is work."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Hashable

from strop._native import native

Job = Callable[[], None]


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, Job] = {}
        self._thread: threading.Thread | None = None

    def submit(self, key: Hashable, job: Job) -> None:
        with self._lock:
            if self._thread is not None and self._thread.is_alive():
                self._waiting[key] = job
            else:
                self._thread = threading.Thread(
                    None, self._work, "strop-capture", ([job],), daemon=True
                )
                self._thread.start()

    def _work(self, jobs: list[Job]) -> None:
        while jobs:
            native.pace_this_thread()
            try:
                jobs.pop()()
            except SystemExit:
                return
            finally:
                sys.setprofile(None)  # It must not rest while it has the lock.
            with self._lock:
                if self._waiting:
                    jobs.append(self._waiting.pop(next(iter(self._waiting))))
                else:
                    self._thread = None

    def wait_until_idle(self) -> None:
        if (thread := self._thread) is not None:
            thread.join()


_worker = _Worker()


def submit(key: Hashable, job: Job) -> None:
    """The job takes the place of one with the same key that has not begun."""
    _worker.submit(key, job)


def wait_until_idle() -> None:
    _worker.wait_until_idle()


@atexit.register
def _stop() -> None:
    """A thread that is inside torch when Python ends would abort the process."""
    native.stop_paced_threads()
    wait_until_idle()


os.register_at_fork(after_in_child=_worker.__init__)  # type: ignore[misc]
