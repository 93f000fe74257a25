"""Prints how a compiled model compares with its eager twin."""

import statistics
import time
from collections.abc import Callable

from torch import Tensor, nn

import strop


def seconds(call: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    for _ in range(5):
        call()
    return (time.perf_counter() - start) / 5


def compare(
    model: nn.Module,
    compiled: Callable[[], Tensor],
    eager: Callable[[], Tensor],
    tolerance: float = 1e-4,
) -> None:
    error = ((compiled() - eager()).norm() / eager().norm()).item()
    rounds = [(seconds(eager), seconds(compiled)) for _ in range(9)]
    slow, fast = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(strop.explain(model))
    print(f"\nRelative error against eager: {error:.1e}")
    print(f"Eager {slow:.2f} ms, Strop {fast:.2f} ms: {slow / fast:.1f}x as fast")
    if not error <= tolerance:
        raise SystemExit(f"The error is larger than {tolerance:g}.")
