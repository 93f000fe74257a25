"""Seeded random graphs against eager, with the passes on and off."""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F

import direct
import strop
from breadth import IS_WHOLE
from oracle import Function, assert_same, distance
from strop._private import copy_tensors

SIZES = [0, 1, 1, 2, 3, 3, 4, 7, 16, 17, 33]
DTYPES = [torch.float32] * 6 + [
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.int8,
    torch.bool,
    torch.float64,
]


def dim_of(rng, x):
    return rng.randrange(-x.dim(), x.dim())


def with_dim(function):
    def choose(rng, x, _y):
        dim = dim_of(rng, x)
        return lambda a, b: function(a, b, dim)

    return choose


def plain(function):
    return lambda *_: function


def permute(rng, x, _y):
    dims = rng.sample(range(x.dim()), x.dim())
    return lambda a, _: a.permute(dims)


def take_slice(rng, x, _y):
    index = (slice(None),) * rng.randrange(x.dim()) + (
        slice(rng.randint(-3, 3), rng.choice([None, -1, 5]), rng.randint(1, 3)),
    )
    return lambda a, _: a[index]


def write_slice(rng, x, _y):
    start = rng.randint(-2, 2)

    def write(a, _):
        a = a.clone()
        a[..., start::2] = a[..., start::2] * 2
        return a

    return write


VIEWS = [
    permute,
    take_slice,
    take_slice,
    plain(lambda a, _: a.diagonal(0, 0, -1)),
    plain(lambda a, _: a.view(-1)),
    plain(lambda a, _: a.unfold(-1, 2, 3)),
    plain(lambda a, _: a.unfold(0, 2, 1)[::2]),
    plain(lambda a, _: a.expand(2, *a.shape)[1]),
    plain(lambda a, _: a.as_strided((2, 2), (3, 1))),
    with_dim(lambda a, _, d: a.select(d, -1)),
    with_dim(lambda a, _, d: a.chunk(2, d)[-1]),
    with_dim(lambda a, _, d: a.unbind(d)[0]),
    with_dim(lambda a, _, d: a.unsqueeze(d)),
]
WRITES = [
    lambda a, _: a.mul_(2),
    lambda a, _: a.fill_(1),
    lambda a, _: a.clamp_(0, 1),
    lambda a, b: a.add_(b.flatten()[0]),
    lambda a, _: a.copy_(a.flip(0)),
    lambda a, _: a.masked_fill_(torch.arange(a.shape[-1]) % 2 == 0, 0),
]


def view_of(rng, x):
    first = rng.choice(VIEWS)(rng, x, None)
    second = rng.choice([*VIEWS, *[plain(lambda a, _: a)] * 6])(rng, first(x, None), None)
    return lambda a: second(first(a, None), None)


def write_through_view(rng, x, _y):
    """Another view, which was taken before the write, sees it too."""
    written, read, write = view_of(rng, x.clone()), view_of(rng, x.clone()), rng.choice(WRITES)

    def step(a, b):
        a = a.clone()
        seen = read(a)
        write(written(a), b)
        return seen

    return step


def at_extreme(rng, _x, _y):
    """Scaling by a power of two changes no digit, so the result is ordinary again."""
    scale = 2.0 ** rng.choice([-100, -70, 70, 100])
    function = rng.choice(
        [
            lambda a: a.std(-1, correction=0),
            lambda a: a.std(0, correction=0),
            lambda a: a.mean(0),
            lambda a: a.cumsum(-1),
            lambda a: a.norm(1, -1),
            lambda a: F.avg_pool2d(a, 2),
            lambda a: F.conv2d(a, torch.ones(16, a.shape[1], 3, 3) / 64, padding=1),
        ]
    )
    return lambda a, _: function(a.float() * scale) / scale


def beside(a, weight):
    return weight.to(a.dtype) if a.dtype in (torch.bfloat16, torch.float16) else weight


def project(rng, x, _y):
    weight, bias = torch.randn(size := rng.choice(SIZES[1:]), x.shape[-1]) / 4, torch.randn(size)
    return rng.choice(
        [
            lambda a, _: F.linear(a, beside(a, weight), beside(a, bias)),
            lambda a, _: a @ beside(a, weight).t().contiguous(),
        ]
    )


