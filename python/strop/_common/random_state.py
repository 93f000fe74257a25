"""The state of the global random generators: torch's, Python's and numpy's."""

import contextlib
import json
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from strop import _private
from strop._native import native

Snapshot = tuple[torch.Tensor, dict[str, Any]]


def _others() -> dict[str, Any]:
    """In JSON's terms, all but torch's generator for the CPU."""
    state: dict[str, Any] = {"python": random.getstate()}
    if (accelerator := _private.accelerator_in_use()) is not None:
        state["accelerator"] = bytes(accelerator.get_rng_state().tolist()).hex()
    if (numpy := sys.modules.get("numpy")) is not None:
        name, words, *rest = numpy.random.get_state()
        state["numpy"] = (name, words.tolist(), *rest)
    return state


def _restore_others(state: dict[str, Any]) -> None:
    if "python" in state:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words), spare))
    if "accelerator" in state and (accelerator := _private.accelerator_in_use()) is not None:
        words = torch.frombuffer(bytearray.fromhex(state["accelerator"]), dtype=torch.uint8)
        accelerator.set_rng_state(words)
    if "numpy" in state and (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.set_state(tuple(state["numpy"]))


def snapshot() -> Snapshot:
    return torch.get_rng_state(), _others()


def restore(state: Snapshot) -> None:
    torch.set_rng_state(state[0])
    _restore_others(state[1])


def seed(value: int) -> None:
    torch.manual_seed(value)
    seed_outside_torch(value)


def seed_outside_torch(value: int) -> None:
    random.seed(value)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(value % 2**32)


@contextlib.contextmanager
def forked() -> Iterator[None]:
    state = snapshot()
    try:
        yield
    finally:
        restore(state)


def describe(group: native.Group) -> str:
    """Of every rank, as JSON."""
    return native.RandomState.describe(group, json.dumps(_others()))


def resume(text: str, rank: int) -> None:
    saved = native.RandomState(text, rank)
    saved.restore()
    try:
        _restore_others(json.loads(saved.others))
        if saved.new_seed is not None:
            seed(saved.new_seed)
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise native.Failure(f"its random state is not valid: {error!r}") from None
