"""Strop makes a PyTorch model faster and leaves it the same model."""

from strop import features
from strop._compile import compile, restore
from strop._explain import Report, explain
from strop._export import export
from strop._files import LoadError
from strop._load import LoadResult, load
from strop._native import cmake_prefix_path
from strop._opened import open
from strop._save import save
from strop._wrappers import register_wrapper, unwrap

__all__ = [
    "LoadError",
    "LoadResult",
    "Report",
    "cmake_prefix_path",
    "compile",
    "explain",
    "export",
    "features",
    "load",
    "open",
    "register_wrapper",
    "restore",
    "save",
    "unwrap",
]
