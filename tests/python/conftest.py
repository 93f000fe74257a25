import gc

import pytest
import torch

import ranks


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
def with_gradients():
    with torch.enable_grad():
        yield
