"""The README's chart, from the files of `--json`: `python -m bench.chart OUT.svg IN...`.

It has a row for each type and workload of inference, and a column for each processor.
"""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_TYPES = ("fp32", "bf16", "int8")
_LEFT, _COLUMN, _BARS, _ROW = 160, 225, 90, 18
_AHEAD, _BEHIND = "#2f6fb3", "#d9601a"
_VARIANTS = ("-half-weights", "-autotuned")


def _leads(run: Json) -> Iterator[Json]:
    yield from run.get("leads", ())
    for race in run.get("races", ()):
        if race["strop_lead"] and not race["callers"] and not run["machine"]["trains"]:
            yield race["strop_lead"] | {
                "workload": race["workload"],
                "dtype": run["machine"]["dtype"],
            }


def _columns(processors: dict[str, list[Json]]) -> dict[str, dict[tuple[str, str], Json]]:
    """Runs that were held to AVX2 get their own. Of two races of one kind, the worse counts."""
    columns: dict[str, dict[tuple[str, str], Json]] = {}
    for title, runs in processors.items():
        held = f"{title.partition(',')[0]}, held to AVX2"
        for run in sorted(runs, key=lambda run: run["machine"].get("avx2", False)):
            for lead in (x for x in _leads(run) if x["dtype"] in _TYPES):
                column = columns.setdefault(held if run["machine"].get("avx2") else title, {})
                key = lead["dtype"], lead["workload"]
                column[key] = min(lead, column.get(key, lead), key=lambda x: x["ratio"])
    return columns


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(text)}</text>'


def _label(lead: Json) -> str:
    peer = lead["peer"]
    for variant in _VARIANTS:
        peer = peer.removesuffix(variant)
    return f"{lead['ratio']:.2f}x {peer}"


def draw(processors: dict[str, list[Json]]) -> str:
    """Takes each processor's runs, by its title."""
    columns = _columns(processors)
    if not columns:
        raise ValueError("no race has both Strop and a peer")
    logs = [math.log(lead["ratio"]) for each in columns.values() for lead in each.values()]
    least, most = min(-0.1, *logs), max(0.1, *logs)
    unit = _BARS / (most - least)
    axes = {title: _LEFT + _COLUMN * i - least * unit for i, title in enumerate(columns)}
    keys = dict.fromkeys(key for each in columns.values() for key in each)
    bold = 'font-weight="bold"'
    parts = [_text(12, 22, "Speed against the fastest peer", f'{bold} font-size="14"')]
    parts += [_text(_LEFT + _COLUMN * i, 46, title, bold) for i, title in enumerate(columns)]
    y, width = 52, _LEFT + _COLUMN * len(columns)
    for dtype in (x for x in _TYPES if any(key[0] == x for key in keys)):
        parts += [f'<path d="M12 {y}H{width - 12}" stroke="#ccc"/>', _text(12, y + 15, dtype, bold)]
        y += _ROW
        for key in (key for key in keys if key[0] == dtype):
            parts.append(_text(_LEFT - 10, y + 11, key[1], 'text-anchor="end"'))
            for title, axis in axes.items():
                if lead := columns[title].get(key):
                    length = unit * math.log(lead["ratio"])
                    colour = _BEHIND if length < 0 else _AHEAD
                    parts += [
                        f'<rect x="{axis + min(length, 0):.1f}" y="{y}" width="{abs(length):.1f}" '
                        f'height="13" fill="{colour}"/>',
                        _text(
                            axis + max(length, 0) + 6,
                            y + 11,
                            _label(lead),
                            f'fill="{_BEHIND}"' * (length < 0),
                        ),
                    ]
            y += _ROW
        y += 4
    for axis in axes.values():
        parts.append(f'<path d="M{axis:.1f} 52V{y}" stroke="#111"/>')
        parts.append(_text(axis, y + 13, "1x", 'text-anchor="middle"'))
    threads = sorted({run["machine"]["threads"] for runs in processors.values() for run in runs})
    caption = f"Inference; threads: {', '.join(map(str, threads))}; logarithmic bars"
    parts.append(_text(12, y + 34, caption, 'fill="#555"'))
    size = f'width="{width}" height="{y + 46}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        + "\n".join([f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
    )


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    by_processor: dict[str, list[Json]] = {}
    for given in (json.loads(Path(path).read_text()) for path in sys.argv[2:]):
        by_processor.setdefault(given["machine"]["cpu"], []).append(given)
    Path(sys.argv[1]).write_text(draw(by_processor))
