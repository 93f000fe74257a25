"""Pickles name a class or a function by its module, so the first release's modules stay importable.

Its `_export`, `_job` and `_tuning` are packages now, and show the same names.
"""

import importlib
import sys

_MODULES = {
    "_compile": "_compiler.api",
    "_explain": "_compiler.reporting",
    "_files": "_checkpoint.readers",
    "_inspect": "_tuning.profiling",
    "_load": "_checkpoint.loading",
    "_opened": "_export.opening",
    "_save": "_checkpoint.saving",
    "_shard": "_parallel.sharding",
    "_structure": "_export.pytrees",
    "_transforms": "features._transforms",
    "_tune": "_tuning.api",
    "_tuning_backends": "_tuning.backends",
    "_whole": "_parallel.gathering",
    "_wrappers": "_common.wrappers",
}


def register_old_names() -> None:
    for old, new in _MODULES.items():
        sys.modules[f"strop.{old}"] = importlib.import_module(f"strop.{new}")
