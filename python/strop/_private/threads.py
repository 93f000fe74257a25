"""Lets one thread capture for another, and leave the process's state to the others."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config

from strop._private.devices import accelerator_in_use

_DEVICES = ("cpu", "cuda")


def _unless_on(thread: int, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (
        None if threading.get_ident() == thread else function(*args, **kwargs)
    )


@contextlib.contextmanager
def restoring_nothing() -> Iterator[None]:
    """Tracing ends by putting these back as they were, which would undo what other threads did.
    It also collects garbage, which would stop them."""
    setters = (
        (torch.random, "set_rng_state"),
        (torch.cuda, "set_rng_state"),
        (torch, "set_default_dtype"),
        (random, "setstate"),  # In torch 2.11.
    )
    with contextlib.ExitStack() as stack:
        for owner, name in setters:
            setter = _unless_on(threading.get_ident(), getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, setter))
        stack.enter_context(config.patch(run_gc_after_compile=False))
        yield


class ThreadModes:
    """This thread's modes, for another to take on."""

    def __init__(self) -> None:
        self._inference, self._gradients = (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
        )
        self._casts = [
            (x, torch.get_autocast_dtype(x)) for x in _DEVICES if torch.is_autocast_enabled(x)
        ]
        self._keeps_casts, self._threads = (
            torch.is_autocast_cache_enabled(),
            torch.get_num_threads(),
        )
        self._stream = torch.accelerator.current_stream() if accelerator_in_use() else None
        self.can_be_taken_on = not (
            torch._C._len_torch_function_stack()
            or torch._C._autograd._top_saved_tensors_default_hooks(True)
        )

    @contextlib.contextmanager
    def taken_on(self) -> Iterator[None]:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self._stream is not None:  # A new thread is on the first device.
            torch.accelerator.set_device_index(self._stream.device_index)
            torch.accelerator.set_stream(self._stream)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._gradients))
            for device, dtype in self._casts:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=self._keeps_casts))
            yield