def convolve(rng, x, _y):
    groups = rng.choice([1, 1, x.shape[1]])
    weight = (
        torch.randn(
            groups * rng.choice([1, 2, 17]),
            x.shape[1] // groups,
            *[rng.choice([1, 2, 3])] * (x.dim() - 2),
        )
        / 4
    )
    options = (rng.choice([1, 1, 2]), rng.randint(0, 2), rng.choice([1, 1, 2]), groups)
    return lambda a, _: (F.conv1d if a.dim() == 3 else F.conv2d)(
        a, beside(a, weight), None, *options
    )


def look_up(rng, x, _y):
    dim = dim_of(rng, x)
    ids = torch.randint(x.shape[dim], (rng.choice(SIZES),))
    return lambda a, _: a.index_select(dim, ids)


STEPS = [
    *map(
        plain, [torch.add, torch.add, torch.sub, torch.mul, torch.mul, torch.maximum, torch.matmul]
    ),
    *map(plain, [torch.lt, torch.eq, torch.logical_and, torch.bitwise_xor]),
    *(
        plain(lambda a, _, f=f: f(a))
        for f in [torch.relu, torch.neg, torch.abs, torch.tanh, torch.sigmoid, torch.clone]
    ),
    *(
        plain(lambda a, _, f=f: f(a))
        for f in [F.gelu, F.silu, torch.flatten, torch.tril, torch.atan, torch.Tensor.float]
    ),
    plain(lambda a, _: a * 3 - 1),
    plain(lambda a, _: a / 4 + 0.5),
    plain(lambda a, _: a.long() % 3 if not a.is_floating_point() else a.clamp(-1, 1)),
    plain(lambda a, b: torch.where(a > b, a, b)),
    plain(lambda a, _: F.layer_norm(a, a.shape[-1:], eps=0.1)),
    plain(lambda a, _: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 0.1)),
    plain(lambda a, _: (a @ a.mT / 8).softmax(-1) @ a),
    plain(lambda a, _: F.scaled_dot_product_attention(a, a, a, is_causal=True)),
    plain(lambda a, _: F.pad(a, (1, 2), value=1)),
    plain(lambda a, _: F.max_pool2d(a, 2, 1, 1)),
    plain(lambda a, _: a.reshape(a.shape[::-1])),
    plain(lambda a, _: a.unfold(-1, 2, 1)),
    plain(lambda a, _: a.expand(2, *a.shape)),
    with_dim(lambda a, _, d: a.sum(d)),
    with_dim(lambda a, _, d: a.mean((0, d), keepdim=True)),
    with_dim(lambda a, _, d: a.amax(d, keepdim=True)),
    with_dim(lambda a, _, d: a.cumsum(d)),
    with_dim(lambda a, _, d: a.softmax(d)),
    with_dim(lambda a, _, d: a.unsqueeze(d)),
    with_dim(lambda a, _, d: a.chunk(2, d)[-1]),
    with_dim(lambda a, _, d: a.roll(2, d)),
    with_dim(lambda a, _, d: a.sort(d)[0]),
    with_dim(lambda a, b, d: torch.cat([a, b, a], d)),
    with_dim(lambda a, b, d: torch.stack([a, b], d)),
    *[permute, take_slice, project, convolve] * 3,
    write_slice,
    look_up,
    plain(lambda a, _: a + 2**24 > 2**24 + 0.5 if not a.is_floating_point() else a * 1.5),
    *[at_extreme] * 3,
]


def random_tensor(rng, shape):
    """It may broadcast against `shape`, lie in any order, skip elements and repeat them."""
    shape = [1 if rng.random() < 0.15 else size for size in shape[rng.choice([0, 0, 0, 1]) :]]
    order = (
        rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    )
    step = rng.choice([1, 1, 2])
    # Multiples of a quarter make ties exact, so that rounding decides no comparison of inputs.
    x = (torch.randint(0, 17, [shape[d] * step for d in order]) / 4 - 2).to(torch.float32)
    dtype = rng.choice(DTYPES)
    x = (x if dtype.is_signed else x.abs()).to(dtype)[(slice(None, None, step),) * len(shape)]
    x = x.permute([order.index(d) for d in range(len(shape))])
    return x[:1].expand(shape) if shape and shape[0] and rng.random() < 0.1 else x


def traced_dtype(step, x, y):
    """Eager checks no types of empty operands, so torch's tracer may refuse them or differ."""
    graph = direct.trace(lambda a, b: [step(a, b)], [x, y]).graph
    return graph.output_node().all_input_nodes[0].meta["val"].dtype


