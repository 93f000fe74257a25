"""The one thread that captures in the background. It lives only while there is work."""

import atexit
import os
import threading
from collections.abc import Callable, Hashable

from strop._native import native

Job = Callable[[], None]


class _Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, Job] = {}
        self._is_busy = False

    def submit(self, key: Hashable, job: Job) -> None:
        with self._changed:
            if self._is_busy:
                self._waiting[key] = job
                return
            threading.Thread(
                target=self._work, args=([job],), name="strop-capture", daemon=True
            ).start()
            self._is_busy = True

    def _work(self, jobs: list[Job]) -> None:
        try:
            while jobs:
                native.pace_this_thread()
                jobs.pop()()
                with self._changed:
                    if self._waiting:
                        jobs.append(self._waiting.pop(next(iter(self._waiting))))
                    else:
                        self._rest()
        except BaseException:
            with self._changed:
                self._rest()
            raise

    def _rest(self) -> None:
        self._waiting.clear()
        self._is_busy = False
        self._changed.notify_all()

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._is_busy)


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
