"""Keeps captures in `STROP_CACHE_DIR`, and finds them again in a later process."""

import contextlib
import functools
import logging
import pickle
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from strop import _private
from strop._compiler.dynamo_backend import DynamoBackend, StoredProgram
from strop._installation import loaded_files
from strop._native import native

_MOST_TRIED = 64
_GENERALITY = get_args(_private.Sizes)
_log = logging.getLogger("strop.cache")


@functools.cache
def _installation() -> str | None:
    if (contents := loaded_files()) is None:
        _log.info("captures are not kept, because Strop's files changed after it was imported")
        return None
    described = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    processor = [x for x in described if x.startswith(("model", "flags", "Features", "CPU part"))]
    return _private.digest_of(*contents, sys.version, platform.machine(), processor)


def key_for(frame: _private.Frame, module: nn.Module) -> str | None:
    """Guards decide whether an entry fits. This keeps apart those that they could not tell apart,
    and those that are not worth trying. None if no captures are kept."""
    is_on = _private.Recorder.is_available() and native.CacheFolder.of_user() is not None
    if not is_on or _installation() is None:
        return None
    group = torch.distributed
    ranks = (
        group.is_available()
        and group.is_initialized()
        and (group.get_rank(), group.get_world_size())
    )
    return _private.digest_of(
        _installation(),
        (torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (native.instruction_set(), ranks),
        _private.digest_of_code(frame.f_code),
        [type(child).__qualname__ for child in module.modules()],
        [tuple(x.shape) for x in module.parameters() if not nn.parameter.is_lazy(x)],
    )


@contextlib.contextmanager
def unless_unportable(frame: _private.Frame) -> Iterator[None]:
    """Pickle fails in many ways, and the capture serves this process all the same."""
    try:
        yield
    except Exception as error:
        _log.info("a capture of %s is not stored, because %s", frame.f_code.co_name, error)


def store(
    frame: _private.Frame,
    key: str,
    sizes: _private.Sizes,
    recipe: _private.Recipe,
    recorder: _private.Recorder,
    program: StoredProgram | None,
) -> None:
    """Raises if the capture cannot be stored."""
    folder = native.CacheFolder.of_user()
    assert folder is not None
    contents = pickle.dumps((sizes, _private.pack_recipe(recipe, recorder, frame), program))
    layouts = list(recipe.layouts.values())
    variant = _private.digest_of(
        sizes,
        recipe.facts,
        recipe.members,
        layouts,
        recipe.conditions,
        recipe.state,
        recipe.answers,
    )
    if not folder.write(key, variant, contents):
        raise _private.UnportableError("the folder is full, read-only or not private")


def load(
    frame: _private.Frame,
    state: Any,
    key: str,
    sizes: _private.Sizes,
    backend: DynamoBackend,
) -> Any:
    """What the frame handler is to return, or None if no entry fits.

    An entry must be as general as a trace would be, or a warm-up would cover less for loading it.
    """
    folder = native.CacheFolder.of_user()
    assert folder is not None
    for name in folder.names(key)[:_MOST_TRIED]:
        if (contents := folder.read(name)) is None:
            continue
        try:
            symbolic, packed, program = pickle.loads(contents)
            if _GENERALITY.index(symbolic) < _GENERALITY.index(sizes):
                continue
            recipe = _private.unpack_recipe(packed, frame, functools.partial(backend.load, program))
            outcome = recipe and recipe.guarded(frame, state)
        except Exception as error:  # It names something that this program no longer has.
            _log.debug("the entry %s is stale: %r", name, error)
            continue
        if outcome is not None:
            folder.note_use(name)
            return outcome
    return None
