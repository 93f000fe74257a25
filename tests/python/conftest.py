import contextlib
import gc
import os
import re
import shutil

import pytest
import torch

import devices
import ranks
from strop._native import native

os.environ["STROP_CACHE_DIR"] = ""
ASKS_FOR_DEVICE = r'[(,]\s*(on_)?device\s*[,)]|usefixtures\([^)]*"(on_)?device"'


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=devices.NAMES, help="run only the tests that take a device, on this one"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only(reason): it is skipped on any other device")
    devices.choose(config.getoption("device") or "cpu")
    if devices.name == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch finds no GPU")
    if not shutil.which("openssl"):  # Inductor hashes its precompiled headers with it.
        from torch._inductor import config as inductor

        inductor.cpp_cache_precompile_headers = False


def pytest_ignore_collect(collection_path, config):
    """A file that names neither fixture is not worth importing."""
    if config.getoption("device") and collection_path.match("test_*.py"):
        return not re.search(ASKS_FOR_DEVICE, collection_path.read_text()) or None


class SkippedIfLacking(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                pytest.skip(f"it needs {error.__cause__.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("device"):  # A machine with a GPU may have few packages.
        return SkippedIfLacking.from_parent(parent, path=module_path)


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("device") and "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [devices.name], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        config.hook.pytest_deselected(items=[x for x in items if "device" not in x.fixturenames])
        items[:] = [x for x in items if "device" in x.fixturenames]


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("cpu_only")) and not devices.is_native():
        pytest.skip(f"only on the CPU: {mark.kwargs['reason']}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Not in the fixture, which could not tell that a test has failed or skipped itself."""
    with devices.in_use() if "device" in item.fixturenames else contextlib.nullcontext():
        return (yield)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that has been imported.
    gc.freeze()
    gc.set_threshold(50_000)
    if devices.is_native():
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
def device():
    """The one that `--device` names. The test puts its tensors there, and fails if it puts none."""
    return devices.current()


@pytest.fixture
def on_device(device):
    """As `device`, which is also where tensors and modules are made."""
    with devices.as_default():
        yield device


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
    devices.make_opaque(monkeypatch)


@pytest.fixture
def with_gradients():
    with torch.enable_grad():
        yield
