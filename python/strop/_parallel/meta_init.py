"""Gives values to a model that was built on `meta`, with only a unit at a time in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private
from strop._native import native

Init = Callable[[nn.Module], object]


def _blank_value(dtype: torch.dtype) -> float | None:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return torch.iinfo(dtype).min if dtype in (torch.int32, torch.int64) else None


def is_blank(tensor: Tensor) -> bool:
    """Whether some of it has not been written since it left `meta`.

    Narrow types have no value to spare, so their zeros count as blank.
    """
    if (value := _blank_value(tensor.dtype)) is None:
        return not tensor.any()
    return bool((tensor.isnan() if value is torch.nan else tensor == value).any())


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


class _Walk:
    """Initialisers see stand-ins: real ones for what they are to fill, and `meta` for the rest."""

    def __init__(self, root: nn.Module, device: torch.device, init: Init | None) -> None:
        self._device, self._init = device, init
        self._slots = {module: _private.own_tensors(module) for module in root.modules()}
        tensors = {id(x): x for slots in self._slots.values() for _, x in slots}
        self.pending = {key: x for key, x in tensors.items() if x.is_meta}
        self._idle = {
            key: _like(x, torch.empty_like(x, device="meta"))
            if x.is_meta or isinstance(x, nn.Parameter)
            else x.clone()
            for key, x in tensors.items()
        }
        self.values: dict[int, Tensor] = {}

    def _new(self, tensor: Tensor) -> Tensor:
        data = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        return _like(tensor, data.fill_(_blank_value(tensor.dtype) or 0))

    def start(self, module: nn.Module) -> dict[int, Tensor]:
        """Makes room for its own tensors. Those that an earlier module shares get a spare."""
        own = {id(x): self._new(x) for _, x in self._slots[module] if id(x) in self.pending}
        self.values = own | self.values
        return self.values | own

    def run(self, lineage: list[nn.Module], real: Mapping[int, Tensor]) -> None:
        """Runs the initialisers of the last module."""
        module = lineage[-1]
        slots = [
            (_private.table_with(part, name), name, tensor)
            for part in module.modules()
            for name, tensor in self._slots[part]
        ]
        if not any(id(tensor) in real for _, _, tensor in slots):
            return
        steps: list[Any] = [self._init]
        if self._init is None:
            own = _private.own_initialiser(module)
            outer = map(_private.initialiser_of_parts, reversed(lineage))
            steps = [next(filter(None, outer), None)]
            if own is not None:
                steps.insert(0, lambda _: own())
        try:
            for table, name, tensor in slots:
                table[name] = real.get(id(tensor), self._idle[id(tensor)])
            for step in filter(None, steps):
                step(module)
            for table, name, tensor in slots:  # Some assign where others fill.
                value, now = real.get(id(tensor)), table[name]
                if value is not None and now is not value and not now.is_meta:
                    value.copy_(now)
        finally:
            for table, name, tensor in slots:
                table[name] = tensor


def move_each_tensor(module: nn.Module, device: torch.device) -> None:
    """In place. What is on `meta` stays there, for `initialise`."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not tensor.is_meta and tensor.device != device:
            tensor.data = tensor.data.to(device)
            if tensor.grad is not None:
                tensor.grad = tensor.grad.to(device)


def move_real_tensors(module: nn.Module, device: torch.device) -> None:
    """By the module's own `to` if it can, which may have more to move, or to pack for cuDNN."""
    places = {x.device for x in (*module.parameters(), *module.buffers())}
    if torch.device("meta") in places:
        move_each_tensor(module, device)
    elif places - {device}:
        module.to(device)


def initialise(
    root: nn.Module,
    device: torch.device,
    init: Init | None,
    holdings: Mapping[nn.Module, list[nn.Parameter]],
    take: Callable[[Tensor, Tensor], object],
) -> dict[str, Tensor]:
    """Runs initialisers from the leaves up, as constructors do.

    `take` gets the value of each parameter in `holdings` when its unit is done. Other tensors get
    theirs in place. Returns those that nothing has filled.
    """
    names = {id(x): name for name, x in (*root.named_parameters(), *root.named_buffers())}
    if not any(x.is_meta for x in (*root.parameters(), *root.buffers())):
        return {}
    walk, seen, blank = _Walk(root, device, init), set(), {}

    def finish(tensor: Tensor, place: Callable[[Tensor, Tensor], object]) -> None:
        value = walk.values.pop(id(tensor)).detach()
        del walk.pending[id(tensor)]
        if is_blank(value):
            blank[names[id(tensor)]] = tensor
        place(tensor, value)

    def visit(lineage: list[nn.Module]) -> None:
        module = lineage[-1]
        seen.add(module)
        for child in module.children():
            if child not in seen:
                visit([*lineage, child])
        walk.run(lineage, walk.start(module))
        held = [p for p in holdings.get(module, ()) if id(p) in walk.values]
        # The modules above may have their say on this unit too, and it cannot wait for their turn.
        for depth in range(len(lineage) - 1, 0, -1) if held else ():
            walk.run(lineage[:depth], {id(p): walk.values[id(p)] for p in held})
        for parameter in held:
            finish(parameter, take)

    with torch.no_grad():
        visit([root])
        for tensor in list(walk.pending.values()):
            finish(tensor, native.show)
    return blank
