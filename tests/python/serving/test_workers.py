"""What a server's workers need: forks, weights that processes share, and a container's quota."""

import copy
import gc
import os
import re
import signal
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch._dynamo.guards import install_guard
from torch._dynamo.source import LocalSource

import strop
from oracle import assert_same, check_call, eagerly, on_engine
from strop import _private
from strop._common import quota
from strop._tuning.backends import PEERS
from strop._tuning.choices import Choice, finish_choice, hook_for
from strop._tuning.delegation import Delegate

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def in_child(work):
    """Fails if `work` does, or hangs."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            with torch.no_grad():
                work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def install(model, choice, x):
    """As `strop.tune` does, without its seconds of timing."""
    _private.set_call_hook(model, hook_for(model, choice))
    model(x)
    finish_choice(model, choice)


def thread_count():
    return len(os.listdir("/proc/self/task"))


def kibibytes(field):
    return int(re.search(rf"{field}: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1])


@pytest.mark.parametrize("from_main_thread", [True, False])
def test_a_child_has_all_its_threads_while_the_parents_others_run(from_main_thread):
    model, x = strop.compile(nn.Linear(256, 256)), torch.randn(256, 256)
    expected, done = check_call(model, x), threading.Event()

    def serve():
        torch.set_num_threads(torch.get_num_threads())  # Starts torch's other pool, XNNPACK's.
        before = thread_count()
        with on_engine(model):
            result = model(x)
        assert (thread_count() - before, torch.get_num_threads()) == (1, 2)
        assert_same(result, expected)
        assert_same(eagerly(model, x), expected)

    @torch.no_grad()
    def fork_often():
        for _ in range(3):
            assert_same(model(x), x @ model.weight.T + model.bias)
            in_child(serve)

    @torch.no_grad()
    def keep_calling():
        while not done.is_set():
            model(x)

    with ThreadPoolExecutor(2) as pool:
        busy = pool.submit(keep_calling)
        try:
            fork_often() if from_main_thread else pool.submit(fork_often).result()
        finally:
            done.set()
        busy.result()


def test_a_fork_waits_for_another_threads_capture(monkeypatch):
    model, x = strop.compile(nn.Linear(8, 8)), torch.randn(2, 8)
    capturing, functionalise = threading.Event(), _private.functionalise
    select = torch._C._select_conv_backend

    def announced(*args):
        capturing.set()
        return functionalise(*args)

    def serve():
        assert torch._C._select_conv_backend is select
        check_call(model, x)
        other = strop.compile(nn.Conv1d(2, 2, 1))
        with ThreadPoolExecutor(1) as pool:  # The locks are free for any thread.
            pool.submit(torch.no_grad()(check_call), other, x).result()

    monkeypatch.setattr(_private, "functionalise", announced)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(torch.no_grad()(model), x)
        assert capturing.wait(120)
        in_child(serve)
        assert_same(call.result(), eagerly(model, x))


class Pause:
    """Holds up one chosen thread wherever it is called."""

    def __init__(self):
        self.thread, self.reached, self.over = None, threading.Event(), threading.Event()

    def __call__(self, *_):
        if threading.get_ident() == self.thread:
            self.reached.set()
            assert self.over.wait(180)
        return True

    @torch.no_grad()
    def during(self, call, *args):
        self.thread = threading.get_ident()
        return call(*args)


class Broken(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        return y + x


@pytest.mark.parametrize(("kind", "calls"), [(nn.Linear, 1), (nn.Linear, 4), (Broken, 4)])
def test_a_child_checks_guards_that_another_thread_was_checking(monkeypatch, kind, calls):
    """Those that Dynamo checks, those of a shortcut, and those after a graph break."""
    torch.compiler.reset()
    pause, tighten, graphs = Pause(), _private.tighten_guards, []

    def add_pause(builder, _):
        builder.add_python_lambda_leaf_guard_to_root(
            ["___pause()"], ["pause"], closure_vars={"___pause": pause}
        )

    def tighten_and_pause():
        tighten()
        graphs.append(None)
        if len(graphs) == (2 if kind is Broken else 1):
            install_guard(LocalSource("x" if kind is Broken else "args").make_guard(add_pause))

    def serve():
        captures = strop.explain(model).captures
        for _ in range(4):
            with on_engine(model):
                assert torch.equal(model(x), expected)
        assert strop.explain(model).captures == captures

    monkeypatch.setattr(_private, "tighten_guards", tighten_and_pause)
    model, x = strop.compile(kind(8, 8)), torch.randn(2, 8)
    expected = [model(x) for _ in range(calls)][-1]
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(pause.during, model, x)
        try:
            assert pause.reached.wait(120)
            in_child(serve)
        finally:
            pause.over.set()
        assert torch.equal(call.result(), expected)


@pytest.mark.parametrize("waits_for_fork", [False, True])
def test_a_fork_waits_for_a_foreign_op_but_not_for_ever(waits_for_fork):
    lock, pause = threading.Lock(), Pause()

    @torch.library.custom_op(f"workers::locking_{waits_for_fork}", mutates_args=())
    def locking(x: torch.Tensor) -> torch.Tensor:
        if waits_for_fork:
            pause()
        with lock:
            if threading.get_ident() == pause.thread:
                pause.reached.set()
                time.sleep(0.2)
        return x + 1

    class Locking(nn.Linear):
        def forward(self, x):
            return locking(super().forward(x))

    locking.register_fake(torch.empty_like)
    model, x = strop.compile(Locking(8, 8)), torch.randn(2, 8)
    expected = check_call(model, x)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(pause.during, model, x)
        try:
            assert pause.reached.wait(120)
            in_child(lambda: check_call(model, x))
        finally:
            pause.over.set()
        assert_same(call.result(), expected)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_child_leaves_another_runtimes_threads_alone(backend):
    model, x = nn.Linear(256, 256).eval(), torch.randn(256, 256)
    delegate = Delegate(PEERS[backend])
    install(model, Choice(backend, delegate=delegate), x)

    def serve():
        before = delegate.calls
        with pytest.warns(UserWarning, match="returns to Strop's engine.*forked"):
            check_call(model, x)
        check_call(model, x)
        assert delegate.calls == before
        delegate._built.clear()
        gc.collect()

    in_child(serve)
    before = delegate.calls
    check_call(model, x, tolerance=1e-4)
    assert delegate.calls == before + 1


def in_int8(rows, width):
    model = nn.Sequential(nn.Embedding(rows, 64), nn.Linear(64, width), nn.Linear(width, width))
    ids = torch.randint(rows, (1, 24))
    install(model.eval(), Choice("strop-int8", {f"{i}.weight": "int8" for i in range(3)}), ids)
    return model, ids


def test_a_child_shares_the_quantized_weights():
    model, ids = in_int8(16, 3072)
    expected, packed = model(ids), strop.explain(model).weight_bytes
    assert packed > 8 << 20

    def serve():
        before = kibibytes("Private_Dirty")
        assert torch.equal(model(ids), expected)
        assert (kibibytes("Private_Dirty") - before) << 10 < packed * 2 // 3

    in_child(serve)


@pytest.mark.parametrize("is_opened", [False, True])
def test_int8_in_shared_memory_follows_another_process(tmp_path, is_opened):
    model, ids = in_int8(2048, 512)
    plain = copy.deepcopy(model)
    if is_opened:
        strop.export(model, (ids,), tmp_path / "model")
        model = strop.open(tmp_path / "model")
    model(ids)
    packed = strop.explain(model).weight_bytes
    assert_same(model.share_memory()(ids), plain(ids), 0.05)
    assert 512 * 512 < strop.explain(model).weight_bytes <= packed - 2048 * 64  # No table.

    def write(module):
        module.get_parameter("0.weight")[ids[0, 0]] = 3
        module.get_parameter("2.weight")[300] = 1

    before = model(ids)
    in_child(lambda: write(model))
    write(plain)
    assert not torch.allclose(before, plain(ids), atol=1)
    with pytest.warns(UserWarning, match="have changed.*fp32"):
        for _ in range(64):
            assert_same(model(ids), plain(ids), 0.05)
    assert_same(model(ids), plain(ids))


class InputMajor(nn.Module):
    """The engine keeps a transposed copy of such a weight."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1024, 2048) / 32)

    def forward(self, x):
        return x @ self.weight


