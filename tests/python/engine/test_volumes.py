"""Transposed convolutions, and the ops on volumes, in the cases that torch's samples lack."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import direct
import strop
from oracle import assert_same, check_call, check_step, weighted_sum

# The channels and filters; the size, stride and padding; and the rest.
CONVOLUTIONS = [
    (16, 18, (3, 1, 1), {}),  # Winograd's method.
    (17, 9, (3, 2, 1), {"output_padding": 1}),
    (8, 20, (4, 2, 1), {}),
    (4, 6, (2, 2, 0), {}),
    (4, 6, (2, 3, 0), {"output_padding": 2, "groups": 2}),
    (6, 6, (3, 2, 2), {"groups": 6}),
    (3, 6, (3, 2, 3), {"groups": 3, "dilation": 2}),
    (2, 1, (3, 3, 1), {"dilation": 2}),
    (5, 3, (1, 1, 0), {}),
]


def assert_native(function, inputs, trace=direct.trace, tolerance=2e-5):
    results, left = direct.run(trace(function, inputs), inputs)
    assert not left
    assert_same(results, function(*inputs), tolerance)


@torch.enable_grad()
def assert_native_with_gradients(function, *inputs):
    def both(*tensors):
        leaves = [x.clone().requires_grad_() for x in tensors]
        results = function(*leaves)
        return [x.detach() for x in results] + list(
            torch.autograd.grad(weighted_sum(results), leaves)
        )

    assert_native(both, inputs, direct.trace_gradients, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["Transpose1d", "Transpose2d", "Transpose3d", "3d"])
@pytest.mark.parametrize(("channels", "filters", "window", "options"), CONVOLUTIONS)
def test_convolutions(kind, channels, filters, window, options):
    if kind == "3d":
        options = {key: value for key, value in options.items() if key != "output_padding"}
    layer = getattr(nn, f"Conv{kind}")(channels, filters, *window, **options)
    convolve = getattr(F, f"conv_{kind.lower()}".replace("_3d", "3d"))

    def function(x, weight, bias):
        return [convolve(x, weight, bias, *window[1:], **options)]

    x = torch.randn(2, channels, *(5, 6, 7)[-int(kind[-2]) :])
    assert_native_with_gradients(function, x, layer.weight.detach(), layer.bias.detach())


def test_output_padding_beyond_the_stride_and_an_empty_batch():
    def function(x, weight):
        return [
            F.conv_transpose3d(x, weight, output_padding=1, dilation=2),
            F.conv_transpose3d(x[:0], weight, stride=2),
            F.conv3d(x[:0], weight, padding=1),
            F.max_pool3d(x[:0], 2),
        ]

    assert_native(function, [torch.randn(2, 3, 2, 3, 4), torch.randn(3, 3, 2, 1, 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ties_and_nans_in_maxima_go_as_in_eager(dtype):
    def function(x):
        return [
            *F.max_pool3d(x, (3, 2, 2), 2, 1, (1, 2, 1), ceil_mode=True, return_indices=True),
            *F.adaptive_max_pool3d(x[0], (3, 2, 11), return_indices=True),
            *F.adaptive_max_pool2d(x[0], (1, 3), return_indices=True),
        ]

    x = torch.randint(3, (2, 19, 6, 5, 8)).to(dtype)
    x[:, 0] = -torch.inf
    x[:, 1][x[:, 1] == 0] = torch.nan
    assert_native(function, [x], tolerance=0)


def test_pools_and_their_gradients():
    def function(x):
        return [
            F.max_pool3d(x, 3, 2, 1),
            F.avg_pool3d(x, (3, 2, 3), 2, 1, ceil_mode=True),
            F.avg_pool3d(x[0], 3, (2, 1, 3), 1, ceil_mode=True, count_include_pad=False),
            F.adaptive_avg_pool3d(x, (4, 7, 3)),
            F.adaptive_max_pool3d(x, (2, 1, 4)),
            F.adaptive_max_pool2d(x[0], (2, 3)),
        ]

    assert_native_with_gradients(function, torch.randn(2, 3, 6, 5, 8))


def test_resizes_that_arrive_whole():
    aten, sizes = torch.ops.aten, [6, 4, 9]

    def function(x):
        linear = aten.upsample_trilinear3d.default(x, sizes, False, 2.0)
        return [
            linear,
            aten.upsample_nearest3d.default(x, sizes),
            aten.upsample_trilinear3d_backward.default(linear, sizes, x.shape, True),
            aten.upsample_nearest3d_backward.default(linear, sizes, x.shape),
        ]

    assert_native(function, [torch.randn(2, 3, 3, 5, 4)], lambda f, inputs: make_fx(f)(*inputs))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv3d(1, 6, 3, padding=1)
        self.deep = nn.Sequential(
            nn.MaxPool3d(2),
            nn.Conv3d(6, 16, 3, padding=1),
            nn.BatchNorm3d(16),
            nn.SiLU(),
            nn.ConvTranspose3d(16, 6, 3, 2, 1, 1),
        )
        self.last = nn.Conv3d(12, 2, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.deep(x)], 1))


def test_a_u_net_takes_any_size_sees_new_weights_and_trains():
    model = strop.compile(UNet().eval())
    for sizes in [(2, 1, 4, 6, 8), (3, 1, 6, 6, 8), (2, 1, 10, 6, 8)]:
        check_call(model, torch.randn(sizes))
        model.deep[-1].weight.mul_(2)
    assert strop.explain(model).torch_ops == {}
    model = strop.compile(UNet())
    check_step(model, torch.randn(2, 1, 4, 6, 8))
    assert strop.explain(model).torch_ops == {}
