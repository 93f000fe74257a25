"""The state of the global random generators: torch's, Python's and numpy's."""

import contextlib
import json
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from strop._native import native

KEY = "strop.random"


def _accelerator() -> Any:
    kind = torch.accelerator.current_accelerator()
    module = None if kind is None else torch.get_device_module(kind)
    return module if getattr(module, "is_initialized", bool)() else None


def snapshot() -> dict[str, Any]:
    state = {"torch": bytes(torch.get_rng_state().tolist()).hex(), "python": random.getstate()}
    if (accelerator := _accelerator()) is not None:
        state["accelerator"] = bytes(accelerator.get_rng_state().tolist()).hex()
    if (numpy := sys.modules.get("numpy")) is not None:
        name, words, *rest = numpy.random.get_state()
        state["numpy"] = (name, words.tolist(), *rest)
    return state


def restore(state: dict[str, Any]) -> None:
    def tensor(key: str) -> torch.Tensor:
        return torch.frombuffer(bytearray.fromhex(state[key]), dtype=torch.uint8)

    torch.set_rng_state(tensor("torch"))
    if "python" in state:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words), spare))
    if "accelerator" in state and (accelerator := _accelerator()) is not None:
        accelerator.set_rng_state(tensor("accelerator"))
    if "numpy" in state and (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.set_state(tuple(state["numpy"]))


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
    texts = group.gather_texts("saving a checkpoint", json.dumps(snapshot(), separators=(",", ":")))
    return f"[{','.join(texts)}]"


def resume(text: str, rank: int) -> None:
    """A rank that is new draws as the others did if they drew alike, and else on its own."""
    try:
        states = json.loads(text)
        restore(states[rank % len(states)])
        if rank >= len(states) and any(state["torch"] != states[0]["torch"] for state in states):
            seed(zlib.crc32(f"{rank} {text}".encode()))
    except (ValueError, LookupError, TypeError, ArithmeticError, RuntimeError) as error:
        raise native.Failure(f"its random state is not valid: {error!r}") from None
