"""A tuning report as one page of HTML."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from strop._inspect import Inspection
from strop._tuning import COLUMNS, Part, Tuning, rows_of, speed_up, summary_of

_STYLE = """
:root { color-scheme: light dark; --accent: #1a7f5a; --quiet: #8886; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; }
html { padding: 0 1rem; }
h2 { margin-top: 2rem; overflow-wrap: anywhere; } p { margin: .2rem 0; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--quiet); }
td:first-child, td:last-child { overflow-wrap: anywhere; }
td:has(.bar) { white-space: nowrap; }
.chosen { font-weight: 600; color: var(--accent); }
.bar { display: inline-block; height: .7rem; margin-right: .5rem; background: var(--accent); }
svg { width: 100%; max-width: 44rem; font-size: 12px; fill: currentColor; }
svg line { stroke: var(--quiet); } svg .limit { stroke: #c2410c; stroke-dasharray: 5 4; }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 590, 22, 250
_MOST_MODULES = 40


def _table(head: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each row is a class and its cells, which are HTML already."""
    body = "".join(
        f'<tr class="{kind}"><td>{"</td><td>".join(cells)}</td></tr>' for kind, cells in rows
    )
    return f"<table><tr><th>{'</th><th>'.join(head)}</th></tr>{body}</table>"


def _text(x: float, y: float, words: str, anchor: str = "middle", kind: str = "") -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"'
    return f'<text {place} class="{kind}" fill="currentColor">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str = "") -> str:
    return f'<line x1="{x1:.0f}" y1="{y1:.0f}" x2="{x2:.0f}" y2="{y2:.0f}" class="{kind}"/>'


def _chart(part: Part, tolerance: float) -> str:
    """Speed against the logarithm of the error. What was too wrong to be timed lies on the axis."""
    points = [
        (c, c.error, speed_up(part, c) or 0)
        for c in part.candidates
        if c.error is not None and math.isfinite(c.error)
    ]
    points = [(c, error, 0 if math.isnan(speed) else speed) for c, error, speed in points]
    powers = [
        math.log10(x) for x in (tolerance, *(error for _, error, _ in points)) if 0 < x < math.inf
    ] or [0]
    low, high = math.floor(min(powers)) - 1, math.floor(max(powers)) + 1
    top = math.floor(max(speed for _, _, speed in points)) + 1

    def across(error: float) -> float:
        return (
            _LEFT
            + 12
            + (_RIGHT - _LEFT - 12)
            * ((math.log10(error) if error > 0 else low) - low)
            / (high - low)
        )

    def up(speed: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * speed / top

    marks = [
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "Error"),
        _text(0, 11, "Speed against eager", "start"),
    ]
    for power in range(low, high + 1, math.ceil((high - low) / 10)):
        marks.append(
            _text(across(10.0**power), _BOTTOM + 20, "0" if power == low else f"1e{power}")
        )
    for tick in range(0, top + 1, math.ceil(top / 6)):
        marks += [
            _line(_LEFT, up(tick), _RIGHT, up(tick)),
            _text(_LEFT - 8, up(tick) + 4, f"{tick}x", "end"),
        ]
    if 0 < tolerance < math.inf:
        marks += [
            _line(across(tolerance), _TOP, across(tolerance), _BOTTOM, "limit"),
            _text(across(tolerance), _TOP - 6, "tolerance"),
        ]
    labels: list[tuple[float, float]] = []
    for candidate, error, speed in sorted(points, key=lambda point: point[2]):
        x, y = across(error), up(speed) - 4
        for other_x, other_y in labels:
            y = min(y, other_y - 13) if abs(other_x - x) < 90 else y
        labels.append((x, y))
        kind = "chosen" * (candidate.outcome == "chosen")
        marks.append(
            f'<circle cx="{x:.0f}" cy="{up(speed):.0f}" r="5" class="{kind}" fill="currentColor"/>'
        )
        marks.append(
            _text(x + 8, y, candidate.backend + " (not timed)" * (speed == 0), "start", kind)
        )
    opening = '<svg viewBox="0 0 700 300" role="img" aria-label="Speed against error">'
    return f"{opening}{''.join(marks)}</svg>"


def _modules(inspection: Inspection) -> str:
    largest = sorted(inspection.modules, key=lambda path: -inspection.modules[path].share)[
        :_MOST_MODULES
    ]
    rows = [
        (
            "",
            [
                escape(path or "(root)").replace(".", ".<wbr>"),
                escape(each.kind),
                f"{each.seconds * 1e3:.2f}",
                f'<span class="bar" style="width:{6 * each.share:.2f}rem"></span>{each.share:.0%}',
            ],
        )
        for path, each in inspection.modules.items()
        if path in largest
    ]
    return _table(("Module", "Type", "ms", "Share"), rows)


def page(report: Tuning) -> str:
    body = ["<h1>Tuning report</h1>", *(f"<p>{escape(line)}</p>" for line in summary_of(report))]
    for path, part in report.parts.items():
        rows = [
            ("chosen" * (row[-1] == "chosen"), [escape(cell) for cell in row])
            for row in rows_of(part)
        ]
        body += [
            f"<h2>{escape(path or '(root)')}: {part.share:.0%} of the time</h2>",
            _chart(part, report.tolerance),
            _table(COLUMNS, rows),
        ]
    body += ["<h2>Time by module, in eager</h2>", _modules(report.inspection)]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += "<title>Tuning report</title>"
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>{"".join(body)}</html>\n'
