"""The ops that stand for dropout in a call with gradients.

Torch's dropout keeps its mask, and its attention with dropout falls apart on CPUs. These take one
seed from torch's generator, and the backward program makes the same mask from it again.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strop import _private
from strop._compiler import recurrent
from strop._native import native

aten, ops = torch.ops.aten, torch.ops.strop

_REAL = (torch.float32, torch.bfloat16, torch.float16)
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor seed, "
    "float dropout_p, bool is_causal, float? scale"
)
_library = torch.library.Library("strop", "FRAGMENT")
_library.define("seed() -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_library.define(
    "dropout_factors(Tensor seed, SymInt[] size, float rate, ScalarType? dtype=None) -> Tensor"
)
_library.define(f"attention({_OPERANDS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"attention_backward(Tensor grad_out, Tensor out, Tensor shifts, Tensor factors, {_OPERANDS})"
    " -> (Tensor, Tensor, Tensor)"
)


@torch.library.impl(_library, "seed", "CompositeExplicitAutograd")
def _seed() -> Tensor:
    return torch.scalar_tensor(native.draw_seed(), dtype=torch.int64, device="cpu")


@torch.library.register_fake("strop::seed", lib=_library)
def _fake_seed() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


@torch.library.register_fake("strop::dropout_factors", lib=_library)
def _room_for_factors(
    seed: Tensor, size: list[int], rate: float, dtype: torch.dtype | None = None
) -> Tensor:
    return seed.new_empty(size, dtype=dtype or torch.float32)


@torch.library.impl(_library, "dropout_factors", "CPU")
def _factors(
    seed: Tensor, size: list[int], rate: float, dtype: torch.dtype | None = None
) -> Tensor:
    factors: Tensor = _room_for_factors(seed, size, rate)
    native.fill_dropout_factors(factors, int(seed), rate)
    return factors.to(dtype or torch.float32)


@torch.library.register_fake("strop::attention", lib=_library)
def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = query.shape[:3]
    statistics = (query.new_empty(rows, dtype=torch.float32) for _ in range(2))
    return query.new_empty(*rows, value.shape[3]), *statistics


@torch.library.register_fake("strop::attention_backward", lib=_library)
def _fake_attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[4:7])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *ops.attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


torch.library.register_autograd("strop::attention", _backward, setup_context=_save, lib=_library)


def _is_ours(x: Tensor) -> bool:
    return x.dtype in _REAL and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _dropout(x: Tensor, rate: float, train: bool | None) -> Any:
    if train is False or not 0 < rate <= 1 or not _is_ours(x):
        return NotImplemented
    return x * ops.dropout_factors(ops.seed(), x.shape, rate, x.dtype)


def _written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor]:
    """What the op computes, in a form that torch can differentiate any number of times."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    if is_causal:
        mask = scores.new_full(scores.shape[2:], -math.inf).triu(1)
    if mask is not None:
        scores = (scores + mask).to(v.dtype)
    is_masked = (scores == -math.inf).all(3, keepdim=True)
    weights = scores.masked_fill(is_masked, 0).softmax(3).masked_fill(is_masked, 0)
    return (weights * ops.dropout_factors(seed, scores.shape, rate, v.dtype) @ v,)


def _attention_by(attend: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Any]:
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        mask = attn_mask
        fits = (
            0 < dropout_p <= 1
            and all(_is_ours(x) and x.dim() == 4 and x.dtype == q.dtype for x in (q, k, v))
            and k.shape[:3] == v.shape[:3]
            and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
            and (q.shape[1] % k.shape[1] == 0 if enable_gqa else q.shape[1] == k.shape[1])
        )
        if fits and mask is not None:
            scores = (*q.shape[:3], k.shape[2])
            fits = (
                (mask.dtype == torch.bool or _is_ours(mask))
                and not (mask.requires_grad or is_causal or mask.dim() > 4)
                and torch.broadcast_shapes(mask.shape, scores) == scores
            )
        if not fits:
            return NotImplemented
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, q.new_zeros(()), -math.inf)
        return attend(q, k, v, mask, ops.seed(), dropout_p, is_causal, scale)[0]

    return attention


def _replaced(attend: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return _private.traced_as(
        {
            aten.dropout.default: _dropout,
            aten.scaled_dot_product_attention.default: _attention_by(attend),
        }
    )


def tracing_dropout() -> contextlib.AbstractContextManager[None]:
    return _replaced(ops.attention)


@contextlib.contextmanager
def dropout_in_torch() -> Any:
    """Makes eager code draw the masks that the engine would."""
    with _replaced(_written_out), recurrent.as_in_eager(), _private.enable_python_dispatcher():
        yield


def has_dropout(graph: torch.fx.Graph) -> bool:
    return any(node.target is ops.seed.default for node in graph.nodes)
