"""Python's plain values as JSON, without pickle. docs/file-format.md has the form."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from strop._paths import joined

_SEQUENCES: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}


def encode(value: Any, path: str, keep: Callable[[str, Tensor], str]) -> Any:
    """`keep` stores a tensor, if it can under the name that it is given, and returns the name."""
    if isinstance(value, Tensor):
        return {"tensor": keep(path, value)}
    if type(value).__module__ == "numpy" and value.dtype.kind in "biufc":
        return (
            {"array": keep(path, torch.tensor(value.copy()))}
            if value.ndim
            else encode(value.item(), path, keep)
        )
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, path, keep), encode(item, joined(path, str(key)), keep)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode(item, joined(path, str(i)), keep) for i, item in enumerate(value)]
        return next(
            ({tag: items} for tag, kind in _SEQUENCES.items() if isinstance(value, kind)), items
        )
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    for tag, kind in (
        ("dtype", torch.dtype),
        ("device", torch.device),
        ("path", PurePath),
        ("complex", complex),
    ):
        if isinstance(value, kind):
            return {tag: str(value).removeprefix("torch." if tag == "dtype" else "")}
    raise TypeError(
        f"'{path}' is a {type(value).__name__}, which cannot be saved without pickle; "
        "use tensors, numbers, strings, lists and dicts, or give it state_dict and load_state_dict"
    )


def decode(node: Any, special: Callable[[str, Any], Any]) -> Any:
    """`special` gets the tag and contents of a tensor, an array, or a tag not known here."""
    if isinstance(node, list):
        return [decode(item, special) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if tag in ("dict", "counter"):
        items = {decode(key, special): decode(item, special) for key, item in contents}
        return Counter(items) if tag == "counter" else items
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(contents, special))
    if tag == "dtype" and isinstance(dtype := vars(torch).get(contents), torch.dtype):
        return dtype
    parsers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "complex": complex,
        "bytes": bytes.fromhex,
        "device": torch.device,
        "path": Path,
    }
    return parsers[tag](contents) if tag in parsers else special(tag, contents)
