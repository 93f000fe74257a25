"""The same-module contract: inputs, effects, special values, errors and results."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import strop
from devices import cpu_only
from nets import Net, image, warmed
from oracle import Function, assert_same, check, check_call, eagerly, on_engine

pytestmark = pytest.mark.usefixtures("on_device")


def test_strided_and_expanded_inputs():
    model = warmed()
    for x in (
        image().transpose(2, 3),
        image(4, 16)[::2, :, ::2, 1::2],
        image(1).expand(2, -1, -1, -1),
        image().contiguous(memory_format=torch.channels_last),
        image(3)[1:],
    ):
        expected = eagerly(model, x)
        with on_engine(model):
            assert_same(model(x), expected)


def test_keywords_and_nested_containers():
    def function(pair, *, options, scale=1):
        return {
            "sum": [pair[0] + pair[1]["x"] * scale],
            "rest": (options["name"], None, len(pair[0])),
        }

    model = strop.compile(Function(function))
    for size in (2, 3, 4):
        pair = (torch.randn(size), {"x": torch.randn(size)})
        check_call(model, pair, options={"name": "a"}, scale=size)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        x[1:].mul_(2)
        self.total += x
        return x.sin() + self.total if x.sum() > 0 else x.cos() * self.calls


def test_effects_happen_once_and_branches_follow_the_data():
    model, plain = strop.compile(Stateful()), Stateful()
    for sign in (1, -1, 1, -1, -1):
        x = torch.rand(3) * sign
        y = x.clone()
        with on_engine(model):
            result = model(x)
        assert_same((result, x, model.total, model.calls), (plain(y), y, plain.total, plain.calls))
    assert strop.explain(model).graph_breaks


def test_a_counter_and_a_recording_hook_stay_on_the_engine():
    model, seen = strop.compile(nn.Sequential(Stateful(), nn.Identity())), []
    model[1].register_forward_hook(lambda _module, _args, result: seen.append(result))
    with on_engine(model, calls=20):
        results = [model(-torch.ones(3)) for _ in range(20)]
    assert model[0].calls == 20
    assert_same(seen, results)
    assert_same(results[-1], torch.tensor([1.0, 2, 2]).cos() * 20)


def test_a_mutated_input_that_overlaps_another():
    def function(a, b):
        a.add_(1)
        return b * 2

    model = strop.compile(Function(function))
    for overlap in (False, True):
        x = torch.zeros(4)
        assert model(x[:3], x[1:] if overlap else torch.zeros(3)).tolist() == [2 * overlap] * 2 + [
            0
        ]
        assert x.tolist() == [1, 1, 1, 0]
    report = strop.explain(model)
    assert (report.engine_calls, report.eager_calls) == (1, 1)
    assert "shares its memory" in str(report)


def test_random_ops_follow_the_seed():
    model = Function(lambda x: F.dropout(x, 0.5) + torch.rand_like(x) - torch.rand_like(x))
    x = torch.ones(64)
    torch.manual_seed(1)
    expected = model(x), model(x)
    strop.compile(model)
    torch.manual_seed(1)
    with on_engine(model, calls=2):
        assert_same((model(x), model(x)), expected)


def spelled_out(q, k, v, mask):
    return (q @ k.mT / 4 + mask).softmax(-1) @ v


@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, spelled_out])
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_a_wholly_masked_row(attend, queries, hidden):
    mask = torch.zeros(2, 1, queries, 20)
    mask[0, 0, 0] = hidden
    mask[1, 0, :, 7:] = hidden
    check(
        attend,
        torch.randn(2, 3, queries, 16),
        torch.randn(2, 3, 20, 16),
        torch.randn(2, 3, 20, 16),
        mask,
    )


LAYERS = {
    "winograd": lambda: nn.Conv2d(16, 16, 3, padding=1),
    "direct": lambda: nn.Conv2d(16, 8, 3, stride=2),
    "depthwise": lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16),
    "max pool": lambda: nn.MaxPool2d(3, 2, 1),
    "linear": lambda: nn.Sequential(nn.Linear(16, 24), nn.ReLU()),
    "norm": lambda: nn.LayerNorm(16),
    "softmax": lambda: nn.Softmax(-1),
    "attention": lambda: Function(
        lambda x: F.scaled_dot_product_attention(x.sign(), x.sign(), x, is_causal=True)
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_nan_and_infinity_go_where_they_go_in_eager(layer):
    x = image(3, 16)
    x[0, 3, 5, 6], x[1, 2, 0, 0], x[2, 1, 15, 9] = math.nan, math.inf, -math.inf
    check(LAYERS[layer](), x)


class Lookup(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.parts = nn.ModuleDict({"inner": inner})

    def forward(self, ids):
        return self.parts["inner"](ids).sum(1) * 2


TABLE = torch.randn(10, 4)
LOOKUPS = {
    "embedding": lambda: nn.Embedding(10, 4),
    "bag": lambda: nn.EmbeddingBag(10, 4),
    "index": lambda: Function(lambda ids: TABLE[ids]),
    "gather": lambda: Function(lambda ids: TABLE.gather(0, ids)),
    "index_select": lambda: Function(lambda ids: TABLE.index_select(0, ids[0])),
    "scatter": lambda: Function(lambda ids: TABLE.scatter(0, ids, 1.0)),
    "left to torch": lambda: Function(lambda ids: TABLE[:, 0].take(ids)),
}


def assert_fails_as_eager(model, path, *args):
    with pytest.raises(Exception) as expected:
        eagerly(model, *args)
    with pytest.raises(Exception, match=f"module '{path}'") as actual:
        model(*args)
    assert actual.type is expected.type


@cpu_only("on a GPU a bad index is an assertion that ends the process's use of it")
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_bad_index_raises_what_eager_raises(lookup):
    model = strop.compile(Lookup(LOOKUPS[lookup]()))
    for bad in (10, -11, 2**62):
        check_call(model, torch.tensor([[1, 2], [3, 4]]))
        assert_fails_as_eager(model, "parts.inner", torch.tensor([[1, bad], [3, 4]]))


def test_a_bad_shape_raises_what_eager_raises_and_spoils_nothing():
    model = strop.compile(Net().eval())
    for channels in range(1, 6):
        assert_fails_as_eager(model, "block.conv", torch.randn(2, channels, 8, 8))
        check_call(model, image(channels))


@cpu_only("a GPU divides integers by zero with no error")
def test_division_by_zero_and_the_models_own_errors():
    def function(x, y):
        if len(x) > 3:
            raise ValueError("too long")
        return x // y

    model = strop.compile(nn.Sequential(Function(lambda x: function(x, x - 1))))
    assert_fails_as_eager(model, "0", torch.tensor([1, 2]))
    assert_fails_as_eager(model, "0", torch.tensor([2, 2, 2, 2]))
    check_call(model, torch.tensor([3, 2]))


def test_a_kept_result_stays_intact():
    model, x = warmed(), image()
    kept = check_call(model, x)
    before = kept.clone()
    model(image()).zero_()
    assert torch.equal(kept, before)


RESULTS = {
    "copies": lambda x: (
        x.clone(),
        x.clone(),
        x * 1,
        x.sin(),
        x.sin(),
        torch.zeros(3),
        torch.zeros(3),
    ),
    "views of an input": lambda x: (x, x.t(), x[1], x + 1),
    "views of a result": lambda x: (
        *(x + 1).chunk(2),
        (x * 2).t(),
        x.cos()[:, 0],
        x.sum().expand(3),
    ),
    "a view by torch of a copy": lambda x: (x.clone().view(torch.int32), x + 1),
    "a convolution": lambda x: (F.conv2d(x.expand(2, 4, 4, 4), torch.ones(3, 4, 2, 2)),),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_results_have_eagers_strides_and_share_memory_as_eagers_do(kind):
    def facts(tensors):
        memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [
            (memory.index(at), t.stride(), t.storage_offset())
            for at, t in zip(memory, tensors, strict=True)
        ]

    x = torch.randn(6, 4)[2:]
    model = strop.compile(Function(RESULTS[kind]))
    for _ in range(2):
        with on_engine(model):
            results = model(x)
        assert_same(results, RESULTS[kind](x))
        assert facts((x, *results)) == facts((x, *RESULTS[kind](x)))
        for result in results:
            result.data[(0,) * result.dim()] = 7


def gradients(model, compute):
    with torch.enable_grad():
        model.zero_grad()
        compute(model).backward()
    return [parameter.grad for parameter in model.parameters()]


def second_derivative(model):
    x = torch.linspace(-1, 1, 2 * 16 * 64).view(2, 16, 8, 8).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().sum()


def two_forwards(model):
    x = torch.linspace(-1, 1, 2 * 16 * 64).view(2, 16, 8, 8)
    return (model(x) * model(x.cos())).sum()


@pytest.mark.parametrize("compute", [two_forwards, second_derivative])
@pytest.mark.parametrize("training", [False, True])
def test_gradients_are_eagers(compute, training):
    model, plain = warmed().train(training), Net().train(training)
    plain.load_state_dict(model.state_dict())
    calls = strop.explain(model).engine_calls
    # In training, the gradient of the bias before a batch norm is rounding alone.
    assert_same(
        *(
            torch.cat([g.flatten() for g in gradients(m, compute) if g is not None])
            for m in (model, plain)
        )
    )
    assert strop.explain(model).engine_calls > calls
    check_call(model.eval(), image())


def test_a_frozen_model_gives_the_gradient_of_an_input():
    model, x = warmed().requires_grad_(False), image()
    with torch.enable_grad():
        check_call(model, x)
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        assert_same(slope, torch.autograd.grad(eagerly(model, x).sum(), x)[0])


def test_forward_mode_derivatives_are_eagers():
    model, x, direction = warmed(), image(), image()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, direction)
        actual, expected = (forward_ad.unpack_dual(f(dual)).tangent for f in (model, model.forward))
    assert expected is not None
    assert_same(actual, expected)


def test_a_forward_that_takes_its_own_gradient():
    def force(x):
        with torch.enable_grad():
            y = x.detach().requires_grad_()
            return torch.autograd.grad(y.sin().sum(), y)[0] * 2

    x = torch.randn(5)
    assert_same(strop.compile(Function(force))(x), x.cos() * 2)


def test_autocast_and_inference_mode(device):
    model = warmed()
    with torch.autocast(device.type, torch.bfloat16):
        assert check_call(model, image(), tolerance=2e-2).dtype == torch.bfloat16
    with torch.inference_mode():
        assert check_call(model, image()).is_inference()


@pytest.mark.parametrize("view", [torch.diagonal, lambda x: x.unfold(0, 2, 1)])
def test_inputs_that_shared_memory_only_in_the_first_call(view):
    model = strop.compile(Function(lambda a, b: a.sum() + view(b)))
    first, second = torch.randn(2, 4, 4).unbind()
    first = first.clone()
    for other in (first.detach(), second):
        assert_same(model(first, other), first.sum() + view(other))


@pytest.mark.parametrize("bounds", [{"max": 2**31}, {"min": -(2**40)}, {"min": -1, "max": 2}])
def test_a_bound_that_is_wider_than_the_integers(bounds):
    x, model = torch.arange(-3, 4).int(), Function(lambda x: x.clamp(**bounds))
    try:
        expected = model(x)
    except RuntimeError:  # Versions of torch differ.
        with pytest.raises(RuntimeError):
            strop.compile(model)(x)
    else:
        assert_same(strop.compile(model)(x), expected)


def test_empty_vectors_join_along_any_dimension():
    check(lambda x: torch.cat([x, x], -2) + 1, torch.empty(0))


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.count = nn.BatchNorm1d(3), 0
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.average = 0.9 * self.average + 0.1 * x.mean().detach()
        self.count += 1
        return self.norm(x)


def test_trial_calls_leave_buffers_as_they_were():
    model, data = Averaging(), [torch.randn(4, 3)]
    strop.explain(strop.compile(model, warmup=data), data=data)
    assert_same(model.state_dict(), Averaging().state_dict())
    assert model.count == 0
