"""Tunes each reference workload with every backend: `python -m bench.tuned [WORKLOAD...]`.

The times are those of the tuner's own race. The last column is measured again afterwards.
"""

import copy
import statistics
import sys
import timeit
from functools import partial

import torch

import strop
from bench.workloads import INFERENCE

NAMES = sys.argv[1:] or [name for name, each in INFERENCE.items() if each.strop_model is None]

print("| Workload | Chosen | ms | Fastest other | ms | Against eager |")
print("|---|---|---:|---|---:|---:|")
for name in NAMES:
    model, example = INFERENCE[name].build()
    eager = copy.deepcopy(model)
    report = strop.tune(model, [example, INFERENCE[name].inputs()], budget_s=300)
    print(report, file=sys.stderr)
    timed = [each for each in report.parts[""].candidates if each.seconds is not None]
    pair = sorted(timed, key=lambda each: (each.outcome != "chosen", each.seconds))[:2]
    repeats = max(3, int(0.03 / pair[0].seconds))
    with torch.no_grad():
        calls = [partial(each, *example) for each in (eager, model)]
        rounds = [
            [statistics.median(timeit.repeat(call, number=1, repeat=repeats)) for call in calls]
            for _ in range(7)
        ]
    cells = [f"`{each.backend}` | {each.seconds * 1e3:.3g}" for each in pair]
    ratio = statistics.median(slow / fast for slow, fast in rounds)
    print(f"| `{name}` | {' | '.join(cells)} | {ratio:.1f}x |", flush=True)