def random_graph(seed, choices=STEPS, length=14):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [
        rng.choice(SIZES if rng.random() < 0.3 else SIZES[3:]) for _ in range(rng.randint(1, 4))
    ]
    inputs = [random_tensor(rng, shape) for _ in range(3)]
    values, steps = list(inputs), []
    while len(steps) < length:
        i, j = (
            rng.choice([-1, -1, -2, rng.randrange(len(values))]) % len(values),
            rng.randrange(len(values)),
        )
        try:
            step = rng.choice(choices)(rng, values[i], values[j])
            rounded = any(k >= len(inputs) and values[k].is_floating_point() for k in (i, j))
            if step in (torch.lt, torch.eq, torch.logical_and) and rounded:
                continue
            value = step(values[i], values[j])
            is_empty = 0 in (value.numel(), values[i].numel())
            if is_empty and traced_dtype(step, values[i], values[j]) != value.dtype:
                continue
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
            continue  # Eager refuses this step on these operands.
        if value.numel() <= 200_000 and value.dim() <= 5 and (value.double().abs() < 1e3).all():
            values.append(value)
            steps.append((step, i, j))
    outputs = [-1, *rng.sample(range(len(inputs), len(values)), 2)]

    def function(*values):
        values = list(values)
        for step, i, j in steps:
            values.append(step(values[i], values[j]))
        return [values[k] for k in outputs]

    return function, inputs


# A count, or FIRST:END.
SEEDS = range(
    *map(int, os.environ.get("STROP_TEST_SEEDS", "300" if IS_WHOLE else "150").split(":"))
)
seeds = pytest.mark.parametrize("seed", SEEDS)
some_seeds = pytest.mark.parametrize("seed", SEEDS[::2])


@seeds
def test_matches_eager(seed, default_dtype):
    default_dtype(torch.float64 if seed % 4 == 3 else torch.float32)
    function, inputs = random_graph(seed)
    graph = direct.trace(function, inputs, symbolic=seed % 5 == 0)
    expected = function(*inputs)
    for with_passes in (False, True):
        # The inputs are about 1, so a sum that cancels keeps rounding errors of that scale.
        assert_same(direct.run(graph, inputs, with_passes)[0], expected, tolerance=2e-4, least=0.1)


def input_write(rng, x):
    """One that eager accepts, or else none."""
    with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
        view, write, one = view_of(rng, x), rng.choice(WRITES), torch.ones(1, dtype=x.dtype)
        write(view(copy_tensors(x)), one)
        return lambda a: write(view(a), one)
    return lambda _: None


@some_seeds
def test_writes_through_views_match_eager(seed):
    """Through Dynamo, since it is capture that has to keep them."""
    writes = [write_through_view] * (len(STEPS) // 2)
    function, inputs = random_graph(seed, [*STEPS, *writes], length=4)
    change = input_write(random.Random(seed), inputs[0])

    def writing(*values):
        change(values[0])
        return function(*values)

    ours, eagers = copy_tensors(inputs), copy_tensors(inputs)
    expected = writing(*eagers)
    actual = strop.compile(Function(writing))(*ours)
    assert_same([*actual, *ours], [*expected, *eagers], tolerance=2e-4, least=0.1)


@some_seeds
def test_half_precision_is_as_near_as_eager(seed, instructions):
    function, wide = random_graph(seed)
    dtype = (torch.bfloat16, torch.float16)[seed % 2]
    inputs = [x.to(dtype) if x.dtype == torch.float32 else x for x in wide]
    try:
        eager = function(*inputs)
        graph = direct.trace(function, inputs, symbolic=seed % 5 == 0)
    except RuntimeError as error:
        pytest.skip(f"torch refuses this mixture of types: {error}")
    instructions(("own", "twin", "dots")[seed % 3])
    for with_passes in (False, True):
        results = direct.run(graph, inputs, with_passes)[0]
        for got, near, want in zip(results, eager, function(*wide), strict=True):
            assert (got.dtype, got.shape) == (near.dtype, near.shape)
            # These tensors are small, so either may be the nearer by chance.
            noise = torch.finfo(dtype).eps * (want.double().norm() + want.numel() ** 0.5)
            assert distance([got], [want.double()]) <= 2 * distance([near], [want.double()]) + noise
