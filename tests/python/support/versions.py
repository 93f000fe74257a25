"""What older versions of torch go without. docs/installing.md lists the same."""

import importlib.metadata

import pytest

from strop._private.compatibility import HAS_SHORT_CUTS, VERSION

needs_short_cuts = pytest.mark.skipif(
    not HAS_SHORT_CUTS, reason="this torch has no repeated layers, shared or stored captures"
)


def is_from(major, minor):
    return (major, minor) <= VERSION


def of(package):
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


def left_to_torch(model):
    """The last Transformers for Python 3.10 draws a number for each layer, even in eval mode."""
    return {"aten.rand.default"} if model == "wav2vec2" and of("transformers") <= (5, 20) else set()


# In `generate`, until the KV cache is one that grows in place.
STEPS_BEFORE_GROWTH = 0 if is_from(2, 12) else 1
