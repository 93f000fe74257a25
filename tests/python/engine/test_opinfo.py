"""Torch's own sample inputs, for every op that has a rule and the composites that reach them."""

import itertools
import re
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

import direct
from breadth import has_turn
from oracle import assert_same, cast, distance, weighted_sum
from strop._native import native

RULES = set(native.native_ops())
COMPOSITES = """
    to float long int bool short char byte contiguous reshape flatten chunk narrow movedim matmul
    einsum square softmax log_softmax isfinite true_divide tile hstack outer __getitem__ __rsub__
    __rdiv__ __rpow__ linalg.vector_norm take_along_dim repeat_interleave linear conv1d conv2d
    conv_transpose1d conv_transpose2d batch_norm instance_norm group_norm layer_norm rms_norm
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d interpolate
    pad embedding_bag scaled_dot_product_attention prelu relu6 selu logsigmoid normalize softsign
    cosine_similarity conv3d conv_transpose3d adaptive_avg_pool3d
"""
UNDEFINED = {"empty", "empty_like", "new_empty", "new_empty_strided"}  # Their values are.
# Its samples write to part of an input's memory, which leaves the whole graph to torch. Swin's
# gradient has the case that the engine takes.
REFUSED = {"as_strided_scatter"}
# In float32, every sample of these has an argument, a type or a result that stays with torch.
LEFT_TO_TORCH = re.compile(
    "round-decimals|.*with_dtype|to-|_native_batch_norm"
    "|nn.functional.(unfold|max_pool1d|interpolate-inter-area)"
)
MOST_SAMPLES = {torch.float32: 40, torch.bfloat16: 8, torch.float16: 4}  # And 8 for integers.
HALVES = (torch.bfloat16, torch.float16)
OPS = [
    op
    for op in op_db
    if op.name.removeprefix("nn.functional.")
    in (RULES | set(COMPOSITES.split())) - UNDEFINED - REFUSED
    and op.variant_test_name not in {"partial_views", "trilinear", "circular"}
]
# Integers and booleans have kernels for moving, comparing, reducing and most arithmetic. In those
# types, every sample of these stays with torch.
LEFT_FOR_INTEGERS = re.compile(
    "(addmm|addmv|baddbmm|dot|bmm|mv|mm|matmul|ceil|floor|round|trunc|pow|__rpow__|sgn|isinf)-"
    "|(sign|sort)--torch.bool"
    "|nn.functional.(linear|conv|avg_pool|max_pool|threshold|interpolate-bi)"
)


# An op takes one type of each of these pairs.
TURNS = {torch.uint8: 0, torch.bool: 1, torch.bfloat16: 0, torch.float16: 1}


def cases(*dtypes):
    return pytest.mark.parametrize(
        ("op", "dtype"),
        [
            pytest.param(op, dtype, id=f"{op.name}-{op.variant_test_name}-{dtype}")
            for i, op in enumerate(OPS)
            for dtype in dtypes
            if dtype in op.supported_dtypes("cpu")
            and (dtype not in TURNS or has_turn(i + TURNS[dtype]))
        ],
    )


