"""Strop makes a PyTorch model faster and leaves it the same model."""

from strop import features
from strop._compile import compile, restore
from strop._explain import Report, explain

__all__ = ["Report", "compile", "explain", "features", "restore"]
