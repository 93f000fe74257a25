"""Whether objects, such as a model's layers, differ in nothing but their tensors and indices."""

import contextlib
import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import Unsupported

from strop._private.tensors import dispatch_keys

Path = tuple[Any, ...]

_CONSTANTS = {bool, int, float, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
_FIELDS = {
    MethodType: ("__func__", "__self__"),
    FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
}
_HEAP_TYPE = 1 << 9
_TABLES = {dict, OrderedDict}


class UnlikeError(Exception):
    """A layer cannot stand for another."""


def require(condition: object, why: str) -> None:
    if not condition:
        raise UnlikeError(why)


@contextlib.contextmanager
def unless_unlike(subject: str) -> Iterator[None]:
    """The logger `strop.layers` says why, when debugging."""
    try:
        yield
    except (UnlikeError, Unsupported) as error:
        logging.getLogger("strop.layers").debug("%s is traced in full: %s", subject, error)


@functools.lru_cache(maxsize=1024)
def builtin_base(kind: Any) -> Any:
    """The type that holds its objects' state apart from `__dict__`; None if slots hold some too."""
    for base in kind.__mro__:
        if (
            not base.__flags__ & _HEAP_TYPE
            or type(vars(base).get("__new__")) is BuiltinFunctionType
        ):
            is_larger = kind.__basicsize__ > base.__basicsize__ + 2 * tuple.__itemsize__
            return None if is_larger else base
        if vars(base).get("__slots__"):
            break
    return None


def _facts(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.requires_grad, x.device, dispatch_keys(x)


class Likeness:
    """Walks a witness, a template and some others in step. Raises `UnlikeError` if they differ.

    What the first two share, the others must share too. A numeric attribute in which they
    differ is an *index*, and the others may have their own. Only attributes in `names` count.
    """

    def __init__(
        self, names: frozenset[str] | None, witness: Any, template: Any, others: Sequence[Any]
    ) -> None:
        self.indices: dict[Path, list[Any]] = {}  # The witness's, the template's, the others'.
        self.members: dict[int, list[Any]] = {}  # The same, by the address of the template's.
        self._names = names
        require(len(set(map(id, others))) == len(others), "two of them are one")
        self._visit([witness, template, *others], ())
        for column in list(zip(*self.members.values(), strict=True))[2:]:
            require(len(set(map(id, column))) == len(column), "two members are one")

    def _visit(self, row: list[Any], path: Path, is_attribute: bool = False) -> None:
        witness, template = row[:2]
        kind: Any = type(template)
        require(all(type(x) is kind for x in row), "a type differs")
        if kind in _CONSTANTS:
            if is_attribute and kind in (int, float) and witness != template:
                self.indices[path] = row
            else:
                same = list(map(repr, row)) if kind is float else row
                require(same.count(same[1]) == len(row), "a value differs")
            return
        if kind is not tuple:
            if witness is template or id(template) in self.members:
                known = self.members.get(id(template), [template] * len(row))
                return require(list(map(id, row)) == list(map(id, known)), "sharing differs")
            self.members[id(template)] = row
        if isinstance(template, Tensor):
            require(kind in (Tensor, nn.Parameter), "a tensor is of a subclass")
            require(template.layout == torch.strided and not template.is_nested, "it is not dense")
            facts = _facts(template)
            require(all(_facts(x) == facts for x in row), "a tensor differs")
            tables = [vars(x) for x in row]
            return self._visit_tables(tables, path, self._names) if any(tables) else None
        if kind in _TABLES:
            return self._visit_tables(row, path, None)
        if kind in (tuple, list):
            return self._visit_tables([dict(enumerate(x)) for x in row], path, None)
        if kind is set:
            return require(row.count(template) == len(row), "a set differs")
        if kind in _FIELDS:
            tables = [{name: getattr(x, name) for name in _FIELDS[kind]} for x in row]
            return self._visit_tables(tables, path, None)
        require(builtin_base(kind) is object and kind.__dictoffset__, "an object has hidden state")
        tables = [object.__getattribute__(x, "__dict__") for x in row]
        return self._visit_tables(tables, path, self._names, are_attributes=True)

    def _visit_tables(
        self,
        tables: list[dict[Any, Any]],
        path: Path,
        names: frozenset[str] | None,
        are_attributes: bool = False,
    ) -> None:
        keys = list(tables[1])
        require(all(list(table) == keys for table in tables), "the keys differ")
        for key in keys:
            if names is None or key in names:
                self._visit([table[key] for table in tables], (*path, key), are_attributes)


_guards: "weakref.WeakValueDictionary[str, TwinGuard]" = weakref.WeakValueDictionary()


@dataclass
class TwinGuard:
    """Stands for all Dynamo's guards on repeats: they must still be twins of their template."""

    attribute: str  # Of the guarded object. It holds the layers, under these keys:
    keys: list[Any]
    names: frozenset[str] | None
    indices: dict[Path, list[Any]] = field(default_factory=dict)

    def _likeness(self, owner: Any) -> Likeness:
        witness, template, *others = (getattr(owner, self.attribute)[key] for key in self.keys)
        return Likeness(self.names, witness, template, others)

    def __call__(self, owner: Any) -> bool:
        try:
            return self._likeness(owner).indices == self.indices
        except (UnlikeError, LookupError, AttributeError, TypeError, ValueError):
            return False

    def label(self, source: str) -> str:
        """What a failure is reported as. It also leads back to this guard."""
        label = f"the items of {source}.{self.attribute} are no longer alike  # {id(self):x}"
        _guards[label] = self
        return label

    @staticmethod
    def labelled(label: str) -> "TwinGuard | None":
        return _guards.get(label)

    def objects(self, owner: Any) -> list[Any]:
        """All that the guard reads, each after what holds it."""
        members = [x for row in self._likeness(owner).members.values() for x in row]
        return [vars(owner)[self.attribute], *members]
