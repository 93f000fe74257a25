"""`strop.export` and `strop.open`: a model as one file."""

from strop._export.api import export
from strop._export.opening import open

__all__ = [
    "export",
    "open",
]
