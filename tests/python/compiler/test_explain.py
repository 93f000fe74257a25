import json

import pytest
import torch
from torch import nn

import strop
from nets import Net, image, warmed
from oracle import Function, assert_same, eagerly


def test_a_plain_module_has_an_empty_report():
    report = strop.explain(nn.Linear(2, 2))
    assert (report.engine_calls, report.eager_calls, report.torch_ops, report.fusions) == (
        0,
        0,
        {},
        {},
    )


def test_covers_compiled_children_under_their_paths():
    parent = nn.Sequential(warmed(), strop.compile(nn.Sequential(Function(torch.lgamma))))
    calls = strop.explain(parent[0]).engine_calls + 2
    parent(image())
    report = strop.explain(parent)
    assert report.engine_calls == calls
    assert report.fallbacks == [("aten.lgamma.default", "1.0", "there is no kernel for this op")]
    assert report.arena_bytes > 0
    for expected in (f"{calls} on the engine", "conv_epilogue", "aten.lgamma.default"):
        assert expected in str(report)


def test_says_first_what_share_torch_ran():
    model = strop.compile(Function(lambda x: (x.T @ x).lgamma()))
    assert str(strop.explain(model)).startswith("Torch ran everything")
    for dtype, share in ((torch.bfloat16, 1 / 2), (torch.float64, 3 / 4)):
        model(torch.rand(3, 3, dtype=dtype))
        report = strop.explain(model)
        assert report.torch_share == share
        assert str(report).startswith(f"Torch ran {share:.0%} of the nodes")
    assert f"Instruction set: {report.instruction_set}" in str(report)
    assert report.instruction_set.startswith(("AVX", "NEON", "plain"))


def test_names_the_reason_for_a_recompile():
    model = warmed()
    model.block.norm.eps = 0.25
    model(image())
    assert "self.block.norm.eps == 1e-05" in strop.explain(model).recompiles[0]


def test_times_modules_and_ops_and_writes_a_trace(tmp_path):
    parent = nn.Sequential(nn.Identity(), strop.compile(Net().eval()))
    report = strop.explain(parent, data=[image(), image()])
    seconds = report.seconds_by_module
    assert seconds[""] == pytest.approx(sum(report.seconds_by_op.values()))
    assert seconds[""] >= seconds["1.block"] >= seconds["1.block.conv"] > 0
    report.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["args"]["module"] for event in events if event["name"] == "linear"] == [
        "1.head"
    ] * 2
    assert sum(event["dur"] for event in events) == pytest.approx(seconds[""] * 1e6)


def test_a_trace_needs_timed_calls(tmp_path):
    with pytest.raises(ValueError, match="data="):
        strop.explain(warmed()).write_trace(tmp_path / "trace.json")


class Ring(nn.Module):
    """Its buffer is filled by the first call, and its parent counts where to write."""

    def __init__(self):
        super().__init__()
        self.register_buffer("slots", torch.zeros(4))

    def forward(self, x, place):
        if not hasattr(self, "is_ready"):
            self.slots.fill_(1)
            self.is_ready = True
        self.slots[place] += x.sum()
        return self.slots * 2


class Rescaling(nn.Linear):
    is_halved = False

    def forward(self, x):
        if not self.is_halved:
            self.weight.div_(2)
            self.is_halved = True
        return super().forward(x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.ring, self.head = 0, Ring(), Rescaling(4, 2)

    def forward(self, x):
        self.place = (self.place + 1) % 4
        return self.head(self.ring(x, self.place))


@pytest.mark.parametrize("trial", [lambda m, data: strop.explain(m, data=data), strop.inspect])
def test_trial_calls_leave_buffers_and_their_attributes_in_step(trial):
    model, x = Stateful(), torch.randn(3)
    expected = eagerly(model, x)
    trial(model, [x])
    assert_same(model(x), expected)


def test_another_instances_captures_are_no_recompiles():
    models = [strop.compile(torch.nn.Sequential(torch.nn.Softmax(dim))) for dim in (0, 1)]
    for model in models:
        model(torch.randn(3, 4))
    assert [strop.explain(model).recompiles for model in models] == [[], []]
    models[1](torch.randn(3, 4, 5))
    assert len(strop.explain(models[1]).recompiles) == 1


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.usefixtures("with_gradients")
def test_a_recurrent_layer_gives_the_documented_reason_in_every_call(kind):
    model = strop.compile(kind(4, 4).double())
    for length in range(2, 8):
        model(torch.randn(length, 1, 4).double())
    reason = (
        "with gradients, dropout or autocast, the engine has no recurrent layer "
        "for this device or mixture of types"
    )
    assert strop.explain(model).eager_reasons == {reason: 6}
