"""`torch.optim.Muon` on slices. Only its orthogonalisation needs whole matrices, so the ranks take
one each at a time, and send back the slices of its step."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim

from strop._native import native
from strop._parallel.data_parallel import Slice, slice_of

_WHAT = "Muon's step"
_Member = tuple[Tensor, Tensor, Tensor, Slice]  # A parameter, its gradient and its momentum.


def is_torchs_muon(optimizer: optim.Optimizer) -> bool:
    muon: Any = getattr(optim, "Muon", None)
    return muon is not None and inspect.unwrap(type(optimizer).step) is inspect.unwrap(muon.step)


def _step_round(step: Callable[..., None], members: list[_Member], options: dict[str, Any]) -> None:
    """The rank with each member's number works out that member's change."""
    group, beta = members[0][3].parallel.group, options["momentum"]
    directions, changes = [], []
    for rank, (parameter, gradient, momentum, part) in enumerate(members):
        momentum.lerp_(gradient, 1 - beta)
        direction = gradient.lerp(momentum, beta) if options["nesterov"] else momentum
        # Torch rounds it so too, before anything else.
        directions.append(native.Portion(direction.bfloat16(), part.begin, part.whole, rank))
        changes.append(parameter.new_empty(part.shape, dtype=torch.float32))
    wholes = native.gather_wholes(group, _WHAT, directions)
    change = torch.empty(0)
    if group.rank < len(members):
        direction = wholes[group.rank]
        change = torch.zeros_like(direction, dtype=torch.float32)
        bare = options | {"momentum": 0, "nesterov": False, "weight_decay": 0}
        step([change], [direction], [torch.zeros_like(direction)], **bare)
    portions = [
        native.Portion(own, member[3].begin, member[3].whole, rank)
        for rank, (own, member) in enumerate(zip(changes, members, strict=True))
    ]
    native.scatter_wholes(group, _WHAT, portions, [change] * len(portions))
    for (parameter, *_), own in zip(members, changes, strict=True):
        parameter.mul_(1 - options["lr"] * options["weight_decay"]).add_(own)


def step_muon(step: Callable[..., None], *lists: list[Tensor], **options: Any) -> None:
    """`lists` are those of parameters, gradients and momenta that torch's `step` takes."""
    sharded: dict[native.Group, list[_Member]] = {}
    for parameter, gradient, momentum in zip(*lists, strict=True):
        if (part := slice_of(parameter)) is None:
            step([parameter], [gradient], [momentum], **options)
        else:
            member = (parameter, gradient, momentum, part)
            sharded.setdefault(part.parallel.group, []).append(member)
    for group, members in sharded.items():
        members.sort(key=lambda member: sorted(member[3].whole))  # So a round's are alike in cost.
        for first in range(0, len(members), group.size):
            _step_round(step, members[first : first + group.size], options)
