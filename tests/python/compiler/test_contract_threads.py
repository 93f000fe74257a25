"""The same-module contract: threads and forks."""

import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import devices
import strop
from nets import Net, image, warmed
from oracle import assert_same, eagerly, on_engine
from strop import _private
from strop._native import native

THREADS = 8


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def run(index):
        barrier.wait()
        with torch.no_grad(), devices.as_default():
            work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS), timeout=300))


@pytest.mark.usefixtures("on_device")
def test_many_threads_from_the_first_call():
    model = strop.compile(Net().eval())
    inputs = [image(2 + i % 3, 16) for i in range(THREADS)]
    expected = [eagerly(model, x) for x in inputs]

    def work(index):
        for _ in range(20):
            assert_same(model(inputs[index]), expected[index])

    in_threads(work)
    report = strop.explain(model)
    assert report.engine_calls > 0
    assert report.engine_calls + report.eager_calls == 20 * THREADS
    for x in inputs:
        model(x)
    with on_engine(model, calls=20 * THREADS):
        in_threads(work)


@pytest.mark.usefixtures("on_device")
def test_a_call_sees_a_weight_from_before_or_after_a_swap():
    model, x = warmed(), image()
    weights = [torch.randn(16, 16, 3, 3) for _ in range(2)]
    expected = []
    for weight in weights:
        model.block.conv.weight.data = weight.clone()
        expected.append(eagerly(model, x))

    def work(index):
        for turn in range(100):
            if index == 0:
                model.block.conv.weight.data = weights[turn % 2].clone()
            result = model(x)
            assert any(torch.allclose(result, each, atol=1e-3) for each in expected)

    with on_engine(model, calls=100 * THREADS):
        in_threads(work)


def call_in_child(model, x, expected):
    with on_engine(model):
        assert_same(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_on_the_engine():
    model, x = strop.compile(nn.Linear(512, 512)), torch.randn(256, 512)
    child = multiprocessing.get_context("fork").Process(
        target=call_in_child, args=(model, x, model(x)), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_other_threads_run_python_during_a_call():
    model, x = strop.compile(nn.Linear(1024, 1024)), torch.randn(4096, 1024)
    model(x)
    states, done = set(), threading.Event()
    caller = threading.get_ident()

    def watch():
        while not done.wait(0.001):
            states.add(sys._current_frames()[caller].f_code.co_filename)

    watcher = threading.Thread(target=watch)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The watcher now runs only if the caller lets go of the GIL.
    try:
        watcher.start()
        for _ in range(5):
            model(x)
    finally:
        done.set()
        sys.setswitchinterval(interval)
    watcher.join()
    assert strop._compiler.dynamo_backend.__file__ in states


def test_ctrl_c_at_any_moment_leaves_no_call_open(device):
    model, x = strop.compile(nn.Linear(4, 4, device=device)), torch.randn(2, 4, device=device)
    for _ in range(8):
        model(x)
    is_armed, interrupted = False, 0

    def interrupt(*_):
        if is_armed:  # On a busy machine the signal may come after the calls have ended.
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for k in range(20_000):
            if interrupted == 1400:
                break
            try:
                is_armed = True
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + k % 97 * 1e-6)
                for _ in range(1000):  # Python drops an interrupt that lands in a finaliser.
                    model(x)
                is_armed = False
            except KeyboardInterrupt:
                is_armed = False
                interrupted += 1
            assert native.current_cache() is None
            assert _private.set_eval_frame(None) is None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert interrupted == 1400
