"""Writes the tables of docs/performance.md, and the README's chart: `python -m bench.publish`.

bench/results has a folder for each processor. It holds files from the benchmarks' `--json`, and
`processor.txt`, whose first line is the section's heading and whose other lines introduce it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.chart import draw
from bench.harness.avx2 import NOT_HELD
from bench.harness.sheet import markdown

ROOT = Path(__file__).parents[1]
START, END = "<!-- Written by python -m bench.publish -->", "<!-- End of what it writes -->"
# A column gives the fastest of its contestants.
COLUMNS = {
    "Eager": ["eager"],
    "Inductor": ["inductor", "inductor-autotuned"],
    "Static Runtime": ["static-runtime"],
    "ONNX Runtime": ["onnxruntime"],
    "OpenVINO": ["openvino", "openvino-half-weights"],
    "Strop": ["strop"],
}

Json = dict[str, Any]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _milliseconds(results: list[Json]) -> str:
    times = [each["summary"]["median_s"] for each in results if each["summary"]]
    if times:
        return _number(min(times) * 1e3)
    if any(each["failure"].startswith("wrong values") for each in results):
        return "wrong"
    if any(each["failure"].startswith(NOT_HELD) for each in results):
        return "not held"
    return "failed" if results else ""


def _share(race: Json) -> str:
    """Of the peak that Strop comes nearer to. Nothing for a model with no products or weights."""
    own, shares = race["results"]["strop"]["summary"], race["shares"]
    share, name = max((shares["flops"], "FMA"), (shares["bytes"], "bandwidth"))
    return f"{share / own['median_s']:.0%} of {name}" if share else ""


def _held(machine: Json) -> str:
    return ", held to AVX2" if machine.get("avx2") else ""


def _race_row(race: Json, machine: Json) -> list[str]:
    results, lead = race["results"], race["strop_lead"]
    times = [[results[name] for name in names if name in results] for names in COLUMNS.values()]
    peaks = [results[name]["peak_bytes"] / 2**20 for name in ("strop", lead["peer"])]
    return [
        f"`{race['workload']}`" + ", training" * machine["trains"],
        machine["dtype"] + _held(machine),
        *map(_milliseconds, times),
        f"**{lead['ratio']:.2f}x**",
        f"{race['opened_lead']['ratio']:.2f}x" if race["opened_lead"] else "",
        _share(race),
        " / ".join(f"{peak:,.0f}" for peak in peaks),
    ]


def _caller_rows(race: Json, machine: Json) -> Iterator[list[str]]:
    for name, result in race["results"].items():
        if summary := result["summary"]:
            rates = [_number(summary["calls_per_s"]), _number(summary["p99_s"] * 1e3)]
            yield [f"`{race['workload']}`: {name}{_held(machine)}", str(race["callers"]), *rates]


def _runs_in(folder: Path) -> list[Json]:
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def _description(folder: Path) -> tuple[str, str]:
    title, _, introduction = (folder / "processor.txt").read_text().partition("\n")
    return title, introduction.strip()


def _section(folder: Path) -> Iterator[str]:
    title, introduction = _description(folder)
    runs = _runs_in(folder)
    used: dict[str, dict[str, None]] = {}  # Each library's versions, in order.
    for name, version in (x for run in runs for x in run["machine"]["versions"].items()):
        used.setdefault(name, {})[version] = None
    versions = ", ".join(f"{name} {' and '.join(found)}" for name, found in used.items())
    yield f"## {title}\n\n{introduction}\nVersions: {versions}."
    races = [(race, run["machine"]) for run in runs for race in run.get("races", ())]
    columns = ["Workload", "Type", *COLUMNS, "Against the fastest peer", "Through `strop.open`"]
    rows = [_race_row(race, machine) for race, machine in races if not race["callers"]]
    yield markdown([*columns, "Strop's share of a peak", "Peak MiB: Strop / that peer"], rows)
    if rows := [
        row for race, machine in races if race["callers"] for row in _caller_rows(race, machine)
    ]:
        yield markdown(["Calling threads", "Callers", "Calls a second", "p99 (ms)"], rows)
    for run in runs:
        yield from (markdown(each["columns"], each["rows"]) for each in run.get("tables", ()))


def published() -> dict[Path, str]:
    """What the files should hold."""
    folders = sorted(path for path in (ROOT / "bench/results").iterdir() if path.is_dir())
    page = ROOT / "docs/performance.md"
    before, after = page.read_text().partition(START)[0], page.read_text().partition(END)[2]
    tables = "\n\n".join([START, *(text for each in folders for text in _section(each)), END])
    charted = {_description(each)[0]: _runs_in(each) for each in folders}
    return {page: before + tables + after, ROOT / "docs/speed.svg": draw(charted)}


if __name__ == "__main__":
    for path, text in published().items():
        path.write_text(text)
