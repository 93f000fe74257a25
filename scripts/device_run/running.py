"""Runs steps within their time, and keeps what became of each, so that a later run can resume."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import ROOT, Failure

STEP_SECONDS = 570.0  # With the command's own start, a step stays under ten minutes.


class Skipped(Exception):
    """This machine cannot do the step, which is no fault."""


@dataclass
class Attempt:
    """What a step has to work with."""

    log: Path
    environment: Mapping[str, str]
    deadline: float
    is_named: bool  # The user asked for this very step.
    notes: list[str] = field(default_factory=list)  # Lines of Markdown, for the summary.

    def status_of(self, *command: str | Path, **variables: str) -> int:
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, command)), file=log, flush=True)
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that all which it starts can be ended with it.
            )
        try:
            return process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise Failure("it ran out of time") from None
        finally:
            # Make, when it is asked to stop, removes a file that is half written.
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(5)

    def run(self, *command: str | Path, **variables: str) -> None:
        if status := self.status_of(*command, **variables):
            raise Failure(f"{Path(command[0]).name} ended with status {status}")


@dataclass(frozen=True)
class Step:
    name: str
    action: Callable[[Attempt], str]  # Returns what it did, in a few words.
    needs: str | None = None


@dataclass
class Outcome:
    status: str  # "passed", "skipped", "failed", or "blocked" by the step that it needs.
    detail: str
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    stamp: str = ""

    @property
    def is_good(self) -> bool:
        return self.status in ("passed", "skipped")


@dataclass
class Session:
    steps: Sequence[Step]
    folder: Path
    stamp: str  # Of the sources and the machine. An outcome with another no longer counts.
    heading: str
    environment: Mapping[str, str]
    step_seconds: float = STEP_SECONDS

    def run(self, names: Sequence[str] = ()) -> bool:
        """Runs the named steps, or else all that have not passed. True if none of them failed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        by_name = {step.name: step for step in self.steps}
        settled: dict[str, Outcome] = {}

        def settle(step: Step) -> Outcome:
            if step.name in settled:
                return settled[step.name]
            outcome = self._recorded(step)
            if step.name in names or outcome is None or outcome.status != "passed":
                if step.needs and not settle(by_name[step.needs]).is_good:
                    outcome = Outcome("blocked", f"it needs {step.needs}")
                else:
                    outcome = self._attempt(step, step.name in names)
                outcome.stamp = self.stamp
                self._record(step).write_text(json.dumps(asdict(outcome)))
                (self.folder / "summary.md").write_text(self.summary())
            print(f"{step.name}: {outcome.status}; {outcome.detail}", flush=True)
            return settled.setdefault(step.name, outcome)

        def has_failed(step: Step) -> bool:
            return (outcome := self._recorded(step)) is not None and outcome.status == "failed"

        # What has failed before comes last, so that runs which are cut short still get further.
        chosen = [by_name[name] for name in names] or sorted(self.steps, key=has_failed)
        return all([settle(step).is_good for step in chosen])

    def summary(self) -> str:
        rows, sections = ["| Step | Result | Seconds | |", "|---|---|---:|---|"], []
        for step in self.steps:
            outcome = self._recorded(step) or Outcome("not run", "")
            rows.append(
                f"| {step.name} | {outcome.status} | {outcome.seconds:.0f} | {outcome.detail} |"
            )
            if outcome.notes:
                sections += [f"## {step.name}", "\n".join(outcome.notes)]
        return "\n\n".join([self.heading, "\n".join(rows), *sections]) + "\n"

    def _record(self, step: Step) -> Path:
        return self.folder / f"{step.name}.outcome"

    def _recorded(self, step: Step) -> Outcome | None:
        try:
            outcome = Outcome(**json.loads(self._record(step).read_text()))
        except (FileNotFoundError, json.JSONDecodeError):
            return None
        return outcome if outcome.stamp == self.stamp else None

    def _attempt(self, step: Step, is_named: bool) -> Outcome:
        for old in self.folder.glob(f"{step.name}.*"):
            old.unlink()
        start, log = time.monotonic(), self.folder / f"{step.name}.log"
        log.touch()
        print(f"{step.name} is running; its log is {log}", flush=True)
        attempt = Attempt(log, self.environment, start + self.step_seconds, is_named)
        try:
            status, detail = "passed", step.action(attempt)
        except Skipped as reason:
            status, detail = "skipped", str(reason)
        except Exception as error:
            status, detail = "failed", str(error)
            if not isinstance(error, Failure):
                with log.open("a") as file:
                    traceback.print_exc(file=file)
            print(*log.read_text(errors="replace").splitlines()[-30:], sep="\n")
        return Outcome(status, detail, time.monotonic() - start, attempt.notes)
