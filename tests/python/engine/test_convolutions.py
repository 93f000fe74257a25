"""Convolutions with their epilogues in registers, in blocks, and as a way to run linear layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import strop
from oracle import assert_same, check, check_call


def layer(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU6):
    norm = nn.BatchNorm2d(outputs)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    return nn.Sequential(conv, norm, activation())


class Inverted(nn.Module):
    def __init__(self, activation=nn.ReLU6, shows_middle=False):
        super().__init__()
        self.expand = layer(8, 72, activation=activation)
        self.depthwise = layer(72, 72, 3, groups=72, activation=activation)
        self.project = layer(72, 8, activation=nn.Identity)
        self.shows_middle = shows_middle

    def forward(self, x):
        wide = self.expand(x)
        middle = self.depthwise(wide)
        y = self.project(middle) + x
        return (y, wide, middle) if self.shows_middle else y


def steps(model, x):
    return [event["name"] for event in strop.explain(model, data=[x])._events]


@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardswish])
def test_a_block_is_one_step_where_that_pays(activation):
    model, large = strop.compile(Inverted(activation).eval()), torch.randn(2, 8, 33, 37)
    for x, convolutions in ((large, 1), (large[..., :9, :7], 3)):
        x = x.contiguous(memory_format=torch.channels_last)
        check_call(model, x)
        assert steps(model, x) == ["maps", *["conv"] * convolutions]
    large[0, 0, 5, 5], large[1, 1, 0, 0] = torch.nan, torch.inf
    check_call(model, large.contiguous(memory_format=torch.channels_last))


def test_no_block_hides_a_result_that_is_needed():
    assert "conv_block" not in check(Inverted(shows_middle=True), torch.randn(1, 8, 9, 9)).fusions


def test_merged_vectors_follow_the_statistics():
    model, x = strop.compile(layer(3, 20, 3, 2).eval()), torch.randn(1, 3, 9, 9)
    check_call(model, x)
    model[1].running_var.numpy()[:] = 3
    check_call(model, x)
    assert strop.explain(model).fusions["merged_vector"] == 2


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 1), (3, 4), (3, 16)])
def test_epilogues_in_any_order(size, groups):
    filters, vector = torch.randn(16, 16 // groups, size, size) / 32, torch.randn(16, 1, 1)
    chains = [
        lambda y, x: (x + (vector * y + vector)).clamp(-1, 2),
        lambda y, x: (y + x) * vector,
        lambda y, x: y.relu() + x,
        lambda y, x: y.clamp(max=0.5).clamp(min=1),
        lambda y, x: (y + vector) * y.sigmoid(),
        lambda y, x: F.silu(y * vector) + x[:1],
        lambda y, x: y + vector.view(16),
        lambda y, x: y.maximum(torch.tensor(torch.nan)),
    ]

    def function(x):
        return [
            chain(F.conv2d(x, filters * i, padding=size // 2, groups=groups), x)
            for i, chain in enumerate(chains, 1)
        ]

    assert check(function, torch.randn(2, 16, 7, 16)).fusions["conv_epilogue"] == len(chains)


@pytest.mark.parametrize("unit", ["widening", "twin"])
def test_linear_layers_read_panels_that_follow_the_weights(unit, instructions):
    instructions(unit)
    model = strop.compile(nn.Sequential(nn.Linear(300, 500), nn.GELU(), nn.Linear(500, 300)))
    for rows in (40, 13, 2):
        check_call(model, torch.randn(rows, 300))
    report = strop.explain(model)
    assert report.fusions.get("packed_weight") == (None if unit == "twin" else 4)
    assert report.weight_bytes < 1.2 * 4 * 2 * 300 * 500
    model[0].weight.data.mul_(2)
    check_call(model, torch.randn(40, 300))


@pytest.mark.parametrize("lend", [torch.Tensor.detach, torch.utils.dlpack.to_dlpack])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_linear_layer_sees_each_write_through_dlpack(lend, calls_before, instructions):
    instructions("widening")
    model, x = strop.compile(nn.Linear(600, 500)), torch.randn(40, 600)
    for _ in range(calls_before):
        model(x)
    alias = torch.from_dlpack(lend(model.weight))
    for row in (7, 8, 9):
        assert_same(model(x), F.linear(x, alias, model.bias))
        alias[row, 5] = 9
    assert steps(model, x) == ["linear"]
    assert bool(strop.explain(model).weight_bytes) == bool(calls_before)
    del alias
    check_call(model, x)
    assert strop.explain(model).weight_bytes > 0


@pytest.mark.parametrize("side", [7, 14, 40])
@pytest.mark.parametrize("width", [16, 24, 72])
def test_wide_groups_use_winograds_method_and_stay_apart(side, width):
    model = strop.compile(layer(3 * width, 3 * width, 3, groups=3, activation=nn.SiLU).eval())
    x = torch.randn(2, 3 * width, side, side)
    x[0, width], x[1, 0, 3, 3] = 1e12 * x[0, width], torch.nan
    expected = model[2](model[1](F.conv2d(x, model[0].weight, model[0].bias, 1, 1, 1, 3)))
    for own, exact in zip(model(x).chunk(3, 1), expected.chunk(3, 1), strict=True):
        assert_same(own, exact)
    assert "winograd" in str(strop.explain(model).programs)
    turned = nn.ConvTranspose2d(2 * width, 2 * width, 3, padding=1, groups=2)
    check(turned, torch.randn(1, 2 * width, side, side))


@pytest.mark.parametrize("size", [1, 3, 5])
def test_computed_filters_are_kept_until_their_parameters_change(size):
    model = strop.compile(nn.utils.parametrizations.weight_norm(nn.Conv2d(16, 16, size)))
    x = torch.randn(1, 16, 12, 12).contiguous(memory_format=torch.channels_last)
    for parameter in model.parameters():
        check_call(model, x)
        parameter.data.normal_()
    check_call(model, x)
    assert set(steps(model, x)) <= {"conv", "output"}
    varying = check(lambda x: F.conv2d(x, model.weight * x.mean()), x)
    assert "kept_filters" not in varying.fusions


@pytest.mark.parametrize("groups", [1, 4, 20])
def test_a_group_norm_keeps_the_channels_innermost(groups):
    norm = nn.GroupNorm(groups, 20)
    for tensor in norm.parameters():
        tensor.data.normal_()
    model = strop.compile(nn.Sequential(nn.Conv2d(8, 20, 1), norm, nn.SiLU(), nn.Conv2d(20, 8, 1)))
    for batch, side in ((1, 30), (3, 5)):
        x = torch.randn(batch, 8, side, side).contiguous(memory_format=torch.channels_last)
        check_call(model, x)
        assert steps(model, x)[:4] == ["conv", "group_affine", "map", "conv"]
