"""Reads each kind of checkpoint as one kind of tree, whose tensors are still in their files."""

import argparse
import contextlib
import json
import math
import os
import pickle
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from strop._checkpoint import plain_values, records
from strop._common.paths import PathLike, joined
from strop._common.progress import progress
from strop._native import native
from strop._parallel import Slice


class LoadError(RuntimeError, ValueError):
    """A file was refused. Nothing has been changed."""


@dataclass(slots=True)
class Stored:
    file: native.Checkpoint
    name: str  # Tied tensors have the same.
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    is_array: bool = False
    begin: int = 0  # Of a slice, among the elements of the entry.

    def view(self) -> Tensor:
        """It is read from the file only as it is touched."""
        elements = self.file.view(self.name).view(-1)
        return elements[self.begin : self.begin + math.prod(self.shape)].view(self.shape)

    def read(self) -> Any:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.file.read_into([(self.name, tensor)], [self.begin], int)
        return tensor.numpy() if self.is_array else tensor


def sliced(source: Stored | Tensor, part: Slice) -> Stored | Tensor:
    """This rank's slice of a whole tensor."""
    if isinstance(source, Tensor):
        return part.of(source)
    nbytes = part.shape[-1] * source.dtype.itemsize
    return replace(source, shape=part.shape, nbytes=nbytes, begin=part.begin)


class ModuleState(dict[str, Any]):
    """A state dict whose keys are known to be a plain model's."""

    # What torch tells a module, by its path, about the code that saved it.
    version: Callable[[str], dict[str, Any]]
    choices: Mapping[str, Any] = MappingProxyType({})  # Of `strop.tune`, by path.
    is_own: bool = False  # Strop has saved it from a module.


@contextlib.contextmanager
def refusing(path: PathLike) -> Iterator[None]:
    """Reports the errors of the C++ reader, and puts the file's name on those that lack it."""
    try:
        yield
    except (native.Failure, LoadError) as error:
        named = str(error).startswith(os.fspath(path).removesuffix(os.sep))
        raise LoadError(str(error) if named else f"{os.fspath(path)}: {error}") from None


def stored_in(file: native.Checkpoint) -> dict[str, Stored]:
    return {
        name: Stored(file, owner, getattr(torch, dtype), shape, size)
        for name, owner, dtype, shape, size in file.entries()
    }


def tree_of(file: native.Checkpoint) -> Any:
    stored = stored_in(file)
    text = file.metadata().get(native.STATE_KEY)
    if text is None or not file.has_checksums():
        return stored

    def stored_value(node: native.StateNode) -> Any:
        if (module := node.module) is None:
            stored[node.value].is_array = node.kind == native.StateKind.array
            return stored[node.value]
        values, versions = (
            {key: plain_values.value_of(each, stored_value) for key, each in nodes.items()}
            for nodes in (module.values, module.versions)
        )
        path = module.path
        state = ModuleState(
            (key, values[key] if key in values else stored[joined(path, key)])
            for key in module.keys
        )
        state.version = lambda part: versions.get(part, {"version": 1})
        state.choices, state.is_own = json.loads(module.choices), True
        return state

    tree = native.StateNode.decode(text)
    try:
        return plain_values.value_of(tree, stored_value)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise LoadError(f"its description of the state is not valid: {error!r}") from None


def _read_pickled(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(
            list({argparse.Namespace} - set(torch.serialization.get_safe_globals()))
        ):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        cause = next((line for line in str(error).splitlines() if "GLOBAL" in line), str(error))
        raise LoadError(
            f"torch cannot read it as weights alone, and any other way could run code: "
            f"{cause.strip()}"
        ) from None
    except Exception as error:
        raise LoadError(f"torch cannot read it, so it is truncated or damaged: {error}") from None


def _read_file(path: Path) -> Any:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] != b"{" and start.startswith((b"PK\3\4", b"\x80")):
            return _read_pickled(path)
    checkpoint = native.Checkpoint(path)
    checkpoint.require_originals("be loaded as a checkpoint")
    return tree_of(checkpoint)


def metadata_in(tree: Any) -> dict[str, str]:
    """Of the file that the tree's first tensor is in."""
    found: list[Stored] = []
    with_stored(tree, found.append)
    return found[0].file.metadata() if found else {}


def read_tree(path: PathLike) -> Any:
    shards = native.CheckpointFiles(path)
    contents = [_read_file(file) for file in shards.files]
    for key, file in shards.listed:
        if not isinstance(contents[file], Mapping) or key not in contents[file]:
            raise LoadError(shards.lacking(key, file))
    return {k: x for each in contents for k, x in each.items()} if shards.listed else contents[0]


def with_stored(tree: Any, change: Callable[[Stored], Any]) -> Any:
    """A copy of the tree, with something else for each stored tensor."""
    if isinstance(tree, Stored):
        return change(tree)
    if isinstance(tree, Tensor):  # It is mapped from its file.
        return tree if change is not Stored.read else tree.detach().clone()
    if isinstance(tree, dict):
        items = {key: with_stored(item, change) for key, item in tree.items()}
        return Counter(items) if isinstance(tree, Counter) else items
    if type(tree) in (list, tuple):
        return type(tree)(with_stored(item, change) for item in tree)
    return records.with_parts(tree, lambda part: with_stored(part, change))


def verify(tensors: Iterable[Stored]) -> None:
    by_file: defaultdict[native.Checkpoint, dict[tuple[str, int, int], int]] = defaultdict(dict)
    for each in tensors:
        by_file[each.file][each.name, each.begin, math.prod(each.shape)] = each.nbytes
    for file, sizes in by_file.items():
        with progress("Checking", sum(sizes.values()) * file.has_checksums()) as report:
            file.verify(list(sizes), report)


def copy_all(pairs: Iterable[tuple[Stored | Tensor, Tensor]]) -> None:
    """Ctrl-C takes effect when a whole file has been copied."""
    by_file: defaultdict[native.Checkpoint, list[tuple[Stored, Tensor]]] = defaultdict(list)
    total = 0
    for source, target in pairs:
        if isinstance(source, Tensor):
            target.copy_(source)
        else:
            by_file[source.file].append((source, target))
            total += source.nbytes
    with progress("Loading", total) as report:
        for file, each in by_file.items():
            targets = [(source.name, target) for source, target in each]
            file.read_into(targets, [source.begin for source, _ in each], report)
