import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import devices
import strop
from oracle import Function, assert_left_to_torch, assert_same, on_engine, weighted_sum

pytestmark = pytest.mark.usefixtures("with_gradients")


def assert_share(flags, share):
    assert flags.float().mean().item() == pytest.approx(
        share, abs=5 * math.sqrt(share * (1 - share) / flags.numel())
    )


@pytest.mark.parametrize("rate", [0.1, 0.75])
@pytest.mark.usefixtures("on_device")
def test_rate_scale_and_the_same_mask_in_both_directions(rate):
    model = strop.compile(nn.Dropout(rate))
    x = (torch.rand(301, 777) + 1).requires_grad_()
    with on_engine(model):
        y = model(x)
    y.sum().backward()
    dropped = y == 0
    assert_share(dropped, rate)
    for shifted in (dropped.roll(1, 0), dropped.roll(1, 1), dropped.roll(16, 1), model(x) == 0):
        assert_share(dropped & shifted, rate**2)
    assert_same(y, torch.where(dropped, 0, x / (1 - rate)))
    assert_same(x.grad, ~dropped / (1 - rate))
    assert_left_to_torch(strop.explain(model))


def test_a_seed_repeats_a_run_on_any_number_of_threads():
    model = strop.compile(Function(lambda x: (F.dropout(x), F.dropout(x))))
    x, threads, runs = torch.ones(500, 300, requires_grad=True), torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        torch.manual_seed(5)
        runs.append([*model(x), *model(x)])
    torch.set_num_threads(threads)
    assert_same(*runs, tolerance=0)
    for other in runs[0][1:]:
        assert_share(other == runs[0][0], 0.5)


def test_a_rate_of_one_and_what_is_not_finite():
    x = torch.tensor([1.0, math.inf, math.nan], requires_grad=True)
    assert_same(strop.compile(nn.Dropout(1.0))(x), F.dropout(x, 1.0))


@pytest.mark.parametrize("masking", ["none", "causal", "padded"])
def test_attention_drops_the_same_weights_in_both_directions(masking):
    length, rate = 70, 0.3
    allowed = torch.ones(2, 1, length, length, dtype=torch.bool)
    if masking == "causal":
        allowed = allowed.tril()
    if masking == "padded":
        allowed[1, ..., 50:] = False
    mask = allowed if masking == "padded" else None

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, rate, masking == "causal")

    model = strop.compile(Function(attend))
    q, k, v = (torch.randn(2, 3, length, n, requires_grad=True) for n in (8, 8, length))
    torch.manual_seed(3)
    kept = model(q, k, torch.eye(length).repeat(2, 3, 1, 1).requires_grad_()) != 0
    assert_share(~kept[allowed.expand_as(kept)], rate)
    torch.manual_seed(3)
    actual = model(q, k, v)
    weights = (q @ k.mT / math.sqrt(8)).masked_fill(~allowed, -math.inf).softmax(3)
    expected = weights * kept / (1 - rate) @ v
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(weighted_sum(y), (q, k, v)) for y in (actual, expected)))
    report = strop.explain(model)
    assert (report.eager_calls, report.torch_ops) == (0, {})


def layer():
    return nn.TransformerEncoderLayer(16, 2, 32, 0.4, batch_first=True)


@pytest.mark.usefixtures("on_device")
def test_a_second_derivative_sees_the_masks_of_the_call():
    model, x = strop.compile(layer()), torch.randn(2, 5, 16, requires_grad=True)
    loss = weighted_sum(model(x))
    state = devices.random_state()
    replayed = torch.autograd.grad(loss, x, create_graph=True)
    assert all(map(torch.equal, devices.random_state(), state))
    assert_same(replayed, torch.autograd.grad(loss, x), tolerance=1e-4)


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.usefixtures("on_device")
def test_a_checkpoint_repeats_its_masks(reentrant, inside):
    model = Checkpointed(nn.Sequential(nn.Dropout(0.5), Function(torch.sin)), reentrant)
    strop.compile(model if inside else model.inner)
    x = torch.full((40, 50), 0.25, requires_grad=True)
    y = model(x)
    y.sum().backward()
    assert_share(y == 0, 0.5)
    assert_same(x.grad, (y != 0) * 2 * math.cos(0.5))
    assert strop.explain(model).engine_calls > 0


@pytest.mark.usefixtures("on_device")
def test_without_gradients_the_masks_are_eagers():
    model, x = strop.compile(layer()), torch.randn(2, 5, 16)
    results = []
    for each in (model, copy.deepcopy(model)):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(each(x))
    assert_same(*results)
