"""Strop makes a PyTorch model faster and leaves it the same model."""

from importlib import metadata as _metadata

from strop import features
from strop._compile import compile, restore
from strop._explain import Report, explain
from strop._export import export
from strop._files import LoadError
from strop._inspect import Inspection, inspect
from strop._job import Job
from strop._load import LoadResult, load
from strop._native import cmake_prefix_path
from strop._opened import open
from strop._ranks import RankError
from strop._save import save
from strop._shard import parameter_names, shard
from strop._tune import tune
from strop._tuning import Tuning
from strop._tuning_backends import Backend, register_backend
from strop._whole import gathered
from strop._wrappers import register_wrapper, unwrap

__version__ = _metadata.version("strop")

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
