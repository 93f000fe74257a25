"""Seeing what is done to gradients: torch's functions that clip, and optimizers' steps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

# `clip_grad_norm_` looks up the first two by their private names.
_CLIPPING = {
    "get_total_norm": "_get_total_norm",
    "clip_grads_with_norm_": "_clip_grads_with_norm_",
    "clip_grad_value_": "clip_grad_value_",
}


@contextlib.contextmanager
def wrapping_clipping(wrap: Callable[[str, Callable[..., Any]], Any]) -> Iterator[None]:
    """Meanwhile, each of these functions of `nn.utils` is `wrap(name, function)`."""

    def replace(public: str, old: Any, new: Any) -> None:
        for owner, name in ((nn.utils, public), (clip_grad, _CLIPPING[public])):
            if getattr(owner, name) is old:
                setattr(owner, name, new)

    with contextlib.ExitStack() as stack:
        for public, private in _CLIPPING.items():
            original = getattr(clip_grad, private)
            wrapper = wrap(public, original)
            replace(public, original, wrapper)
            stack.callback(replace, public, wrapper, original)
        yield


@contextlib.contextmanager
def first_step_hook(hook: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, it runs before any optimizer's step, and before all other hooks."""
    with register_optimizer_step_pre_hook(hook) as handle:
        _global_optimizer_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        yield


def inner_schedulers(scheduler: object) -> list[Any]:
    """Those whose state is a part of this one's."""
    return list(getattr(scheduler, "_schedulers", ()))
