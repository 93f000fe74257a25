"""`strop.open`"""

import json
import os
from typing import Any

import torch
from torch import nn

from strop import _checkpoint
from strop._checkpoint import LoadError, ModuleState, Stored
from strop._common.paths import PathLike
from strop._common.quota import warn_of_excess_threads
from strop._export.opened import (
    ENCODER_KEY,
    EVAL_KEY,
    GENERATION_KEY,
    LAYOUT_KEY,
    PROGRAM_KEY,
    TRAIN_KEY,
    Opened,
    OpenedWithExtraState,
    Part,
    PartWithExtraState,
)
from strop._export.opened_generator import OpenedGenerator
from strop._native import native

# The first release's pickles look for all of these in one module.
__all__ = ["Opened", "OpenedWithExtraState", "Part", "PartWithExtraState", "open"]


def open(path: PathLike) -> nn.Module:
    """The model in a file from `export`, with the original's state dict, inputs and results."""
    warn_of_excess_threads()
    with _checkpoint.refusing(path), torch.inference_mode(False):
        file = native.Checkpoint(os.fspath(path))
        metadata, tree, stored = (
            file.metadata(),
            _checkpoint.tree_of(file),
            _checkpoint.stored_in(file),
        )
        if PROGRAM_KEY not in metadata or not isinstance(tree, ModuleState):
            raise LoadError(
                "it holds no program; strop.export writes one, and strop.load reads checkpoints"
            )
        _checkpoint.verify(stored.values())
        entries = {each.name: each for each in stored.values()}
        tensors = {
            name: torch.empty(x.shape, dtype=x.dtype, device="cpu") for name, x in entries.items()
        }
        _checkpoint.copy_all((entries[name], tensor) for name, tensor in tensors.items())

        def tensor_of(each: Stored) -> Any:
            return each.read() if each.is_array else tensors[each.name]

        state = _checkpoint.with_stored(tree, tensor_of)
        constants = {
            key: tensor_of(x)
            for key, x in stored.items()
            if key.startswith("strop.") and key not in state
        }
        try:
            layout = json.loads(metadata[LAYOUT_KEY])
            keys = [PROGRAM_KEY, *((TRAIN_KEY, EVAL_KEY) if TRAIN_KEY in metadata else ())]
            keys += [key for key in (ENCODER_KEY, GENERATION_KEY) if key in metadata]
            kind = OpenedGenerator if GENERATION_KEY in metadata else Opened
            texts = {key: metadata[key] for key in keys}
            return kind(texts, constants, state, layout, set(file.omitted()))
        except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
            raise LoadError(f"its program is not valid: {error!r}") from None
