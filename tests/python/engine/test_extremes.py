"""Numbers at which an order of operations, or a type, shows in the answer."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import direct
import strop
from oracle import Function, assert_same, check, check_call
from strop._compiler.translation import Translation
from strop._native import native


def on_engine(function, *inputs):
    results, foreign = direct.run(direct.trace(lambda *x: [function(*x)], inputs), inputs)
    assert not foreign
    return results[0]


def batch_norm(x):
    return torch.ops.aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 1e-5)[0]


def spelled_out(x):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) / (variance + 1e-5).sqrt()


REDUCTIONS = {
    **{
        f"{f.__name__}{dim}": lambda x, f=f, dim=dim: f(x, dim)
        for f in (torch.sum, torch.mean, torch.var, torch.std, torch.amax)
        for dim in (0, 2, (0, 1, 2))
    },
    "mean of std_mean": lambda x: torch.std_mean(x, 1)[1],
    "cumsum": lambda x: x.cumsum(2),
    "l1": lambda x: x.norm(1, 2),
    "l2": lambda x: x.norm(2, 0),
    "normalize": lambda x: F.normalize(x, dim=2),
    "softmax": lambda x: x.softmax(2),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "layer_norm with no epsilon": lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-37),
    "spelled out": spelled_out,
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
    "group_norm": lambda x: F.group_norm(x, 2),
    "group_norm_of_pixels": lambda x: F.group_norm(x.mT, 7),
    "batch_norm": batch_norm,
    "instance_norm": lambda x: batch_norm(x[:1]),
    "avg_pool": lambda x: F.avg_pool2d(x, 3),
    "adaptive_pool": lambda x: F.adaptive_avg_pool2d(x, 3),
}
# The deviation and the mean.
RANGES = [(1, 1e3), (1, 1e6), (0, 1234.567), (1e19, 0), (1e30, 1e33), (1e-23, 0), (1e-30, 1e-27)]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_is_as_near_as_eager_at_any_mean_and_scale(name):
    function = REDUCTIONS[name]
    graph = direct.trace(lambda x: [function(x)], [torch.empty(40, 18, 301)])
    for deviation, mean in RANGES:
        x = torch.randn(40, 18, 301) * deviation + mean
        (actual,), foreign = direct.run(graph, [x])
        assert not foreign
        eager, exact = function(x), function(x.double()).float()
        # Each element is eager's, or else near the true one.
        scale = exact[exact.isfinite()].abs().max() if exact.isfinite().any() else 0
        allowed = 2 * (eager - exact).abs().nan_to_num(0, 0).max() + 2e-6 * scale
        is_near = (actual == exact) | ((actual - exact).abs() <= allowed)
        assert (is_near | torch.isclose(actual, eager, 1e-5, 0, True)).all(), (deviation, mean)


def test_the_norm_of_a_constant_row_is_zero():
    x = torch.randn(50, 1).expand(50, 384) * 1234.567
    assert not on_engine(lambda x: F.layer_norm(x, (384,), eps=1e-12), x).any()
    assert not on_engine(batch_norm, x.T).any()


def test_a_norm_that_is_written_with_var_is_fused_but_not_with_a_correction():
    def corrected(x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()

    assert check(spelled_out, torch.randn(3, 9)).fusions["spelled_out_norm"] == 1
    assert "spelled_out_norm" not in check(corrected, torch.randn(3, 9)).fusions


def conv(x, filters):
    graph = direct.trace(lambda x, w: [F.conv2d(x, w, padding=1)], [x, filters])
    program = native.Executable(Translation(graph, []).graph, True)
    assert "winograd" in program.text()
    return direct.run(graph, [x, filters])[0][0]


@pytest.mark.parametrize("side", [7, 30])
def test_convolutions_count_exactly_and_keep_zeros(side):
    mask = (torch.rand(2, 20, side, side) < 0.7).float()
    mask[..., 1:6, 2:7] = 0
    filters = torch.randn(24, 20, 3, 3)
    filters[:3], filters[3], filters[4] = 1, torch.randint(-9, 9, (20, 3, 3)), 0
    filters[4, 5, 1, 1] = 0.3
    actual, expected = conv(mask, filters), F.conv2d(mask, filters, padding=1)
    assert torch.equal(actual[:, :5], expected[:, :5])
    assert not actual[..., 2:5, 3:6].any()
    assert_same(actual, expected)


@pytest.mark.parametrize("side", [7, 30])
@pytest.mark.parametrize("size", [1e2, 3e2, 1e4, 1e12, 1e30])
def test_a_huge_pixel_spoils_no_other_window(side, size):
    x, filters = torch.randn(1, 40, side, side), torch.randn(16, 40, 3, 3)
    x[0, 3, 3, 2] = size
    exact = F.conv2d(x.double(), filters.double(), padding=1)
    windows = F.conv2d(x.double().square(), torch.ones(1, 40, 3, 3).double(), padding=1).sqrt()
    norms = windows * filters.flatten(1).norm(dim=1)[:, None, None]
    assert ((conv(x, filters) - exact).abs() / norms).max() <= 1e-4


def test_a_causal_filter_does_not_see_the_future():
    x, filters = torch.randn(1, 16, 20, 20), torch.randn(16, 16, 3, 3)
    filters[:, :, 2] = 0
    later = x.clone()
    later[:, :, 10:] += 1
    assert torch.equal(conv(x, filters)[:, :, :10], conv(later, filters)[:, :, :10])


@pytest.mark.usefixtures("with_gradients")
def test_a_huge_pixel_with_no_gradient_spoils_no_filters_gradient():
    x, weights = torch.randn(2, 16, 24, 24), torch.randn(2, 16, 24, 24)
    x[..., 9, 9], weights[..., 8:11, 8:11] = 1e9, 0
    model, gradients = nn.Conv2d(16, 16, 3, padding=1), []
    for prepare in (strop.restore, strop.compile):
        gradients += torch.autograd.grad(prepare(model)(x), model.weight, weights)
    assert "winograd" in str(strop.explain(model).programs)
    assert_same(*gradients[::-1], 1e-4)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("kind", ["line", "image", "channels last"])
def test_resizing_takes_eagers_pixel_at_every_ratio(mode, kind):
    def inputs(width, length):
        x = torch.arange(1.0 * width).expand(2, 4, 3, width).contiguous()
        x = x.contiguous(memory_format=torch.channels_last) if kind == "channels last" else x
        return [x[:, :, 0].contiguous() if kind == "line" else x, torch.empty(length)]

    def resize(x, like):
        return [F.interpolate(x, (*x.shape[2:-1], like.shape[0]), mode=mode)]

    program = Translation(direct.trace(resize, inputs(5, 7), symbolic=True), []).graph
    program = native.Executable(program, True)
    assert not program.foreign_nodes()
    for width, length in itertools.product([2, 4, 6, 10, 14, 26, 30, 46], range(2, 260)):
        given = inputs(width, length)
        actual = program.run(native.ModuleCache(), given)
        assert torch.equal(actual[0], resize(*given)[0]), (width, length)


FILLS = [
    lambda x, v: x.masked_fill(x > 0, v),
    lambda x, v: x.masked_fill(x > 0, torch.tensor(v)),
    lambda x, v: torch.full_like(x, v),
    lambda x, v: x.clone().fill_(v),
    lambda x, v: torch.where(x > 0, v, x),
    lambda x, v: F.pad(x, (1, 1), value=v),
    lambda x, v: x.clamp(min=v),
    lambda x, v: x.add(x, alpha=v),
    lambda x, v: x.addcmul(x, x, value=v),
    lambda x, v: x * v,
    lambda x, v: F.threshold(x, 0, v),
    lambda x, v: F.leaky_relu(x, v),
]


def filling(fill, value):
    return lambda x: [fill(x, value)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32, torch.uint8], ids=str)
def test_a_number_that_eager_refuses_is_refused(dtype):
    x, refusals = torch.tensor([0, 1, 2], dtype=dtype), 0
    for fill, value in itertools.product(FILLS, [-1e300, -math.inf, 300, -1, 2**40, 1e5]):
        try:
            graph = direct.trace(filling(fill, value), [x])
        except (RuntimeError, ValueError, OverflowError):
            continue  # A call that cannot be traced runs eagerly.
        try:
            expected = fill(x, value)
        except RuntimeError:
            refusals += 1
            with pytest.raises(RuntimeError):
                direct.run(graph, [x])
        else:
            assert_same(direct.run(graph, [x])[0], [expected], 2e-3)
    assert refusals >= 5


def test_a_size_that_outgrows_its_type_is_refused():
    model = strop.compile(Function(lambda x: x.masked_fill(x > 0, x.shape[0])))
    for size in (3, 4, 127):
        check_call(model, torch.ones(size, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="overflow"):
        model(torch.ones(128, dtype=torch.int8))


def by_default(ids):
    made = torch.linspace(0, 1, 3) + torch.eye(3)[0] + torch.hann_window(3)
    return ids > 1700000000.5, ids / 7, made, torch.atan2(ids, ids + 1), ids.digamma()


def test_a_compiled_model_follows_the_default_dtype(default_dtype):
    model, ids = strop.compile(Function(by_default)), torch.tensor([0, 1, 60]) + 1700000000
    for dtype in (torch.float32, torch.float64, torch.float32):
        default_dtype(dtype)
        for _ in range(4):  # The later ones skip Dynamo's guards.
            check_call(model, ids)


@pytest.mark.filterwarnings("ignore:the exported model needs libtorch")
@pytest.mark.parametrize(
    "dtypes", list(itertools.permutations([torch.float32, torch.float64])), ids=str
)
def test_a_file_keeps_the_default_dtype_that_it_was_exported_in(tmp_path, default_dtype, dtypes):
    ids = torch.tensor([0, 1, 60]) + 1700000000
    default_dtype(dtypes[0])
    expected = by_default(ids)
    strop.export(Function(by_default), ids, tmp_path / "model")
    default_dtype(dtypes[1])
    assert_same(strop.open(tmp_path / "model")(ids), expected)
