"""Strop makes a PyTorch model faster and leaves it the same model."""

from importlib import import_module as _import_module
from importlib import metadata as _metadata
from types import ModuleType as _ModuleType

from strop import _installation, _moved, features  # noqa: F401
from strop._checkpoint import LoadError, LoadResult, load, save
from strop._common.wrappers import register_wrapper, unwrap
from strop._compiler import Report, compile, explain, restore
from strop._export import export, open
from strop._job import Job
from strop._native import cmake_prefix_path
from strop._parallel import RankError, gathered, parameter_names, shard
from strop._tuning import Backend, Inspection, Tuning, inspect, register_backend, tune

__version__ = _metadata.version("strop")
_moved.register_old_names()

__all__ = [
    "Backend",
    "Inspection",
    "Job",
    "LoadError",
    "LoadResult",
    "RankError",
    "Report",
    "Tuning",
    "cmake_prefix_path",
    "compile",
    "explain",
    "export",
    "features",
    "gathered",
    "inspect",
    "load",
    "open",
    "parameter_names",
    "register_backend",
    "register_wrapper",
    "restore",
    "save",
    "shard",
    "tune",
    "unwrap",
]


def __getattr__(name: str) -> _ModuleType:
    """These two import their libraries, so they wait until they are asked for."""
    if name in ("lightning", "transformers"):
        return _import_module(f"strop.{name}")
    raise AttributeError(f"module 'strop' has no attribute {name!r}")
