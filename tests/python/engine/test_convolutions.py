"""Convolutions with their epilogues in registers, in blocks, and as a way to run linear layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import strop
from oracle import check, check_call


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
    alias = torch.from_dlpack(model[2].weight.detach())
    for change in (model[0].weight.data.mul_, alias.mul_):
        change(2)
        check_call(model, torch.randn(40, 300))
