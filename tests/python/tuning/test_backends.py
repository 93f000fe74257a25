"""The contract holds whichever backend `strop.tune` has installed."""

import copy
import gc
import math
import signal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import strop
import versions
from devices import PEERS
from oracle import assert_same

pytestmark = pytest.mark.filterwarnings("error:a part that ran on", "ignore::FutureWarning")


class Tuned:
    """A model on one backend, beside its eager twin."""

    def __init__(self, model, data, backend):
        if backend != "inductor":
            pytest.importorskip(backend)
        self.model, self.plain = model.eval(), copy.deepcopy(model)
        report = strop.tune(model, data, backends=backend, budget_s=600)
        assert report.choices == {"": backend}, report.parts[""].candidates[-1].reason
        self.delegate = model._compiled_call_impl.delegate

    def check(self, *args, by_backend):
        before = self.delegate.calls
        actual, expected = self.model(*args), self.plain(*args)
        assert_same(actual, expected, 1e-4)
        assert self.delegate.calls - before == by_backend
        return actual, expected

    def check_error(self, *args):
        with pytest.raises((RuntimeError, IndexError)) as expected:
            self.plain(*args)
        with pytest.raises(expected.type):
            self.model(*args)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(4, 8, 1), nn.MultiheadAttention(8, 2)

    def forward(self, image, mask):
        y = self.conv(image).relu()
        q = y[0].permute(1, 2, 0)
        seen = F.scaled_dot_product_attention(y[..., :4], y[..., 1:], y, mask) + 0
        padding = ~mask[:, :1].expand(5, 5)
        again = self.attention(q, q, q.neg(), padding, need_weights=False)[0]
        return y, y[:, 1::2], seen, again, y.sum(1, True).expand(-1, 3, -1, -1)


@pytest.mark.parametrize("backend", PEERS)
@pytest.mark.usefixtures("on_device")
def test_masked_rows_layouts_and_numbers_that_are_not_finite(backend):
    def image(batch):
        return torch.randn(batch, 4, 5, 5).contiguous(memory_format=torch.channels_last)

    mask = torch.ones(5, 5).tril().bool()
    tuned = Tuned(Mixed(), [(image(n), mask) for n in (2, 3, 4, 5)], backend)
    blind = mask.clone()
    blind[:2, 0] = False
    actual, expected = tuned.check(image(4), blind, by_backend=True)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]
    assert actual[1].data_ptr() == actual[0][:, 1].data_ptr()

    kept = [x.clone() for x in actual]
    for poison in (math.nan, math.inf, -math.inf):
        x = image(4)
        x[1, 2, 3, 4] = poison
        tuned.check(x, mask, by_backend=False)
    tuned.check(image(4), mask, by_backend=True)
    assert_same(list(actual), kept, 0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 8)

    def forward(self, ids, places, small):
        rows = self.table(ids * 7 % 1000)
        picked = rows.index_select(0, places) + rows[places - 2]
        return picked, ids // places, ids % places, small * small + 3, (rows * 20).long()


@pytest.mark.parametrize("backend", PEERS)
def test_integers_are_exact_and_bad_ones_raise(backend):
    ids, places, small = torch.arange(6) * 99, torch.arange(6) % 5 + 1, torch.arange(6).byte()
    data = [(ids + k, places, small) for k in range(4)]
    tuned = Tuned(Counting(), data, backend)
    is_wide = backend != "openvino"
    tuned.check(-ids, places, small, by_backend=is_wide or versions.of("openvino") >= (2026, 5))
    tuned.check(ids + 2**21, places, small, by_backend=True)
    for start in (2**22, 2**32, -(2**50)):
        tuned.check(ids + start, places, small, by_backend=is_wide)
    tuned.check(ids, places, small + 100, by_backend=is_wide)
    for wrong in (places + 1, places - 1, -places):
        tuned.check_error(ids, wrong, small)
    tuned.check(ids, places, small, by_backend=True)


@pytest.mark.parametrize("divide", [torch.floor_divide, partial(torch.div, rounding_mode="floor")])
def test_openvino_rounds_down_with_either_sign(divide):
    class Dividing(nn.Linear):
        def forward(self, x, a, b):
            return super().forward(x), divide(a, b), divide(a, 4)

    x, a, b = torch.randn(2, 4), torch.arange(6) * 5, torch.arange(6) + 2
    tuned = Tuned(Dividing(4, 4), [(x, a + k, b) for k in range(4)], "openvino")
    for operands in ((-a, b), (a, -b)):
        tuned.check(x, *operands, by_backend=versions.of("openvino") >= (2026, 5))
    tuned.check(x, a, b, by_backend=True)


def test_openvino_is_refused_float64():
    data = [torch.randn(2, 4).double() for _ in range(2)]
    report = strop.tune(nn.Linear(4, 4).double(), data, backends="openvino")
    assert report.choices == {"": "eager"}
    assert "it would compute torch.float64 in float32" in str(report)


def test_the_gate_takes_numpys_floats_and_names_the_output_that_fails():
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64)).eval()
    data = [torch.randn(8, 256) for _ in range(4)]

    def pipeline(x):
        return [{"entity": "name", "score": row.max()} for row in model(x).softmax(-1).numpy()]

    assert list(strop.tune(pipeline, data, 1e-3, "strop").choices.values()) == ["strop"]
    strop.restore(model)
    report = strop.tune(pipeline, data, 1e-7, "strop-int8")
    assert "over the tolerance, in output[0]['score'] and the other floats" in str(report)


def test_signals_arrive_after_models_on_openvino_are_gone():
    models = [Tuned(nn.Linear(4, 4), [torch.randn(2, 4)], "openvino") for _ in range(2)]
    while models:
        strop.restore(models.pop(0).model)
        gc.collect()
    arrived = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: arrived.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert arrived == [signal.SIGUSR1]
