"""Undoes what trial calls do to a model's buffers."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private


class Backup:
    """Of one module's own buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._buffers = [
            (name, x, x.clone())
            for name, x in _private.buffers_of(module).items()
            if x is not None and not x.is_meta and not nn.parameter.is_lazy(x)
        ]
        self._attributes: dict[str, Any] = {
            name: x
            for name, x in vars(module).items()
            if isinstance(x, int | float | Tensor | None)
            and name not in ("training", _private.CALL_HOOK)
        }

    @torch.no_grad()
    def restore(self) -> None:
        table = _private.buffers_of(self._module)
        for name, buffer, backup in self._buffers:
            if table.get(name) is not buffer:
                table[name] = buffer
                # A cache that was replaced has attributes to match, such as its length.
                vars(self._module).update(self._attributes)
            if buffer.shape != backup.shape:
                buffer.data = backup.clone()
            elif buffer.layout == torch.strided and not torch.equal(buffer, backup):
                buffer.copy_(backup)


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(Backup(module).restore)
        yield
