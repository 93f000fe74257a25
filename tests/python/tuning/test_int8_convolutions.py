"""Convolutions in int8, with their activations in bytes."""

import copy

import pytest
import torch
from torch import nn

import strop
from oracle import assert_same, on_engine
from strop._tuning.choices import choices_in, set_layers


def layer(inputs, outputs, size=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(layer(3, 16, 3), nn.MaxPool2d(3, 2, 1))
        self.expand = layer(16, 40, activation=nn.SiLU)
        self.depthwise = layer(40, 40, 3, groups=40)
        self.project = layer(40, 16, activation=nn.Identity)
        self.last = layer(16, 18, 3)

    def forward(self, x):
        x = self.stem(x)
        return self.last(self.project(self.depthwise(self.expand(x))) + x)


def error(model, x):
    """Of each image."""
    expected = copy.deepcopy(model)(x)
    with on_engine(model):
        return (model(x) - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


@pytest.fixture(scope="module")
def tuned():
    torch.manual_seed(0)
    model, data = Net().eval(), list(torch.randn(6, 3, 3, 14, 12))
    assert strop.tune(model, data, 0.05, "strop-int8").choices == {"": "strop-int8"}
    return model


def test_activations_stay_in_bytes(tuned):
    errors = error(tuned, torch.randn(3, 3, 14, 12))
    assert errors.min() > 1e-3 and errors.max() < 0.05
    report = strop.explain(tuned)
    counts = [
        report.fusions[name] / len(report.programs) for name in ("int8_weight", "byte_activations")
    ]
    assert counts == [5, 4]


def test_an_image_outside_the_calibrated_range_is_as_right_and_spoils_no_other(tuned):
    x = torch.randn(3, 3, 14, 12)
    first = tuned(x)[0]
    for scales in ((1, 30, 1e-3), (1, 1e12, 1e-12)):
        scaled = x * torch.tensor(scales).view(3, 1, 1, 1)
        assert error(tuned, scaled).max() < 0.05
        assert torch.equal(tuned(scaled)[0], first)
    assert error(tuned, x - 20).max() < 0.05
    x[1, 0, 3, 3], x[2, 0, 0, 0] = torch.nan, torch.inf
    result = tuned(x)
    assert torch.equal(result[0], first) and result[1:].isnan().all()


def test_any_choice_of_layers_runs(tuned):
    x = torch.randn(3, 3, 14, 12)
    ((_, choice),) = choices_in(tuned)
    hook, layers = strop._private.call_hook(tuned), dict(choice.layers)
    try:
        for bits in range(2 ** len(layers)):
            set_layers(
                tuned, hook, {name: "int8" for i, name in enumerate(layers) if bits >> i & 1}
            )
            assert error(tuned, x).max() < 0.05
    finally:
        set_layers(tuned, hook, layers)


def test_the_choice_is_saved_and_shipped(tuned, tmp_path):
    x, fresh = torch.randn(3, 3, 14, 12), Net().eval()
    strop.save(tuned, tmp_path / "saved")
    strop.load(fresh, tmp_path / "saved")
    assert torch.equal(fresh(x), tuned(x))
    for keeps in (False, True):
        strop.export(tuned, x, tmp_path / str(keeps), keep_originals=keeps)
        opened = strop.open(tmp_path / str(keeps))
        assert_same(opened(x[:2]), tuned(x)[:2])
    assert b"strop.narrowed.last.0.weight" in (tmp_path / "False").read_bytes()
    for each in (opened, fresh):
        each.get_parameter("last.0.weight").data.mul_(2)
    with pytest.warns(match="returns to fp32"):
        assert_same(opened(x), copy.deepcopy(fresh)(x))
