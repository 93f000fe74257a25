"""`background=True`: no call waits for a capture, and the capture leaves no trace."""

import copy
import random
import threading

import pytest
import torch
from torch import nn

import strop
import versions
from generators import exactly, prompt, tiny
from oracle import Function, assert_same, check_call
from strop import _private
from strop._common import background


@pytest.fixture
def held(monkeypatch):
    """Holds each capture after Dynamo has traced it, and before its guards are made."""
    has_traced, may_go_on, functionalise = (
        threading.Event(),
        threading.Event(),
        _private.functionalise,
    )

    def waiting(*args):
        has_traced.set()
        assert may_go_on.wait(20)
        return functionalise(*args)

    def finish():
        may_go_on.set()
        background.wait_until_idle()

    monkeypatch.setattr(_private, "functionalise", waiting)
    yield has_traced, finish
    finish()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 4), 2.0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, features):
        self.calls += 1
        features["y"] = self.linear(features.pop("x").add_(1)) * self.gain + torch.rand(4)
        return features["y"] * random.random()


def test_calls_go_on_during_a_capture_and_nothing_else_changes(held):
    has_traced, finish = held
    plain = Counting().eval()
    model = strop.compile(copy.deepcopy(plain), background=True)

    def serve(each, steps):
        torch.manual_seed(1)
        random.seed(1)
        results = []
        for step in steps:
            x = torch.ones(2, 4)
            features = {"x": x}
            results += [each(features), x, list(features)]
            step()
        return results, each.calls, torch.get_rng_state(), random.random()

    steps = [lambda: has_traced.wait(20), lambda: None, finish, lambda: None]
    assert_same(serve(model, steps), serve(plain, steps))
    report = strop.explain(model)
    assert report.eager_reasons["it was being captured in the background"] == 3
    # Torch 2.14 traces `random` in float32, so the engine refuses it. Before, it breaks the graph.
    refused = int(versions.VERSION == (2, 14))
    pieces = 1 if versions.is_from(2, 14) else 3
    assert sum(report.eager_reasons.values()) == 3 + refused
    assert (report.engine_calls, report.captures) == (1 - refused, pieces)


@pytest.mark.parametrize(
    "change", [lambda x: setattr(x[1], "negative_slope", 0.5), nn.Module.double]
)
def test_a_change_during_a_capture_is_followed(held, change):
    has_traced, finish = held
    plain = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU()).eval()
    model = strop.compile(copy.deepcopy(plain), background=True)
    model(torch.randn(2, 4))
    assert has_traced.wait(20)
    change(model), change(plain)
    finish()
    x = torch.randn(2, 4, dtype=plain[0].weight.dtype)
    assert_same(model(x), plain(x))
    finish()
    check_call(model, x)


def test_a_reset_ends_a_capture_that_no_call_has_used():
    model, x = strop.compile(nn.Linear(4, 4).eval(), background=True), torch.ones(2, 4)
    for _ in range(2):
        torch.compiler.reset()
        model(x)
        background.wait_until_idle()
    report = strop.explain(model)
    assert (report.engine_calls, report.captures) == (0, 2)
    check_call(model, x)


def test_graph_breaks_modes_and_bad_inputs():
    def function(x, y):
        return (x @ y).sin() if x.sum() > 0 else x @ y

    model = strop.compile(Function(function), background=True)
    with torch.inference_mode(), torch.autocast("cpu"):
        x = torch.ones(2, 2)
        for _ in range(6):
            with pytest.raises(RuntimeError, match="shapes"):
                model(x, torch.ones(3, 3))
            assert_same(model(x, x + 1), function(x, x + 1), 1e-2)
            background.wait_until_idle()
    report = strop.explain(model)
    assert len(report.programs) == 2 and not any("failed" in x for x in report.eager_reasons)


def test_a_warm_up_is_waited_for_and_later_calls_are_still_captured():
    model = strop.compile(nn.Linear(4, 4).eval(), warmup=[torch.ones(2, 4)], background=True)
    check_call(model, torch.ones(2, 4))
    model(torch.ones(2, 3, 4))
    background.wait_until_idle()
    check_call(model, torch.ones(2, 3, 4))


def test_generation_moves_to_the_engine():
    plain, ids = tiny("llama"), prompt()
    model = strop.compile(copy.deepcopy(plain), background=True)
    for _ in range(5):
        before = strop.explain(model).eager_calls
        assert_same(model.generate(ids, **exactly(4)), plain.generate(ids, **exactly(4)))
        background.wait_until_idle()
    assert strop.explain(model).eager_calls == before > 0


def test_no_one_call_packs_all_the_weights(instructions):
    instructions("widening")
    layers = (nn.Linear(1024, 1024) for _ in range(3))
    model, x = strop.compile(nn.Sequential(*layers), background=True), torch.randn(16, 1024)
    model(x)
    background.wait_until_idle()
    packed = []
    for _ in range(4):
        check_call(model, x)
        packed.append(strop.explain(model).weight_bytes >> 22)
    assert packed == [1, 2, 3, 3]
    assert strop.explain(model).fusions["packed_weight"] == 3
