"""Models in bfloat16 and float16, and under autocast."""

import contextlib
import copy
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import direct
import strop
import versions
import zoo
from breadth import has_turn
from commands import run
from oracle import Function, assert_no_further, cast, check, distance, on_engine, weighted_sum

BF16, FP16, AUTOCAST = torch.bfloat16, torch.float16, "autocast"
halves = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def compare(plain, kind, call, trains=False, slack=1.0):
    """Runs a copy of `plain` on the engine, and returns its report."""
    dtype = torch.float32 if kind == AUTOCAST else kind
    plain, call = plain.to(dtype), cast(call, dtype)
    model, exact = strop.compile(copy.deepcopy(plain)), copy.deepcopy(plain).double()

    def step(module, call, casts):
        with torch.set_grad_enabled(trains):
            with torch.autocast("cpu", enabled=casts):
                results = module(**call)
            if trains:
                weighted_sum(results).backward()
        statistics = [x for key, x in module.named_buffers() if "running" in key]
        return results, [p.grad for p in module.parameters() if p.grad is not None], statistics

    with on_engine(model):
        actual = step(model, call, kind == AUTOCAST)
    runs = (
        actual,
        step(plain, call, kind == AUTOCAST),
        step(exact, cast(call, torch.float64), False),
    )
    for found, eager, wanted in zip(*runs, strict=True):
        assert_no_further(found, eager, wanted, slack)
    return strop.explain(model)


