"""Sparse gradients. The engine runs the backward pass, and torch only wraps the rows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import strop
from oracle import assert_same, on_engine, weighted_sum

pytestmark = [
    pytest.mark.usefixtures("with_gradients"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

WRAPPING = {"aten.embedding_sparse_backward.default", "aten.add.Tensor"}


class Tables(nn.Module):
    def __init__(self, function, **tables):
        super().__init__()
        self.function, self.head = function, nn.Linear(6, 6)
        self.tables = nn.ModuleDict(tables)

    def forward(self, *args):
        return self.function(self.head, *self.tables.values(), *args)


def assert_same_rows(model, plain):
    for (name, actual), expected in zip(model.named_parameters(), plain.parameters(), strict=True):
        got, want = actual.grad, expected.grad
        assert (got is None) == (want is None), name
        if want is None:
            continue
        assert (got.layout, got.dtype) == (want.layout, want.dtype), name
        if want.is_sparse:
            assert_same(got.coalesce().indices(), want.coalesce().indices())
        assert_same(got.to_dense(), want.to_dense(), 1e-4 if want.dtype == torch.float32 else 2e-2)


def check(plain, calls, loss=weighted_sum, torch_ops=WRAPPING):
    """The gradients of the calls accumulate."""
    model = strop.compile(copy.deepcopy(plain))
    for args in calls:
        with on_engine(model):
            loss(model(*args)).backward()
        loss(plain(*args)).backward()
        assert_same_rows(model, plain)
    report = strop.explain(model)
    assert set(report.torch_ops) <= torch_ops, report
    assert len(report.recompiles) <= 1
    return model


def ids(*sizes):
    return torch.randint(0, 9, sizes)


def table(**options):
    return nn.Embedding(9, 6, sparse=True, **options)


def bag(mode, **options):
    return nn.EmbeddingBag(9, 6, mode=mode, sparse=True, **options)


def test_tables_with_and_without_padding_and_one_used_twice():
    def forward(head, a, b, x):
        return head(a(x) + b(x) * a(x.flip(0).int())).tanh()

    calls = [[ids(4, 5)], [ids(3, 7)], [torch.full((6, 2), 2)]]
    check(Tables(forward, a=table(), b=table(padding_idx=2)), calls)


def test_bags_of_every_mode():
    def forward(head, a, b, c, x):
        return head(a(x) + b(x) * c(x) + b(x[:, 1:]))

    model = Tables(
        forward, a=bag("sum", padding_idx=0), b=bag("mean", padding_idx=3), c=bag("mean")
    )
    check(model, [[ids(4, 5)], [ids(5, 5)], [ids(6, 3)], [torch.full((2, 4), 3)]])


def test_bags_with_offsets_and_learned_weights():
    def forward(head, a, b, x, offsets, weights):
        return head(a(x, offsets[:-1], head(weights)[:, 0])) * b(x, offsets)

    model = Tables(forward, a=bag("sum", padding_idx=1), b=bag("mean", include_last_offset=True))
    bounds = [0, 2, 2, 7], [0, 0, 4, 5, 11], [0, 3, 8, 8]
    check(model, [[ids(x[-1]), torch.tensor(x), torch.randn(x[-1], 6)] for x in bounds])


def test_tables_that_get_the_same_rows_do_not_share_them():
    def forward(head, a, b, x):
        return head(a(x) + b(x))

    x = ids(4, 3)
    model = check(Tables(forward, a=bag("sum"), b=bag("sum")), [[x]])
    first, second = (each.weight.grad for each in model.tables.values())
    expected = second.to_dense()
    first.mul_(2)
    x.zero_()
    assert_same(second.to_dense(), expected)


@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 3)], ids=str)
def test_a_result_that_the_loss_leaves_out_adds_no_rows(used):
    def forward(head, a, x, y):
        return head(a(x)), head(a(y)), F.linear(head.weight, a.weight)

    calls = [[torch.tensor([1, 2]), torch.tensor([5, 6, 7])]]
    check(Tables(forward, a=table()), calls, lambda results: weighted_sum(results[used]))


def test_half_precision():
    def forward(head, a, b, x):
        return head(a(x).sum(1) + b(x))

    check(Tables(forward, a=table(padding_idx=0), b=bag("sum")).bfloat16(), [[ids(4, 3)]])


def test_gather_with_a_sparse_gradient():
    def forward(head, a, x):
        return head(a.weight.gather(0, x, sparse_grad=True))

    model = strop.compile(Tables(forward, a=table()))
    plain, x = copy.deepcopy(model), ids(4, 6)
    with on_engine(model):
        for each in model, plain:
            weighted_sum(each(x)).backward()
    assert_same_rows(model, plain)


@pytest.mark.usefixtures("opaque")
def test_when_every_tensor_is_opaque():
    def forward(head, a, b, x):
        return head(a(x).sum(1) + b(x))

    model = strop.compile(Tables(forward, a=table(padding_idx=0), b=bag("mean", padding_idx=1)))
    plain, x = copy.deepcopy(model), ids(4, 6)
    with on_engine(model):
        for each in model, plain:
            weighted_sum(each(x)).backward()
    assert_same_rows(model, plain)
