"""Tries Strop on a small model, before a torch that it does not know gets a user's."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private

_has_begun = False


def _values(*sizes: int) -> Tensor:
    """The generator of random numbers is the user's."""
    return torch.arange(torch.Size(sizes).numel(), dtype=torch.float32).sin().view(sizes)


class _Sample(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight, self.activation, self.scale = nn.Parameter(_values(4, 4)), nn.Tanh(), 2

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(x @ self.weight) * self.scale
        return result


# A guard must notice each of these.
_CHANGES: dict[str, Callable[[Any], object]] = {
    "nothing": lambda _: None,
    "a weight": lambda model: model.weight.data.neg_(),
    "an attribute": lambda model: setattr(model, "scale", 3),
    "a hook": lambda model: model.activation.register_forward_hook(lambda _, __, y: y + 1),
}


def _compare(make_hook: Callable[[nn.Module], Any]) -> None:
    eager = _Sample()
    ours = copy.deepcopy(eager)
    hook = make_hook(ours)
    _private.set_call_hook(ours, hook)
    for subject, change in _CHANGES.items():
        change(eager), change(ours)
        for rows in (2, 2, 2, 2, 3):  # The later calls skip most guards.
            with torch.no_grad():
                if not ours(x := _values(rows, 4)).allclose(eager(x), atol=1e-3):
                    raise RuntimeError(f"a result was wrong after a change to {subject}")
    found, wanted = (torch.autograd.grad(m(x).sum(), m.weight)[0] for m in (ours, eager))
    if not found.allclose(wanted, atol=1e-3):
        raise RuntimeError("a gradient was wrong")
    if not hook.cache.engine_calls:
        raise RuntimeError(next(iter(hook.cache.eager_calls)) or "nothing was captured")


def run_once(make_hook: Callable[[nn.Module], Any]) -> None:
    """Afterwards Strop either works, or has given up."""
    global _has_begun
    if (
        _has_begun
        or not _private.compatibility.is_unknown
        or _private.compatibility.why_all_is_eager
    ):
        return
    _has_begun = True

    def run() -> None:
        with _private.capture_turn(waits=True):
            _compare(make_hook)

    # A new thread has none of the caller's modes.
    with _private.compatibility.or_give_up(), ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()