def zoo_cases(turn, not_under_autocast=()):
    """Each model in each type, and half of them under autocast. They take turns on the units."""
    units = {BF16: ("twin", "own", "dots"), FP16: ("own", "twin"), AUTOCAST: ("own",)}
    cases = [
        (name, kind, choices[i // 2 % len(choices)])
        for i, name in enumerate(zoo.MODELS)
        for kind, choices in units.items()
        if not (kind == AUTOCAST and (i % 2 or name in not_under_autocast))
        and has_turn(turn + (i // 2 if kind == AUTOCAST else i + (kind == FP16)))
    ]
    return pytest.mark.parametrize(("name", "kind", "unit"), cases, ids=str)


# Eager's first needs a processor with bfloat16, and eager refuses the second's padding.
@zoo_cases(0, not_under_autocast=["nn.LSTM", "nn.TransformerEncoder"])
def test_the_zoo_leaves_nothing_to_torch(name, kind, unit, instructions):
    instructions(unit)
    report = compare(zoo.build(name), kind, zoo.MODELS[name][1](3, 4))
    assert set(report.torch_ops) == versions.left_to_torch(name)


@zoo_cases(1, not_under_autocast=["nn.LSTM"])
def test_the_zoo_trains(name, kind, unit, instructions):
    instructions(unit)
    # Under autocast, what is saved for the backward pass is nearly all that eager rounds, so the
    # two errors are of one size, and either may be the larger.
    slack = 1.25 if kind == AUTOCAST else 1
    # In half precision even a small model has activations that rounding tips over a kink.
    report = compare(
        zoo.for_training(name, smooth=[name]), kind, zoo.MODELS[name][1](3, 4), True, slack
    )
    assert report.torch_ops == {}


@pytest.mark.parametrize("name", ["llama", "mpnet", "nn.TransformerEncoder"])
def test_the_fusions_of_float32_fire(name):
    call = zoo.MODELS[name][1](2, 2)
    wide = strop.compile(zoo.build(name))
    wide(**call)
    expected = Counter(strop.explain(wide).fusions)
    torch.compiler.reset()
    assert expected <= Counter(compare(zoo.build(name), BF16, call).fusions)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_fused_layer_follows_autocast(mode, norm_first, tmp_path):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first).eval()
    x = torch.randn(3, 9, 32)
    with mode():
        assert compare(layer, AUTOCAST, {"src": x}).torch_ops == {}
    with torch.autocast("cpu"):
        strop.export(layer, (x,), tmp_path / "model", dynamic_shapes=(None,))
        assert_no_further(strop.open(tmp_path / "model")(x), layer(x), layer.double()(x.double()))


def run_directly(function, *inputs):
    results, left = direct.run(direct.trace(function, inputs), inputs)
    assert left == []
    return results


@halves
def test_a_chain_keeps_float32_but_a_cast_rounds(dtype):
    x = torch.randn(1000)
    half = x.to(dtype)

    def chain(x, half):
        return [
            (half * 3 + 0.1).sin(),
            (x * 3).to(dtype).float() - x * 3,
            half.float().mul(3).to(dtype) - half,
        ]

    kept, *rounded = run_directly(chain, x, half)
    assert distance([kept], [(half.double() * 3 + 0.1).sin()]) < 0.3 * distance(
        chain(x, half)[:1], [(half.double() * 3 + 0.1).sin()]
    )
    assert all(map(torch.equal, rounded, chain(x, half)[1:]))


def test_attention_in_float32_keeps_a_cast_of_its_weights():
    def attend(x):
        return [(x @ x.mT).softmax(-1).to(BF16).float() @ x]

    x = torch.randint(3, (2, 9, 4)) / 2
    torch.testing.assert_close(run_directly(attend, x), attend(x))


@halves
def test_what_is_compared_or_returned_is_rounded_for_all(dtype):
    a, b = torch.randn(2, 64, 300).to(dtype)

    def decide(a, b, total):
        product, scaled = a * b, a * 6e4
        steps = [(a * 300).floor(), (b * 300).long(), (a + 500).argmax(1), scaled.isinf()]
        steps += [
            a.div(b / 9, rounding_mode="trunc"),
            F.max_pool2d(a[None] + 500, 2, return_indices=True)[1],
        ]
        steps += [torch.where(a > 0, a, -1e9), a < 1e9]
        return [a + b == total, a / 3 == 0.1, product, product.float() * 3, *steps]

    assert all(map(torch.equal, run_directly(decide, a, b, a + b), decide(a, b, a + b)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x.masked_fill(x > 0, -1e9),
        lambda x, _: x.masked_fill(x > 0, torch.tensor(-1e9)),
        lambda x, _: x.add(x, alpha=1e6),
        lambda x, _: x**1e6,
        lambda x, _: F.threshold(x, 0.1, 1e6),
        lambda x, wide: F.linear(x, wide),
        lambda x, wide: F.linear(x, x, wide[0]),
        lambda x, _: x @ x.bfloat16(),
        lambda x, wide: F.layer_norm(wide, (4,), x[0]),
        lambda x, wide: F.layer_norm(x, (4,), x[0], wide[0]),
        lambda x, wide: F.batch_norm(wide, x[0], x[1]),
        lambda x, wide: wide.index_add(0, torch.arange(4), x),
        lambda x, wide: F.nll_loss(x, torch.arange(4), wide[0]),
    ],
)
def test_what_eager_refuses_is_still_refused(function):
    inputs = torch.rand(4, 4).half(), torch.rand(4, 4)
    with pytest.raises(RuntimeError) as eager:
        function(*inputs)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        strop.compile(Function(function))(*inputs)


def test_packed_constants_stay_out_of_files(instructions, tmp_path):
    def convolve(x):
        return F.conv2d(x, torch.arange(3200.0).cos().view(32, 4, 5, 5).bfloat16())

    x = torch.randn(1, 4, 8, 8).bfloat16()
    instructions("twin")
    strop.export(Function(convolve), (x,), tmp_path / "model", dynamic_shapes={"args": (None,)})
    instructions("widening")
    torch.testing.assert_close(strop.open(tmp_path / "model")(x), convolve(x))


@halves
def test_weights_are_read_in_place(dtype):
    model = nn.Sequential(nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 64)).to(dtype)
    report = check(model, torch.randint(50, (3, 7)), tolerance=2e-2)
    assert report.weight_bytes == 0
    assert report.arena_bytes < 64 * 64 * 4  # Nor is a widened copy made in each call.


def test_autocast_keeps_its_copies_until_the_weights_change():
    model, x = strop.compile(nn.Linear(64, 32, bias=False)), torch.randn(5, 64)
    with torch.autocast("cpu", cache_enabled=False):
        first = model(x)
        model.weight.data.mul_(2)
        assert torch.equal(model(x), 2 * first)
    report = strop.explain(model)
    assert (report.fusions["kept_cast"], report.weight_bytes) == (1, 64 * 32 * 2)


def test_a_product_in_float32_is_not_merged_with_one_that_may_round(instructions):
    instructions("twin")
    x, w = torch.randn(32, 64).to(BF16), torch.randn(2, 48, 64).to(BF16)

    def both(x, w):
        x = x.sin()
        return [x @ w[0].T, x.float() @ w[1].float().T]

    exact = x.double().sin() @ w[1].double().T
    assert distance(run_directly(both, x, w)[1:], [exact]) < 1e-6 * exact.norm()


@pytest.mark.parametrize("kind", [BF16, FP16, AUTOCAST], ids=str)
@torch.enable_grad()
def test_dropout_has_the_same_mask_in_both_passes(kind):
    def attend(x, identity):
        dropped = F.dropout(x @ identity, 0.5)
        flat = x.detach() * 0
        return dropped, F.scaled_dot_product_attention(flat, flat, x, dropout_p=0.5)

    x = torch.ones(
        2, 2, 40, 40, dtype=torch.float32 if kind == AUTOCAST else kind, requires_grad=True
    )
    model = strop.compile(Function(attend))
    with torch.autocast("cpu", enabled=kind == AUTOCAST):
        dropped, attended = model(x, torch.eye(40, dtype=x.dtype))
    assert dropped.dtype == attended.dtype == (BF16 if kind == AUTOCAST else kind)
    assert strop.explain(model).torch_ops == {}
    assert 0.4 < (dropped == 0).float().mean() < 0.6
    assert torch.equal(
        torch.autograd.grad(dropped.sum(), x, retain_graph=True)[0], dropped.to(x.dtype)
    )
    (gradient,) = torch.autograd.grad(attended.sum(), x)
    torch.testing.assert_close(
        gradient.float().sum((2, 3)), attended.float().sum((2, 3)), rtol=3e-3, atol=0
    )


@pytest.mark.parametrize("rows", [20, 2000])
@torch.enable_grad()
def test_an_embeddings_gradient_is_summed_in_float32(rows):
    model = strop.compile(nn.Embedding(rows, 12).to(BF16))
    model(torch.tensor([3] * 600 + [7])).sum().backward()
    expected = torch.zeros(rows, 12, dtype=BF16)
    expected[3], expected[7] = 600, 1  # Eager stops counting at 256.
    assert torch.equal(model.weight.grad, expected)


@contextlib.contextmanager
def matmul_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tiles_follow_float32_matmul_precision(instructions):
    instructions("twin")
    model, x = strop.compile(nn.Linear(256, 96, bias=False)), torch.randn(96, 256)
    exact = x.double() @ model.weight.double().T
    for name, least, most in (("medium", 1e-3, 4e-3), ("high", 1e-6, 1e-5), ("highest", 0, 2e-7)):
        with matmul_precision(name):
            assert least < distance([model(x)], [exact]) / exact.norm() < most
    assert "AMX's twin" in strop.explain(model).instruction_set


def test_a_large_layer_leaves_its_panels_at_medium_precision(instructions):
    instructions("dots")
    model, x = strop.compile(nn.Linear(600, 500, bias=False)), torch.randn(40, 600)
    exact = x.double() @ model.weight.double().T
    for name, least, most in (("highest", 0, 1e-6), ("medium", 1e-3, 4e-3), ("highest", 0, 1e-6)):
        with matmul_precision(name):
            assert least < distance([model(x)], [exact]) / exact.norm() < most
        assert strop.explain(model).fusions["packed_weight"] > 0


@pytest.mark.filterwarnings("error:the exported model")
@pytest.mark.parametrize("kind", [BF16, FP16, AUTOCAST], ids=str)
def test_an_exported_model_runs_without_torch(kind, tmp_path):
    dtype = torch.float32 if kind == AUTOCAST else kind
    model, call = zoo.build("vit").to(dtype), cast(zoo.picture(2, 1), dtype)
    exact = copy.deepcopy(model).double()(**cast(call, torch.float64))
    with torch.autocast("cpu", enabled=kind == AUTOCAST):
        eager = model(**call)
        strop.export(model, (), tmp_path / "model", kwargs=call)
    opened = strop.open(tmp_path / "model")(**call)
    assert_no_further(dict(opened), dict(eager), dict(exact))
    assert "libtorch" not in run(tmp_path, call)[1]
    assert all(torch.equal(x, opened[key]) for key, x in load_file(tmp_path / "out").items())


@pytest.mark.filterwarnings("error:the exported model")
@torch.enable_grad()
def test_an_exported_model_trains(tmp_path):
    plain = nn.Sequential(nn.Linear(24, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8)).to(BF16)
    x = torch.randn(40, 24, dtype=BF16)
    strop.export(plain, (x,), tmp_path / "model", train=True)
    models = strop.open(tmp_path / "model"), plain, copy.deepcopy(plain).double()
    for model, given in zip(models, (x, x, x.double()), strict=True):
        weighted_sum(model(given)).backward()
    assert_no_further(*([p.grad for p in model.parameters()] for model in models))
