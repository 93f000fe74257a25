"""Results as Markdown and as JSON."""

import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench.harness.contestants import OPENED, STROP
from bench.harness.limits import Amounts
from bench.harness.race import Result
from bench.harness.stats import Lead, Summary, lead

LIBRARIES = ("strop", "torch", "transformers", "onnxruntime", "openvino")

Columns = dict[str, Callable[[Result, Summary], str]]

LATENCY: Columns = {
    "Median (ms)": lambda _, summary: _ms(summary.median_s),
    "Spread": lambda _, summary: f"{summary.spread:.0%}",
}
THROUGHPUT: Columns = {
    "Calls/s": lambda _, summary: f"{summary.calls_per_s:.1f}",
    "p50 (ms)": lambda _, summary: _ms(summary.median_s),
    "p99 (ms)": lambda _, summary: _ms(summary.p99_s),
}
COSTS: Columns = {
    "First result (s)": lambda result, _: f"{result.first_result_s:.2f}",
    "Peak (MiB)": lambda result, _: f"{(result.peak_bytes or 0) / 2**20:.0f}",
    "Max error": lambda result, _: f"{result.max_error:.1e}",
}


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int
    versions: dict[str, str]
    dtype: str = "fp32"
    trains: bool = False
    avx2: bool = False  # The contestants and the peaks were held to it.
    gpu: str | None = None  # Its name, if the contestants ran on one.
    cores: int = len(os.sched_getaffinity(0))

    @staticmethod
    def describe(
        threads: int,
        dtype: str = "fp32",
        trains: bool = False,
        avx2: bool = False,
        device: str = "cpu",
    ) -> "Machine":
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        versions = {"python": platform.python_version()}
        versions |= {library: _version(library) for library in LIBRARIES}
        cpu = names[0] if names else platform.machine()
        gpu = torch.cuda.get_device_name() if device == "cuda" else None
        return Machine(cpu, threads, versions, dtype, trains, avx2, gpu)

    def markdown(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        cpu = self.cpu + ", held to AVX2" * self.avx2
        processors = f"{self.gpu}, with {cpu}" if self.gpu else cpu
        crowded = f", on only {self.cores} cores" * (self.cores < self.threads)
        return f"{processors}; threads: {self.threads}{crowded}; {self.dtype}; {versions}"


@dataclass(frozen=True)
class Table:
    """One race. It ranks by latency if `callers` is None, and otherwise by throughput."""

    workload: str
    callers: int | None
    results: dict[str, Result]
    shares: Amounts | None = None  # Of the machine's peaks, if a call took one second.

    def ranking(self) -> dict[str, Summary]:
        """The contestants that finished with the right values, fastest first."""

        def cost(item: tuple[str, Summary]) -> float:
            return -item[1].calls_per_s if self.callers else item[1].median_s

        finished = [(name, each.summary) for name, each in self.results.items() if each.summary]
        return dict(sorted(finished, key=cost))

    def strop_lead(self, name: str = STROP) -> Lead | None:
        """One way to call Strop is no peer of the other."""
        field = self.ranking()
        field.pop(OPENED if name == STROP else STROP, None)
        return lead(name, field, by_throughput=self.callers is not None)

    def markdown(self) -> str:
        title = f"{self.workload}, callers: {self.callers}" if self.callers else self.workload
        columns = (THROUGHPUT if self.callers else LATENCY) | COSTS
        rows = [_row(["Contestant", *columns]), _row(["---", *["---:"] * len(columns)])]
        for name, summary in self.ranking().items():
            cells = [cell(self.results[name], summary) for cell in columns.values()]
            rows.append(_row([name, *cells]))
        notes = [
            f"- {name} is not ranked: {result.failure}"
            for name, result in self.results.items()
            if result.failure
        ]
        if self.shares and not self.callers and (own := self.ranking().get(STROP)):
            fma, reading = (share / own.median_s for share in astuple(self.shares))
            notes.append(
                f"- {STROP} does eager's products at {fma:.0%} of the FMA peak, and reads weights "
                f"at {reading:.0%} of the bandwidth"
            )
        notes += [
            f"- **{name} runs at {ahead.ratio:.2f}x the speed of {ahead.peer}**, the fastest "
            f"peer ({ahead.lowest:.2f}x to {ahead.highest:.2f}x over the rounds)"
            for name in (STROP, OPENED)
            if (ahead := self.strop_lead(name))
        ]
        return "\n\n".join(filter(None, [f"### {title}", "\n".join(rows), "\n".join(notes)]))


def to_json(machine: Machine, tables: Sequence[Table]) -> str:
    def entry(table: Table) -> dict[str, Any]:
        leads = {"strop_lead": table.strop_lead(), "opened_lead": table.strop_lead(OPENED)}
        return asdict(table, dict_factory=_without_infinity) | {
            key: asdict(ahead) if ahead else None for key, ahead in leads.items()
        }

    return json.dumps({"machine": asdict(machine), "races": [*map(entry, tables)]}) + "\n"


def _without_infinity(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A max error may be infinite, which JSON cannot express."""
    return {name: None if value == math.inf else value for name, value in fields}


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:#.4g}".rstrip(".") if seconds < 1 else f"{seconds * 1e3:.0f}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
