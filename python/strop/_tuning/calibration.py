"""Measures the inputs of layers, for the engine to choose their scales by."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from strop import _private

_aten: Any = torch.ops.aten
# The places of the input and the weight among the arguments.
_PRODUCTS = {
    _aten.mm.default: (0, 1),
    _aten.addmm.default: (1, 2),
    _aten.linear.default: (0, 1),
    _aten.matmul.default: (0, 1),
}
_CONVOLUTIONS = (_aten.convolution.default, _aten.conv2d.default, _aten.conv2d.padding)


class InputMeter(_private.TorchDispatchMode):
    """While it is active, it sees each product of these weights, whichever module makes it."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {_private.storage_identity(x): name for name, x in weights.items()}
        self._squares: dict[str, Tensor] = {}
        self._ranges: dict[str, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS:
            x, weight = (args[place] for place in _PRODUCTS[op])
            if weight.layout == torch.strided and x.layout == torch.strided and not x.is_nested:
                self._add(self._names.get(_private.storage_identity(weight)), x)
        elif op in _CONVOLUTIONS and args[1].dim() == 4 and args[0].layout == torch.strided:
            self._widen(self._names.get(_private.storage_identity(args[1])), args[0])
        return op(*args, **(kwargs or {}))

    def _add(self, name: str | None, x: Tensor) -> None:
        if name is not None and x.numel():
            squares = x.reshape(-1, x.shape[-1]).double().square().sum(0)
            before = self._squares.get(name, torch.zeros_like(squares))
            self._squares[name] = before + squares if before.shape == squares.shape else before

    def _widen(self, name: str | None, images: Tensor) -> None:
        if name is not None and images.numel():
            channels = images.transpose(0, -3).flatten(1).float().nan_to_num(0, 0, 0)
            low, high = channels.aminmax(dim=1)
            before = self._ranges.get(name, (low, high))
            if before[0].shape == low.shape:
                self._ranges[name] = low.minimum(before[0]), high.maximum(before[1])

    def input_ranges(self) -> dict[str, list[float]]:
        """For each convolution's weight, the lowest number in each channel, then the highest."""
        return {name: torch.cat(ends).tolist() for name, ends in self._ranges.items()}

    def input_rms(self) -> dict[str, list[float]]:
        """For each weight, the root mean square of each input, as a share of the largest."""
        return {
            name: (x / x.max()).sqrt().nan_to_num().float().tolist()
            for name, x in self._squares.items()
        }
