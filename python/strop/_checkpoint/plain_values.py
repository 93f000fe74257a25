"""Python's plain values as the nodes of src/store/state.h, and back. Nothing is pickled."""

import dataclasses
import functools
import json
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from strop._checkpoint import records
from strop._common.paths import joined
from strop._native import native

Kind = native.StateKind
Node = native.StateNode


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"there is no dtype {name!r}")
    return dtype


_SEQUENCES: dict[Kind, Any] = {
    Kind.size: torch.Size,
    Kind.tuple: tuple,
    Kind.set: set,
    Kind.frozenset: frozenset,
    Kind.list: list,
}
# The type, and the ways to its text and back.
_TEXTS: dict[Kind, tuple[type, Callable[[Any], str], Callable[[Any], Any]]] = {
    Kind.bytes: (bytes, bytes.hex, bytes.fromhex),
    Kind.dtype: (torch.dtype, lambda x: str(x).removeprefix("torch."), _dtype_named),
    Kind.device: (torch.device, str, torch.device),
    Kind.path: (PurePath, str, Path),
    Kind.complex: (complex, str, complex),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def _scalar(value: Any, kind: Kind = Kind.plain) -> Node:
    if (isinstance(value, int) and not -(2**63) <= value < 2**63) or (
        isinstance(value, str) and _SURROGATE.search(value)
    ):
        return Node.of_scalar(kind, json.dumps(value), True)
    return Node.of_scalar(kind, value, False)


def node_of(
    value: Any, path: str, keep: Callable[[str, Tensor], str], in_record: bool = False
) -> Node:
    """`keep` stores a tensor, if it can under the name that it is given, and returns the name."""
    if isinstance(value, Tensor):
        return _scalar(keep(path, value), Kind.tensor)
    if (parts := records.taken_apart(value, in_record)) is not None:
        value, in_record = parts, True
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufc":
        if value.ndim == 0:
            return node_of(value.item(), path, keep)
        return _scalar(keep(path, torch.tensor(value.copy())), Kind.array)
    if value is None or isinstance(value, bool | int | float | str):
        return _scalar(value)
    if isinstance(value, Mapping):
        items = []
        for key, item in value.items():
            items.append(node_of(key, path, keep, in_record))
            items.append(node_of(item, joined(path, str(key)), keep, in_record))
        return Node.of_items(Kind.counter if isinstance(value, Counter) else Kind.dict, items)
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            items = [
                node_of(item, joined(path, str(i)), keep, in_record) for i, item in enumerate(value)
            ]
            return Node.of_items(kind, items)
    for kind, (each, as_text, _) in _TEXTS.items():
        if isinstance(value, each):
            return _scalar(as_text(value), kind)
    raise TypeError(
        f"'{path}' is a {type(value).__name__}, which cannot be saved without pickle; "
        "use tensors, numbers, strings, lists, dicts and dataclasses, or give it state_dict and "
        "load_state_dict"
    )


def plain_fields(pipeline: Any, members: Mapping[Any, Any]) -> dict[str, Any]:
    """What can be saved besides the `members` of a dataclass or a `Namespace` that has modules."""

    def is_plain(value: Any) -> bool:
        try:
            node_of(value, "", lambda name, _: name)
        except (TypeError, RecursionError):
            return False
        return True

    if isinstance(pipeline, Mapping) or not (
        dataclasses.is_dataclass(pipeline) or isinstance(pipeline, Namespace)
    ):
        return {}
    return {key: x for key, x in vars(pipeline).items() if key not in members and is_plain(x)}


def value_of(node: Node, stored: Callable[[Node], Any]) -> Any:
    """`stored` gives the value of a tensor, an array or a module."""
    class_named = functools.cache(records.class_named)

    def read(node: Node) -> Any:
        kind = node.kind
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([read(item) for item in node.items])
        if kind in (Kind.dict, Kind.counter):
            flat = [read(item) for item in node.items]
            items = dict(zip(flat[::2], flat[1::2], strict=True))
            is_counter = kind == Kind.counter
            return Counter(items) if is_counter else records.put_together(items, class_named)
        value = json.loads(node.value) if node.is_literal else node.value
        if kind == Kind.plain:
            return value
        return _TEXTS[kind][2](value) if kind in _TEXTS else stored(node)

    return read(node)