def mapped_from(path, before_compiling=lambda _: None):
    model = InputMajor()
    save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path), assign=True)
    before_compiling(model)
    check_call(strop.compile(model), torch.randn(8, 1024))
    assert strop.explain(model).weight_bytes == 8 << 20
    return model


def is_in(path, tensor):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(begin <= tensor.data_ptr() < end for begin, end in spans)


def test_a_large_weight_stays_in_its_file_and_is_watched_there(tmp_path):
    path, x = tmp_path / "weights", torch.randn(8, 1024)
    model = mapped_from(path)
    assert is_in(path, model.weight)
    before = check_call(model, x)
    with path.open("r+b") as file:
        file.seek(-8192, os.SEEK_END)
        file.write(bytes(8192))
    assert not torch.allclose(check_call(model, x), before)

    path.unlink()
    model = mapped_from(path)
    saved = path.read_bytes()
    model.weight.data[5] += 1
    check_call(model, x)
    assert path.read_bytes() == saved


def test_a_weight_that_differs_from_its_file_keeps_its_values(tmp_path):
    model = mapped_from(tmp_path / "weights", lambda model: model.weight[700].fill_(2))
    assert (model.weight[700] == 2).all()
    assert not is_in(tmp_path / "weights", model.weight)


@pytest.mark.parametrize(("allowed", "count"), [(None, 0), (2, 0), (1, 1)])
def test_warns_once_of_threads_far_above_the_quota(monkeypatch, allowed, count):
    monkeypatch.setattr(quota, "_quota", lambda: allowed)
    monkeypatch.setattr(quota, "_has_warned", False)
    model = nn.Linear(2, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            strop.compile(copy.deepcopy(model))
    assert sum("torch.set_num_threads(1)" in str(each.message) for each in caught) == count
