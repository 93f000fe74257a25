"""Which of a module's parameters and children a method names, as its bytecode shows.

A method that computes with a parameter must see it whole from the start, since it may read the
shape first. One that does not must involve no other rank, since rank 0 may call it alone.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from strop import _private

Path = tuple[Any, ...]  # Attributes and constant keys, from `self` on.

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLED = object()  # It ends a path whose last attribute is called.
_FACTS = ("device", "dtype", "ndim", "dim", "numel", "requires_grad", "requires_grad_", "is_cuda")
# A method with one of these trains the model, and needs the slices and their gradients.
_TRAINING = frozenset(("backward", "manual_backward", "zero_grad", "grad"))


@dataclass
class Reads:
    parameters: list[nn.Parameter] = field(default_factory=list)  # Whose values it may use.
    calls_layers: bool = False  # Children that have parameters.
    writes: bool = False  # To a parameter.
    trains: bool = False


def _path_from(instructions: list[dis.Instruction], at: int) -> Path | None:
    """None if all that is asked is whether there is such a thing."""
    path = []
    while True:
        first, second = instructions[at], instructions[min(at + 1, len(instructions) - 1)]
        if first.opname in _ATTRIBUTES:
            path.append(first.argval)
            at += 1
            if first.opname == "LOAD_METHOD" or "NULL" in first.argrepr:
                return (*path, _CALLED)
        elif first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (
            second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
        ):
            path.append(first.argval)
            at += 2
        else:
            is_test = "NONE" in first.opname or "IS_OP" in (first.opname, second.opname)
            return None if is_test else tuple(path)


def _paths_in(code: CodeType, owner: str) -> Iterator[Path]:
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for at, each in enumerate(instructions):
        name = each.argval[-1] if isinstance(each.argval, tuple) and each.argval else each.argval
        is_load = "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF"
        if is_load and name == owner and (path := _path_from(instructions, at + 1)):
            yield path
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and owner in inner.co_freevars:
            yield from _paths_in(inner, owner)


@functools.lru_cache(maxsize=4096)
def _paths_of(code: CodeType) -> tuple[Path, ...]:
    return tuple(_paths_in(code, code.co_varnames[0])) if code.co_argcount else ()


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR")


def _codes(kind: type, name: str) -> Iterator[CodeType]:
    """Those of its bases too, which it may reach through `super()`."""
    for base in kind.__mro__:
        if isinstance(function := vars(base).get(name), FunctionType):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            yield code
            if "super" not in code.co_names:
                return


def _member(module: nn.Module, key: Any) -> Any:
    """It runs none of the module's code."""
    parameters, children = _private.parameters_of(module), _private.children_of(module)
    if isinstance(key, int):
        members = [*parameters.values(), *children.values()]
        return members[key] if -len(members) <= key < len(members) else None
    return parameters.get(key, children.get(key))


def _follow(module: nn.Module, path: Path, reads: Reads, seen: set[Any]) -> None:
    member, rest = _member(module, path[0]), path[1:]
    if path[0] == "forward":  # Called so, it passes by what stands around a call.
        _add(module, "forward", reads, seen)
    elif isinstance(member, nn.Module):
        if rest in ((_CALLED,), ("forward", _CALLED)):
            reads.calls_layers |= next(member.parameters(), None) is not None
        if rest:
            _follow(member, rest, reads, seen)
    elif member is not None and not (rest and rest[0] in _FACTS):
        reads.parameters.append(member)
        reads.writes |= any(isinstance(x, str) and x.endswith("_") for x in rest)


def _add(module: nn.Module, name: str, reads: Reads, seen: set[Any]) -> None:
    if (module, name) not in seen:
        seen.add((module, name))
        for code in _codes(type(module), name):
            reads.trains |= not _TRAINING.isdisjoint(code.co_names)
            assignable = {"data", *_private.parameters_of(module)}
            reads.writes |= "init" in code.co_names or not assignable.isdisjoint(_assigned(code))
            for path in _paths_of(code):
                _follow(module, path, reads, seen)


def reads_of(module: nn.Module, name: str) -> Reads:
    reads = Reads()
    _add(module, name, reads, set())
    return reads


@functools.lru_cache(maxsize=1024)
def own_methods(kind: type) -> list[str]:
    """Those that are neither torch's, nor take the place of one that every module has."""
    found: dict[str, bool] = {}
    for base in reversed(kind.__mro__):
        is_torchs = base.__module__.startswith("torch.")
        found |= {
            name: isinstance(x, FunctionType) and not is_torchs for name, x in vars(base).items()
        }
    return [
        name
        for name, is_own in found.items()
        if is_own and not name.startswith("__") and not hasattr(nn.Module, name)
    ]
