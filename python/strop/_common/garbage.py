"""Tracing makes many objects, and a full collection walks all that has been imported."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def no_collections(ages: bool = False) -> Iterator[None]:
    """With `ages`, what is made meanwhile counts as old, so that no long collection is then due."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if ages and gc.get_freeze_count() == 0:
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
