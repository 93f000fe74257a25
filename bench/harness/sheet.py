"""The tables of the benchmarks that are not races: printed as Markdown, and kept as JSON."""

import argparse
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import torch

from bench.harness.report import Machine

Rows = Sequence[Sequence[str]]


def markdown(columns: Sequence[str], rows: Rows) -> str:
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


class Sheet:
    """Parses the command line, to which it adds `--json`. It also records the versions of
    `libraries`."""

    def __init__(self, parser: argparse.ArgumentParser, libraries: Sequence[str] = ()) -> None:
        parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables here")
        self.options = parser.parse_args()
        self._tables: list[dict[str, object]] = []
        self._leads: list[dict[str, object]] = []
        self._libraries = libraries

    def note_lead(self, workload: str, dtype: str, peer: str, ratio: float) -> None:
        """For the README's chart. It is written with the next table."""
        self._leads.append({"workload": workload, "dtype": dtype, "peer": peer, "ratio": ratio})

    def add(self, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        rows = list(rows)
        print(markdown(columns, rows), end="\n\n", flush=True)
        self._tables.append({"columns": columns, "rows": rows})
        if self.options.json:
            machine = asdict(Machine.describe(torch.get_num_threads()))
            machine["versions"] |= {name: metadata.version(name) for name in self._libraries}
            self.options.json.write_text(
                json.dumps({"machine": machine, "tables": self._tables, "leads": self._leads})
                + "\n"
            )
