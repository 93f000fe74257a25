"""Each fusion fires on its pattern, and not on a near miss; both keep eager's values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import strop
from oracle import Function, assert_same, check, check_call

X, Y = torch.randn(2, 5, 8), torch.randn(2, 5, 8)
W, U, B = torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)
IDS = torch.randint(8, (2, 5))


def shared(make, use):
    """A result that is also needed for itself."""
    return lambda x: (lambda y: (use(y), y))(make(x))


def rms(x, other=None):
    return x * torch.rsqrt((x if other is None else other).pow(2).mean(-1, keepdim=True) + 1e-6) * B


def channels_first_norm(x):
    mean = x.mean(1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)


def repeated_heads(x, axis):
    k = x[:, None].expand(2, 2, 5, 8).sin()
    k = k.unsqueeze(axis).expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8)
    return F.scaled_dot_product_attention(Y[:, None].expand(2, 4, 5, 8).cos(), k * 1, k)


def rotated(x, sign):
    x = x[None]
    return x * Y + torch.cat([sign(x[..., 4:]), x[..., :4]], -1) * B


def pooled(ids):
    return F.embedding(ids % 8, W).sum(1)


# The fusion, a function in which it fires, and one in which it must not.
TAPS = torch.randn(3, len(X), 2, 2)

CASES = [
    ("rotary_embedding", lambda x: rotated(x, torch.neg), lambda x: rotated(x, torch.abs)),
    ("constant_folding", lambda x: x + torch.arange(8).exp(), lambda x: x + B.exp()),
    ("common_subexpression", lambda x: x.sin() * x.sin(), lambda x: (x + 1) * (x + 2)),
    ("elementwise", lambda x: (x * 2).tanh() + Y, shared(torch.sin, torch.cos)),
    ("elementwise", lambda x: (x > 0).int() * 3 // 2, lambda x: x + B.sin()),
    ("gemm_epilogue", lambda x: F.gelu(F.linear(x, W, B)) + x, shared(lambda x: x @ W, torch.relu)),
    ("gemm_epilogue", lambda x: F.silu(x @ W) * (x @ U), lambda x: (x[0] @ W) + x),
    (
        "conv_epilogue",
        lambda x: F.conv1d(x, W[:5, :5, None]).relu() + x,
        lambda x: F.conv1d(x, W[:5, :5, None]) > 0,
    ),
    ("merged_projections", lambda x: (F.linear(x, W, B), x @ U), lambda x: (x @ W, Y @ U)),
    ("merged_projections", lambda x: (x @ W, x @ U.t()), lambda x: x @ (x @ W)[0, :4].repeat(2, 1)),
    ("add_norm", lambda x: F.layer_norm(x + Y, [8], B), lambda x: F.layer_norm(x + B, [8])),
    ("add_norm", shared(lambda x: x + Y, rms), lambda x: F.layer_norm(x - Y, [8])),
    ("spelled_out_norm", rms, lambda x: rms(x, Y)),
    (
        "spelled_out_norm",
        channels_first_norm,
        lambda x: x / (x.pow(2).sum(-1, keepdim=True) / 7 + 1).sqrt(),
    ),
    (
        "spelled_out_attention",
        lambda x: (x @ Y.mT / 3 + B[:5]).softmax(-1) @ Y,
        shared(lambda x: (x @ Y.mT).softmax(-1), lambda weights: weights @ Y),
    ),
    (
        "spelled_out_attention",
        lambda x: (x @ Y.mT).softmax(-1) @ x,
        lambda x: ((x @ Y.mT + B[:5]) * 2).softmax(-1) @ x,
    ),
    ("grouped_query_attention", lambda x: repeated_heads(x, 2), lambda x: repeated_heads(x, 1)),
    (
        "embedding_sum",
        lambda x: pooled(IDS - 99) + x[:, 0],
        lambda x: F.embedding(IDS, W).sum(0) + x,
    ),
    (
        "multi_table_pooling",
        lambda x: torch.stack([x[:, 0], pooled(IDS), F.embedding_bag(IDS, U, mode="max")], 1),
        lambda x: torch.cat([x[:, 0], shared(pooled, torch.sin)(IDS)[0]], 1),
    ),
    (
        "absorbed_padding",
        lambda x: F.conv2d(F.pad(x[None], (0, 1, 2, 3)), TAPS, stride=2, padding=(1, 0)),
        lambda x: F.conv2d(F.pad(x[None], (0, 1, 2, 3), value=1), TAPS),
    ),
    ("list_unpack", lambda x: (*x.sin().chunk(2, 2), sum(x.unbind(1))), lambda x: x[:, :2].sin()),
]


@pytest.mark.parametrize(("fusion", "hit", "miss"), CASES, ids=[case[0] for case in CASES])
def test_fires_and_spares_a_near_miss(fusion, hit, miss):
    assert fusion in check(hit, X).fusions
    torch.compiler.reset()  # A second capture would make the filters' sizes symbolic.
    assert fusion not in check(miss, X).fusions


def test_dead_code_is_not_run():
    assert "exp" not in check(lambda x: x.max(0)[0] + (x.exp(), 1)[1], X).programs[0]


def test_a_very_long_chain_is_cut_into_several():
    def function(x):
        for i in range(100):
            x = (x + B * i).sin() if i % 2 else x * 0.5 + Y[i % 2, i % 5]
        return x

    assert check(function, X, tolerance=1e-4).fusions["elementwise"] > 1


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True, "bias": False, "batch_first": True}]
)
def test_recurrent_layers(cell, options):
    check(cell(8, 19, **options), X)


@pytest.mark.parametrize("lengths", [(5, 3), (4, 0)])
@pytest.mark.parametrize("trailing", [True, False])
@pytest.mark.filterwarnings("ignore:.*nested")
def test_torchs_encoder_gives_eagers_values_at_padded_positions(lengths, trailing):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
    check(
        nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)),
        X,
        None,
        padding if trailing else padding.flip(1),
    )


def test_torchs_transformer_reaches_the_engine_past_its_look_at_the_mask():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    report = check(model, X, Y, None, nn.Transformer.generate_square_subsequent_mask(5))
    assert sum(program.count("attention(") for program in report.programs) == 3


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.ConvTranspose2d(4, 6, (2, 3), (2, 3)),
        lambda: nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(4, 3, 2, 2), nn.MaxPool1d(3, 2, 1)),
        lambda: nn.Sequential(
            nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(5)
        ),
        lambda: nn.InstanceNorm2d(4, affine=True),
    ],
)
def test_image_layers_that_torchs_samples_miss(layer):
    check(layer(), torch.randn(2, 4, 7, 9))


@pytest.mark.parametrize("also_summed", [False, True])
def test_ids_that_only_bags_read_have_any_length(also_summed):
    def function(ids, offsets):
        return F.embedding_bag(ids, U, offsets) + (ids.sum() if also_summed else 0)

    model = strop.compile(Function(function))
    for length in (3, 5):
        check_call(model, torch.randint(len(U), (length,)), torch.tensor([0, 2]))
    assert ("ragged_length" in strop.explain(model).fusions) != also_summed


@pytest.mark.parametrize(("groups", "size"), [(1, 3), (16, 3), (2, 5), (1, 1)])
@pytest.mark.parametrize("amounts", [(0, 0, 0, 0), (0, 1, 0, 1), (4, 0, 1, 7), (-1, 2, 0, -2)])
def test_every_kind_of_convolution_takes_uneven_padding(groups, size, amounts):
    conv = torch.nn.Conv2d(16, 16, size, groups=groups)
    check(torch.nn.Sequential(torch.nn.ZeroPad2d(amounts), conv), torch.randn(2, 16, 12, 13))


def test_steps_that_share_a_sweep_round_as_eagers_do():
    def function(x, y):
        kept = x * y
        steps = ((kept + y).relu(), (x * y + 1).relu(), x + y + 2, (x - 1).clamp(-0.5, 0.5))
        return *steps, kept * kept + kept, (x.int() + 1 + y).relu()

    x, y = torch.randn(2, 5, 19) * 3
    y[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    assert_same(strop.compile(Function(function))(x, y), function(x, y), 0)


@pytest.mark.parametrize(("sizes", "op"), [((6, 5), "linear"), ((1, 5), "matmul")])
def test_products_with_one_matrix_are_a_linear_layer(sizes, op):
    report = check(lambda x, w: x.bmm(w.expand(3, 6, 5)), torch.randn(3, 4, 6), torch.randn(sizes))
    assert f"{op}(" in report.programs[0]
