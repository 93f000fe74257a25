"""A copy of a call's objects, which can be traced while the call goes on and changes the real ones.

A capture's guards describe whatever it traced, so the capture of a copy is right for any call that
it fits. Tensors are shared, since tracing reads none of their elements.
"""

import enum
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MethodType
from typing import Any

from torch import Tensor, nn

from strop import _private

_LONGEST = 1024  # The items of a longer container, such as a vocabulary, are not looked into.
_MOST_COPIES = 200_000
_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


def _base_of(kind: Any) -> Any:
    """The builtin type by which to copy its objects; None if they are to be shared."""
    if issubclass(kind, enum.Enum | logging.Logger) or hasattr(kind, "__del__") or kind is object:
        return None
    base = _private.builtin_base(kind)
    is_hook = str(kind.__module__).startswith("strop._compiler")
    return base if base in (object, *_CONTAINERS) and not is_hook else None


def _facts(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.device, x.requires_grad, None if x.is_nested else x.shape


class Snapshot:
    """Modules are many and seldom change, so the capturing thread copies them, in `finish`."""

    def __init__(
        self,
        names: Mapping[str, Any],
        kept: Collection[int],
        stand_in: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """With `stand_in`, the copy has what that makes of each tensor, and the real modules."""
        self._stand_in = stand_in
        self.has_stand_ins = False
        self._kept = kept  # The addresses of objects that are not to be copied.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._tensors: list[tuple[Tensor, Any]] = []
        self._unfilled: list[Any] = []
        self._modules: list[Any] = []
        self.is_lazy = False  # Tracing would make the parameters that are missing.
        self.names = {name: self._copy(value) for name, value in names.items()}
        self._fill()

    def finish(self) -> None:
        while self._modules:
            self._unfilled, self._modules = self._modules, []
            self._fill()

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if kind is tuple and len(value) <= _LONGEST:
            items = tuple(map(self._copy, value))
            return value if list(map(id, items)) == list(map(id, value)) else items
        if kind is MethodType:
            return MethodType(value.__func__, self._copy(value.__self__))
        if issubclass(kind, Tensor):
            if nn.parameter.is_lazy(value):
                self.is_lazy = True
            elif self._stand_in is not None and (other := self._stand_in(value)) is not value:
                self._copies[id(value)], self.has_stand_ins = (value, other), True
                return other
            else:
                self._tensors.append((value, _facts(value)))
            return value
        base = None if self._stand_in and issubclass(kind, nn.Module) else _base_of(kind)
        if base is None or id(value) in self._kept or len(self._copies) > _MOST_COPIES:
            return value
        self._copies[id(value)] = value, base.__new__(kind)
        (self._modules if issubclass(kind, nn.Module) else self._unfilled).append(value)
        return self._copies[id(value)][1]

    def _fill(self) -> None:
        """Each container is read in one step, since another thread may be changing it."""
        while self._unfilled:
            value = self._unfilled.pop()
            copy, base = self._copies[id(value)][1], _base_of(type(value))
            if issubclass(base, dict):
                pairs = list(base.items(value))
                for key, item in pairs:
                    base.__setitem__(
                        copy, key, self._copy(item) if len(pairs) <= _LONGEST else item
                    )
                if base is defaultdict:
                    copy.default_factory = value.default_factory
            elif base is list:
                items = list.copy(value)
                list.extend(copy, map(self._copy, items) if len(items) <= _LONGEST else items)
            elif base is set:
                set.update(copy, value)
            if type(value).__dictoffset__:
                attributes = object.__getattribute__(value, "__dict__").copy()
                copied = {name: self._copy(item) for name, item in attributes.items()}
                object.__getattribute__(copy, "__dict__").update(copied)

    def has_steady_tensors(self) -> bool:
        return all(_facts(x) == facts for x, facts in self._tensors)

    def wrongly_copied(self, reached: Iterable[Any], identified: Iterable[Any]) -> set[int]:
        """The objects that a trace also `reached` by another way, or whose copy it `identified`."""
        originals = {id(copy): address for address, (_, copy) in self._copies.items()}
        mutable = {id(x) for x in reached if id(x) in self._copies}
        return mutable | {originals[id(x)] for x in identified if id(x) in originals}
