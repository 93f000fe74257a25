"""Loads the C++ extension, which works only with the torch that it was built against."""

import importlib
from pathlib import Path

import torch

from strop._built_for import TORCH

if torch.__version__.split(".")[:2] != TORCH.split("."):
    raise ImportError(
        f"Strop was built for torch {TORCH}, but torch {torch.__version__} is installed. "
        "Install the wheel for this torch, or rebuild it from its source with: "
        "pip install scikit-build-core && "
        "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation ."
    )

native = importlib.import_module("strop._C")

cmake_prefix_path = str(Path(native.__file__).parent)
"""Where CMake's `find_package(strop)` finds the C++ libraries."""

__all__ = ["cmake_prefix_path", "native"]
