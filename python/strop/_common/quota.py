"""Torch counts the machine's cores, and not those that a container is allowed."""

import functools
import warnings

import torch

from strop._native import native

_quota = functools.cache(native.processors_of_quota)
_has_warned = False


def warn_of_excess_threads() -> None:
    """Once, if torch has at least twice the threads that the cgroups give time for."""
    global _has_warned
    if _has_warned or (quota := _quota()) is None or torch.get_num_threads() < 2 * quota:
        return
    _has_warned = True
    warnings.warn(
        f"torch has {torch.get_num_threads()} threads, but this process's CPU quota is {quota}, so "
        f"calls will be throttled: use torch.set_num_threads({quota}) or OMP_NUM_THREADS={quota}",
        stacklevel=3,
    )
