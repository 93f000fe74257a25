"""What an accelerator is doing. Nothing here starts one that the program has not used."""

from typing import Any

import torch


def accelerator_in_use() -> Any:
    """Its module, such as `torch.cuda`, or None."""
    kind = torch.accelerator.current_accelerator()
    module = None if kind is None else torch.get_device_module(kind)
    return module if getattr(module, "is_initialized", bool)() else None


def synchronise() -> None:
    """Waits for every device in use, since a model need not be on the current one."""
    if (module := accelerator_in_use()) is torch.cuda:
        for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)
    elif module is not None:
        module.synchronize()


def is_in_cuda_graph() -> bool:
    """Whether kernels are being recorded. Nothing may then read a tensor or a generator."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
