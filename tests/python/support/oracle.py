"""Eager PyTorch is the oracle. These helpers compare with it, and show that the engine ran."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only

import devices
import strop


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def tensors_in(result):
    """Key-value caches count as their tensors."""
    found = []
    for leaf in tree_flatten(result)[0]:
        caches = [
            getattr(leaf, name, leaf) for name in ("self_attention_cache", "cross_attention_cache")
        ]
        if hasattr(caches[0], "layers"):
            found += [
                t for cache in caches for layer in cache.layers for t in (layer.keys, layer.values)
            ]
        else:
            found.append(leaf)
    return found


def assert_same(actual, expected, tolerance=1e-5, least=1e-3):
    """Floats may differ by `tolerance` of the element, of its tensor's largest, or of `least`."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    actual, expected = tensors_in(actual), tensors_in(expected)
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want
        elif want.is_floating_point():
            finite = want[want.isfinite()].abs()
            scale = max(finite.max().item(), least) if finite.numel() else 1
            torch.testing.assert_close(
                got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        else:
            torch.testing.assert_close(got, want)


def cast(tree, dtype):
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def distance(found, exact):
    """Of two lists of tensors, where the exact ones are finite."""
    pairs = zip(found, exact, strict=True)
    return sum(float((x.double() - y)[y.isfinite()].square().sum()) for x, y in pairs) ** 0.5


def assert_no_further(actual, eager, exact, slack=1.0):
    """Results in half precision have eager's types, and are no further from float64's than eager's.

    That is of all of them together. The error of one small tensor is a matter of chance, so each
    may have three times eager's, or a last place of the largest.
    """
    actual, eager, exact = (
        [x.detach() for x in tensors_in(each) if torch.is_tensor(x)]
        for each in (actual, eager, exact)
    )
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in eager]
    assert distance(actual, exact) <= slack * distance(eager, exact)
    for got, near, want in zip(actual, eager, exact, strict=True):
        last_place = torch.finfo(got.dtype).eps * float(want.abs().max())
        assert distance([got], [want]) <= max(3 * distance([near], [want]), last_place)


@contextlib.contextmanager
def on_engine(model, calls=1):
    """The block calls the model this often, on the engine each time."""
    before = strop.explain(model)
    yield
    after = strop.explain(model)
    counts = (after.engine_calls - before.engine_calls, after.eager_calls - before.eager_calls)
    assert counts == (calls, 0), after


def eagerly(model, *args, **kwargs):
    """What the very same module gives without Strop. A copy keeps its weights unread by others."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    return copy.deepcopy(model)(*args, **kwargs)


def check_call(model, *args, tolerance=1e-5, **kwargs):
    expected = eagerly(model, *args, **kwargs)
    with on_engine(model):
        actual = model(*args, **kwargs)
    assert_same(actual, expected, tolerance)
    return actual


def assert_left_to_torch(report, torch_ops=()):
    """Just these ops. On a GPU it is all that compute, from inside the engine's programs."""
    if devices.is_native():
        assert set(report.torch_ops) == set(torch_ops), report
    else:
        assert report.engine_calls > 0 and report.torch_share > 0.9, report


def check(function, *args, torch_ops=(), tolerance=1e-5):
    """Compiles a function or module, which leaves just `torch_ops` to torch. Returns the report."""
    model = strop.compile(
        function.eval() if isinstance(function, nn.Module) else Function(function)
    )
    check_call(model, *args, tolerance=tolerance)
    report = strop.explain(model)
    assert_left_to_torch(report, torch_ops)
    return report


def weighted_sum(result):
    """A loss in which every differentiable element counts, each with a weight of its own."""
    leaves = [x for x in tensors_in(result) if torch.is_tensor(x) and x.requires_grad]
    return sum(
        (x * torch.arange(x.numel(), device=x.device).view(x.shape).cos()).sum() for x in leaves
    )


def assert_same_gradients(model, plain, tolerance=1e-4):
    """A gradient that is mere rounding, such as a key's bias's, is measured against the others."""
    actual, expected = ({k: p.grad for k, p in m.named_parameters()} for m in (model, plain))
    assert [k for k in actual if actual[k] is None] == [k for k in expected if expected[k] is None]
    given = [key for key, x in expected.items() if x is not None]
    assert given
    least = 1e-2 * max(expected[key].abs().max().item() for key in given)
    for key in given:
        assert actual[key].squeeze().stride() == expected[key].squeeze().stride(), key
        try:
            assert_same(actual[key], expected[key], tolerance, least)
        except AssertionError as error:
            raise AssertionError(f"{key}: {error}") from None


@torch.enable_grad()
def check_step(model, *args, loss=weighted_sum, tolerance=1e-4, **kwargs):
    """One call and its backward pass give eager's results, gradients and buffers."""
    model.zero_grad()
    plain = copy.deepcopy(model)
    random_state = devices.random_state()
    expected = plain(*args, **kwargs)
    loss(expected).backward()
    devices.set_random_state(random_state)
    with on_engine(model):
        actual = model(*args, **kwargs)
        loss(actual).backward()
    assert_same(actual, expected, tolerance)
    assert_same(list(model.buffers()), list(plain.buffers()), tolerance)
    assert_same_gradients(model, plain, tolerance)
    return actual
