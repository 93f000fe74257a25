"""Describes values and code in words that hold from one process to the next."""

import enum
import functools
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from strop._private import compatibility
from strop._private.tensors import dispatch_keys

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_PLAIN = {bool, int, float, complex, str, bytes, type(None)}
_CALLED = (FunctionType, property, staticmethod, classmethod)
with compatibility.or_give_up():
    _Key: Any = torch._C.DispatchKey
    _OF_MODE = dispatch_keys(torch.empty(0)) - torch._C.DispatchKeySet(_Key.CPU)

# Dynamo's kinds of guard, by what they ask. Those of the first set are told the answer.
_TOLD = {
    "DICT_CONTAINS",
    "DICT_NOT_CONTAINS",
    "DUPLICATE_INPUT",
    "NOT_PRESENT_IN_GENERIC_DICT",
    "SET_CONTAINS",
    "SET_NOT_CONTAINS",
    "guard_twins_with",
}
_OF_VALUE = {"BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH", "_guard_contents"}
_OF_LENGTH = {"EMPTY_NN_MODULE_HOOKS_DICT", "SEQUENCE_LENGTH"}
_OF_KEYS = {
    "DICT_KEYS_MATCH",
    "MAPPING_KEYS_CHECK",
    "ORDERED_DICT_KEYS_MATCH",
    "ORDERED_DICT_ORDER_MATCH",
}
OF_IDENTITY = {
    "BUILTIN_MATCH",
    "CLASS_MATCH",
    "CLOSURE_MATCH",
    "FUNCTION_CODE_MATCH",
    "FUNCTION_MATCH",
    "ID_MATCH",
    "MODULE_MATCH",
    "NATIVE_METHOD_MATCH",
}
OF_THE_THREAD = {
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
    "DEFAULT_DEVICE",
    "DETERMINISTIC_ALGORITHMS",
    "DUAL_LEVEL",
    "FX_ANNOTATION",
    "GLOBAL_STATE",
    "GRAD_MODE",
    "TORCH_FUNCTION_STATE",
}


class UnportableError(Exception):
    """A capture depends on something that cannot be told again."""


def digest_of(*parts: object) -> str:
    data = b"\0".join(x if isinstance(x, bytes) else repr(x).encode() for x in parts)
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_code(code: CodeType) -> str:
    """Of what it does, wherever it is written."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    table = getattr(code, "co_exceptiontable", b"")
    return digest_of(code.co_code, table, names, counts, describe(code.co_consts))


@functools.cache
def digest_of_source(module: str) -> str | None:
    path = getattr(importlib.import_module(module), "__file__", None)
    return digest_of(Path(path).read_bytes()) if path and Path(path).is_file() else None


def describe_name(module: str, name: str) -> Any:
    """What a qualified name leads to now."""
    found: Any = sys.modules.get(module)
    for part in name.partition(".<")[0].split("."):
        found = inspect.getattr_static(found, part, None)
    return _describe_member(found)


def describe_members(kind: type, names: frozenset[str]) -> Any:
    """Dynamo has no guard on the methods of an object that the call itself makes."""
    return [
        (name, _describe_member(member))
        for base in kind.__mro__
        if str(base.__module__).partition(".")[0] not in ("torch", "builtins")
        for name, member in sorted(vars(base).items())
        if name in names or (name.startswith("__") and type(member) is FunctionType)
    ]


def _describe_member(found: Any) -> Any:
    """A function, through any decorators, or a constant."""
    layers: list[Any] = [repr(found) if type(found) in _PLAIN else None]
    while isinstance(found, _CALLED) and len(layers) < 16:
        layers.append(describe(found) if isinstance(found, FunctionType) else None)
        found = found.fget if isinstance(found, property) else getattr(found, "__wrapped__", None)
    return layers


def describe(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return repr(value)
    if kind is CodeType:
        return digest_of_code(value)
    if kind is FunctionType:
        return value.__module__, value.__qualname__, digest_of_code(value.__code__)
    if kind is MethodType:
        return describe(value.__func__)
    if isinstance(value, type):
        return [f"{base.__module__}.{base.__qualname__}" for base in value.__mro__]
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, tuple | list):
        return kind.__name__, [describe(x) for x in value]
    if isinstance(value, set | frozenset):
        return kind.__name__, sorted(repr(describe(x)) for x in value)
    if isinstance(value, dict):
        return kind.__name__, [describe(x) for x in value.items()]
    if isinstance(value, torch.nn.Module):  # What was read of it has guards of its own.
        return describe(kind)
    if isinstance(value, Tensor) or kind.__name__ == "ndarray":
        raise UnportableError(f"it depends on which {kind.__name__} it has")
    content = describe(value.value) if isinstance(value, enum.Enum) else None
    return describe(kind), _ADDRESS.sub("", repr(value)), content


def fact_of(guard: str, value: Any, keywords: Mapping[str, Any]) -> Any:
    """All that a guard of this kind would hold against a later value."""
    if guard in _TOLD:
        return None
    if guard in _OF_VALUE or guard in OF_IDENTITY:
        is_of_order = guard == "_guard_contents" and isinstance(value, dict)
        return describe(list(value) if is_of_order else value)
    if guard == "TYPE_MATCH":
        return describe(type(value))
    if guard in _OF_LENGTH:
        return type(value).__qualname__, len(value)
    if guard in _OF_KEYS:
        # It grows as libraries are imported. Each entry that was used has a guard of its own.
        is_registry = value is torch.utils._pytree.SUPPORTED_NODES
        return type(value).__qualname__, None if is_registry else describe(list(value))
    if guard == "HASATTR":
        return hasattr(value, keywords["attr"])
    if guard == "NOT_NONE_MATCH":
        return value is None
    if guard == "TENSOR_MATCH" and type(value) in (Tensor, torch.nn.Parameter):
        marks = [name for name in vars(value) if name.endswith("_indices")]
        keys = (dispatch_keys(value) | _OF_MODE).raw_repr()
        return (
            type(value).__name__,
            str(value.dtype),
            str(value.device),
            value.requires_grad,
            keys,
            marks,
        )
    raise UnportableError(f"it has a guard of the kind {guard}")