def as_function(op, sample, dtypes=None):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    if dtypes:
        leaves = [dtypes.get(x, x) if isinstance(x, torch.dtype) else x for x in leaves]

    def function(*tensors):
        given = iter(tensors)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if op.name == "as_strided":  # An offset into an input is left to torch.
            filled[0] = filled[0].clone()
        args, kwargs = tree_unflatten(filled, structure)
        results = [
            leaf for leaf in tree_flatten(op.op(*args, **kwargs))[0] if torch.is_tensor(leaf)
        ]
        return results[:1] if op.name.startswith("native_") else results  # The rest serve backward.

    return function, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def samples_of(op, dtype):
    samples = list(op.sample_inputs("cpu", dtype))
    return samples[:: len(samples) // MOST_SAMPLES.get(dtype, 8) + 1]


def traced_samples(op, dtype):
    warnings.simplefilter("ignore")
    for sample in samples_of(op, dtype):
        function, inputs = as_function(op, sample)
        if sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm"):
            continue  # Random, or changes its input.
        try:
            graph = direct.trace(function, inputs)
        except Exception:
            continue  # Torch cannot trace it, so Strop never sees it.
        if direct.mutates(graph):
            continue  # AOTAutograd keeps such writes outside the graph.
        yield sample, function, inputs, graph


def has_native_samples(op, dtype):
    name = f"{op.name}-{op.variant_test_name}-{dtype}"
    if dtype != torch.float32 and LEFT_FOR_INTEGERS.match(name):
        return False
    return not LEFT_TO_TORCH.match(name)


@cases(torch.float32, torch.int64, torch.uint8, torch.bool)
def test_matches_eager(op, dtype):
    compared = native_runs = 0
    for sample, function, inputs, graph in traced_samples(op, dtype):
        try:
            results, left = direct.run(graph, inputs)
            assert_same(results, function(*inputs), tolerance=2e-5)
        except Exception as error:
            raise AssertionError(f"{sample.summary()}\n{graph.code}\n{error}") from error
        compared += 1
        native_runs += not left
    assert compared > 0
    assert native_runs > 0 or not has_native_samples(op, dtype)


def assert_as_near(results, eager, exact):
    """One op leaves little to chance, but a near tie may round either way: hence a last place."""
    for got, near, want in zip(results, eager, exact, strict=True):
        assert (got.dtype, got.shape) == (near.dtype, near.shape)
        if got.dtype not in HALVES:
            assert_same(got, near, tolerance=2e-5)
        elif not torch.equal(got.nan_to_num(7), near.nan_to_num(7)):
            is_finite = near.isfinite() & want.to(got.dtype).isfinite()
            agrees = (
                got.nan_to_num(7) == each.nan_to_num(7) for each in (near, want.to(got.dtype))
            )
            assert (is_finite | next(agrees) | next(agrees)).all()
            got, near, want = (x[is_finite] for x in (got, near, want.double()))
            last_place = torch.finfo(got.dtype).eps * max(want.abs().tolist(), default=0) + 1e-6
            assert distance([got], [want]) <= distance([near], [want]) + last_place


@cases(*HALVES)
def test_half_precision_is_as_near_as_eager_and_as_native_as_float32(op, dtype):
    """`pytest -rP` shows which samples ran natively."""
    for sample, function, inputs, graph in traced_samples(op, dtype):
        try:
            results, left = direct.run(graph, inputs)
            print(f"left to torch: {left}" if left else "native", sample.summary())
            # With no tensor to widen, it is the argument that says the type.
            exactly = function if inputs else as_function(op, sample, {dtype: torch.float64})[0]
            assert_as_near(results, function(*inputs), exactly(*cast(inputs, torch.float64)))
            if left and op.name != "histc":  # Eager counts in half precision too.
                wide = [x.float() if x.dtype == dtype else x for x in inputs]
                assert direct.run(direct.trace(function, wide), wide)[1], left
        except Exception as error:
            raise AssertionError(f"{sample.summary()}\n{graph.code}\n{error}") from error


DIFFERENTIATED = """
    conv1d conv2d batch_norm instance_norm group_norm layer_norm max_pool2d avg_pool2d
    adaptive_avg_pool2d interpolate embedding embedding_bag scaled_dot_product_attention softmax
    log_softmax cross_entropy nll_loss mse_loss gelu silu mish elu softplus hardswish hardtanh
    leaky_relu relu sigmoid tanh gather index_select select slice
"""


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, id=f"{op.name}-{op.variant_test_name}")
        for op in op_db
        if op.name.removeprefix("nn.functional.") in DIFFERENTIATED.split()
        and op.variant_test_name not in {"trilinear", "inter-area", "with_dtype", "without_cudnn"}
    ],
)
@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *HALVES],
    ids=str,
)
@torch.enable_grad()
def test_gradients_match_eager(op, dtype):
    warnings.simplefilter("ignore")
    native_runs = 0
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
    for sample in samples[:: len(samples) // (12 if dtype == torch.float32 else 5) + 1]:
        if any(map(sample.kwargs.get, ("dropout_p", "max_norm", "sparse"))):
            continue
        function, inputs = as_function(op, sample)
        varied = [x.requires_grad for x in inputs]

        def gradients(*tensors, function=function, varied=varied):
            given = [x.clone().requires_grad_(v) for x, v in zip(tensors, varied, strict=True)]
            leaves = list(itertools.compress(given, varied))
            found = torch.autograd.grad(weighted_sum(function(*given)), leaves, allow_unused=True)
            return [each for each in found if each is not None]

        inputs = [x.detach() for x in inputs]
        graph = direct.trace_gradients(gradients, inputs)
        try:
            results, left = direct.run(graph, inputs)
            # Where a gradient is truly zero, eager's in float32 is its own rounding.
            exact = gradients(*cast(inputs, torch.float64))
            if dtype == torch.float32:
                assert_same(results, cast(exact, dtype), tolerance=1e-4, least=1e-1)
            else:
                assert_as_near(results, gradients(*inputs), exact)
        except Exception as error:
            raise AssertionError(f"{sample.summary()}\n{graph.code}\n{error}") from error
        native_runs += not left
    assert native_runs > 0
