"""Reads what pytest and the benchmark leave, and judges it."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from xml.etree import ElementTree

from . import Failure
from .running import Skipped


def of_tests(junit: Path, status: int, notes: list[str]) -> str:
    """Notes every test that failed or was skipped, by name."""
    if not junit.exists():
        raise Failure(f"pytest ended with status {status}, and left no results")
    counts: Counter[str] = Counter()
    names: defaultdict[str, list[str]] = defaultdict(list)
    for case in ElementTree.parse(junit).iter("testcase"):
        name = f"{case.get('classname', '').rpartition('.')[2]}::{case.get('name')}".lstrip(":")
        mark = next((x for x in case if x.tag in ("failure", "error", "skipped")), None)
        kind = "passed" if mark is None else "skipped" if mark.tag == "skipped" else "failed"
        counts[kind] += 1
        if mark is not None:
            why = mark.get("message", "")
            if why == "collection skipped":  # The text is a tuple that ends with the reason.
                why = (mark.text or why).rpartition("Skipped: ")[2].rstrip("'\")")
            names[f"{kind}, {why.partition(chr(10))[0][:200]}"].append(name)
    notes += [f"- {why}: `{'`, `'.join(each)}`" for why, each in sorted(names.items())]
    detail = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    if counts["failed"]:
        raise Failure(detail)
    if status not in (0, 5) or not counts:  # With 5, no test was left to run.
        raise Failure(f"pytest ended with status {status}; {detail or 'it found no test'}")
    if not counts["passed"]:
        raise Skipped(detail)
    return detail


def of_benchmark(file: Path, required: Collection[str]) -> str:
    """It fails unless each required contestant gave eager's values in every race."""
    races = json.loads(file.read_text())["races"]
    lost = [
        (name, race["workload"], result["failure"])
        for race in races
        for name, result in race["results"].items()
        if result["failure"]
    ]
    if faults := [f"{name} on {where}: {why}" for name, where, why in lost if name in required]:
        raise Failure("; ".join(faults))
    absent = ", ".join(sorted({name for name, _, _ in lost}))
    return ", ".join(race["workload"] for race in races) + f"; not ranked: {absent}" * bool(absent)
