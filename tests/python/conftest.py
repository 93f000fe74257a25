import gc
import os

import pytest
import torch

import ranks
from strop._native import native

os.environ["STROP_CACHE_DIR"] = ""


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that has been imported.
    gc.freeze()
    gc.set_threshold(50_000)
    ranks.start_nursery()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def fresh_start():
    """Each test captures for itself, without gradients, from the same seed."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def instructions():
    """Call it with "widening", "dots" or "twin", before anything runs."""
    yield native.use_instructions
    torch.compiler.reset()
    native.use_instructions("own")


@pytest.fixture
def default_dtype():
    yield torch.set_default_dtype
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def opaque(monkeypatch):
    """The engine can address no tensor, as on a GPU."""
    monkeypatch.setattr(
        "strop._compiler.translation._why_opaque", lambda _: "a tensor is on another device"
    )
    monkeypatch.setattr("strop._compiler.dropout._is_ours", lambda _: False)


@pytest.fixture
def with_gradients():
    with torch.enable_grad():
        yield
