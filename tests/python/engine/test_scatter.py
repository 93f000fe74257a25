"""What torch's samples lack: repeated and bad indices, masks, and sizes that threads share."""

import pytest
import torch

import direct
import strop
from oracle import Function, assert_same, check_call, check_step

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.int8, torch.bool]


def numbers(dtype, *sizes):
    """Small and whole, so that no order of adding rounds them."""
    return torch.randint(-1, 3, sizes).to(dtype)


def assert_exact(function, *inputs):
    results, left = direct.run(direct.trace(function, inputs), inputs)
    assert not left
    assert_same(results, function(*inputs), tolerance=0)


def put(x, indices, values, accumulate=False):
    return torch.ops.aten.index_put(x, indices, values, accumulate)


@pytest.mark.parametrize(
    ("dtype", "sizes"), [*((x, (5, 9, 300)) for x in DTYPES), (torch.float32, (2, 0, 3))], ids=str
)
def test_of_repeated_indices_the_last_stays_and_all_are_reduced(dtype, sizes):
    def function(x, index, src):
        results = [x.scatter(dim, index, src) for dim in range(3)]
        results += [x.scatter(1, index[:, :2], 1), x.scatter_add(2, index, src)]
        for kind in ("sum", "prod", "amax", "amin"):
            results += [
                x.scatter_reduce(0, index, src, kind, include_self=s) for s in (False, True)
            ]
        if dtype not in (torch.bool, torch.bfloat16):
            results.append(x.scatter_reduce(1, index[:1, :, :1].expand_as(x), src, "mean"))
            results.append(x.scatter_reduce(1, index, src, "mean", include_self=False))
        return results

    x, src = numbers(dtype, *sizes[::-1]).permute(2, 1, 0), numbers(dtype, *sizes)
    assert_exact(function, x, torch.randint(3, sizes), src)
    assert_exact(function, src, torch.randint(3, (*sizes[:2], 1)).expand(sizes), x)


def test_a_nan_wins():
    def function(x, index, src):
        return [x.scatter_reduce(0, index, src, kind) for kind in ("amax", "amin")]

    x, src = torch.tensor([torch.nan, 1, 2]), torch.tensor([3, torch.nan, 5, -torch.inf])
    assert_exact(function, x, torch.tensor([0, 1, 1, 2]), src)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_takes_repeated_negative_and_broadcast_indices(dtype, accumulate):
    def function(x, rows, cols, values):
        return [
            put(x, [rows, cols], values, accumulate),
            put(x, [rows, None, cols], values, accumulate),
            put(x, [None, rows.int(), cols], values.permute(2, 0, 1).contiguous(), accumulate),
            put(x, [cols], values[0, 0], accumulate),
            put(x, [rows[0, 0], cols[:0]], values[0, 0, 0], accumulate),
            x.index_add(1, cols.abs(), values[:4]),
            x.index_fill(2, cols, 1),
        ]

    rows, cols = torch.randint(-4, 4, (5, 1)), torch.randint(-3, 4, (6,))
    assert_exact(function, numbers(dtype, 4, 4, 4), rows, cols, numbers(dtype, 5, 6, 4))


@pytest.mark.parametrize(
    ("dtype", "share"), list(zip(DTYPES, [0.5, 0.5, 0, 1, 0.5], strict=True)), ids=str
)
def test_masks(dtype, share):
    def function(x, mask, values):
        results = [x.masked_scatter(mask, x.flip(0)), x.masked_scatter(mask[..., :1], x.flip(1))]
        for accumulate in (False, True):
            results += [
                put(x[0], [mask], values[:, 0], accumulate),
                put(x.permute(1, 2, 0), [mask], values, accumulate),
                put(x, [None, mask], values.t(), accumulate),
                put(x, [None, mask], x[:, 0, :1], accumulate),
                put(x.permute(1, 2, 0), [mask], x[:, 0, 0], accumulate),
                put(x, [None, None, mask[0]], x[0, 0, 0], accumulate),
            ]
        return results

    mask = torch.rand(5, 7) < share
    x, values = numbers(dtype, 3, 5, 7), numbers(dtype, int(mask.sum()), 3)
    assert_exact(function, x, mask, values)


X = torch.randn(4, 3)
MASKS = [True, False, True, False], [[True, True, True, False], [True, False, False, False]]
MISTAKES = {
    "scatter": (lambda i: X.scatter(0, i[None], X), [3, 0], [[4, 0], [-1, 0]]),
    "scatter_reduce": (lambda i: X.scatter_reduce(0, i[None], X, "amax"), [3], [[4], [-1]]),
    "index_put": (lambda i: X.index_put([i], X[0]), [-4, 3], [[4, 0], [-5, 0]]),
    "index_add": (lambda i: X.index_add(0, i, X[:2]), [3, 3], [[4, 0], [-1, 0]]),
    "mask": (lambda mask: X.index_put([mask], X[:2]), *MASKS),
    "masked_scatter": (lambda m: X.masked_scatter(m[:, None], X[:2]), MASKS[0], MASKS[1][:1]),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_eager_refuses_is_refused(name):
    function, good, mistakes = MISTAKES[name]
    assert_exact(lambda index: [function(index)], torch.tensor(good))
    graph = direct.trace(lambda index: [function(index)], [torch.tensor(good)])
    for bad in map(torch.tensor, mistakes):
        with pytest.raises((IndexError, RuntimeError)):
            function(bad)
        with pytest.raises(RuntimeError, match=r"out of range|the mask selects"):
            direct.run(graph, [bad])


def test_assignments_run_on_the_engine_at_any_size_and_have_gradients():
    def function(x, index):
        x = x.clone()
        x[x[:, 0] > 0] = 0.5
        x[index, index] = x[0, 0] * 2
        return x.scatter_reduce(0, index[:, None].expand(-1, 4), x[2:].cos(), "amax")

    class Model(torch.nn.Linear):
        def forward(self, x, index):
            return function(super().forward(x), index)

    model = strop.compile(Function(function))
    for rows in (5, 7, 8):
        check_call(model, torch.randn(rows, 4), torch.randint(4, (rows - 2,)))
    assert strop.explain(model).torch_ops == {}
    check_step(strop.compile(Model(4, 4)), torch.randn(5, 4), torch.tensor([2, 0, 3]))
