"""What happens when torch is not as Strop knows it: modules run eagerly, and say why."""

import builtins
import contextlib
import importlib
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

NEWEST = (2, 16)
VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

# Repeated layers and recipes follow Dynamo so closely that a change in it could make them wrong
# without an error. Other versions of torch trace every layer, in every process.
HAS_SHORT_CUTS = (2, 15) <= VERSION <= NEWEST
_UNUSED = tuple(
    f"{__package__}.{name}"
    for name, is_used in {
        "layers": HAS_SHORT_CUTS,
        "portable": HAS_SHORT_CUTS,
        "older_torch": VERSION < NEWEST,
    }.items()
    if not is_used
)

is_unknown = VERSION > NEWEST
why_all_is_eager: str | None = None
_is_importing = False


def give_up(cause: str) -> None:
    """From now on nothing is captured or run on the engine."""
    global why_all_is_eager
    if why_all_is_eager is None:
        why_all_is_eager = f"torch {torch.__version__} has changed what Strop relies on: {cause}"
        warnings.warn(
            f"Compiled modules will run eagerly, because {why_all_is_eager}. "
            "Install a newer Strop, or an older torch",
            stacklevel=2,
        )


@contextlib.contextmanager
def or_give_up() -> Iterator[None]:
    """For work that only compiling needs. With a known torch, an error is Strop's own."""
    try:
        yield
    except Exception as error:
        if not is_unknown:
            raise
        give_up(f"{type(error).__name__}: {error}".splitlines()[0])


class _Missing(type):
    """Stands in for a name that torch has lost, so that only its users fail, and say why."""

    def _use(cls, *_: Any, **__: Any) -> Any:
        if not _is_importing:
            raise RuntimeError(f"Strop needs {cls.__name__}, which torch {torch.__version__} lacks")
        return cls

    __call__ = __instancecheck__ = __subclasscheck__ = __bool__ = __sub__ = _use

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls._use()


def _stand_in(name: str, importer: str) -> _Missing:
    global is_unknown
    is_unknown = True
    if not importer.startswith(_UNUSED):
        give_up(f"it has no {name}")
    return _Missing(name, (), {})


@contextlib.contextmanager
def _with_stand_ins() -> Iterator[None]:
    """Meanwhile, this package's `from torch... import` cannot fail."""
    original = builtins.__import__

    def lenient(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> Any:
        importer = (globals or {}).get("__name__", "")
        is_torch = name.partition(".")[0] == "torch"
        if not (fromlist and is_torch and importer.startswith(f"{__package__}.")):
            return original(name, globals, locals, fromlist, level)
        found = {}
        for item in fromlist:
            try:
                found[item] = getattr(original(name, globals, locals, [item]), item)
            except (ImportError, AttributeError):
                found[item] = _stand_in(f"{name}.{item}", importer)
        return SimpleNamespace(**found)

    with mock.patch.object(builtins, "__import__", lenient):
        yield


def import_package(path: Sequence[str]) -> None:
    """Imports this package's modules, even if names that they take from torch have moved."""
    global _is_importing
    if is_unknown:
        warnings.warn(
            f"Strop knows torch up to {NEWEST[0]}.{NEWEST[1]}, and this is {torch.__version__}. It "
            "will try itself on a small model first, and run eagerly where torch has changed",
            stacklevel=2,
        )
    _is_importing = True
    for module in pkgutil.iter_modules(path, f"{__package__}."):
        try:
            importlib.import_module(module.name)
        except ImportError:
            with _with_stand_ins():
                importlib.import_module(module.name)
    _is_importing = False
