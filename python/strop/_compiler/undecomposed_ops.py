"""Keeps ops whole that tracing would take apart."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strop import _private
from strop._native import native

aten = torch.ops.aten

NO_RECURRENCE = "the engine has no recurrent layer with dropout, gradients or autocast"

_RESIZES = {
    "upsample_nearest1d": 1,
    "upsample_nearest2d": 2,
    "_upsample_nearest_exact1d": 1,
    "_upsample_nearest_exact2d": 2,
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
}


@torch.library.custom_op("strop::recurrent", mutates_args=())
def _recurrent(
    x: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """An LSTM if there are two states, and otherwise a GRU, whose third result is empty."""
    settings = (parameters, has_biases, layers, 0.0, False, bidirectional, batch_first)
    if len(states) == 2:
        out, hidden, memory = torch.lstm(x, states, *settings)
    else:
        (out, hidden), memory = torch.gru(x, states[0], *settings), x.new_empty(0)
    time = int(batch_first)
    return out.transpose(0, time).contiguous().transpose(0, time), hidden, memory


@_recurrent.register_fake
def _(
    x: Tensor,
    states: list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    time = int(batch_first)
    out = x.new_empty(x.shape[time], x.shape[1 - time], states[0].shape[2] * (1 + bidirectional))
    memory = x.new_empty(states[1].shape if len(states) == 2 else (0,))
    return out.transpose(0, time), x.new_empty(states[0].shape), memory


def _whole_recurrent(
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else list(state)
    needs_gradients = torch.is_grad_enabled() and any(
        t.requires_grad for t in (x, *states, *parameters)
    )
    if (training and dropout > 0) or needs_gradients or torch.is_autocast_enabled(x.device.type):
        if (hook := native.current_hook()) is not None:  # Dynamo keeps the error to itself.
            hook.note_refusal(NO_RECURRENCE)
        raise NotImplementedError(NO_RECURRENCE)
    results = _recurrent(
        x, states, list(parameters), has_biases, layers, bidirectional, batch_first
    )
    return tuple(results[: 1 + len(states)])


def _whole_resize(op: Callable[..., Tensor], sides: int) -> Callable[..., Tensor]:
    def resize(x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
        *options, factors = rest
        if sizes is None:
            sizes = [torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
        return op(x, sizes, *options, *(factors or [None] * sides))

    return resize


def _resize_rules() -> dict[Any, Any]:
    ops = {getattr(aten, name): sides for name, sides in _RESIZES.items()}
    return {op.vec: _whole_resize(op.default, sides) for op, sides in ops.items()}


def _resize_gradient_shape(grad: Tensor, _sizes: Any, input_sizes: Any, *_: Any) -> Tensor:
    return grad.new_empty(input_sizes)


for _name in _RESIZES:
    _private.add_shape_rule(getattr(aten, f"{_name}_backward").default, _resize_gradient_shape)


_RECURRENT_RULES: dict[Any, Any] = {
    aten.lstm.input: _whole_recurrent,
    aten.gru.input: _whole_recurrent,
}


def export_table() -> dict[Any, Any]:
    """The same rules, as `torch.export` takes them."""
    return _resize_rules() | _RECURRENT_RULES


def whole_resizes() -> contextlib.AbstractContextManager[None]:
    """Torch's decompositions of resizing are many gathers, each as large as the result."""
    whole = {getattr(aten, name).default: None for name in _RESIZES}
    return _private.traced_as(whole | _resize_rules())


def whole_recurrent_layers() -> contextlib.AbstractContextManager[None]:
    """Torch's decompositions unroll the sequence, which takes a capture for each length."""
    return _private.traced_as(_RECURRENT_RULES)


def _autocast_encoder_layer(*args: Any) -> Sequence[Any]:
    if not (args[0].is_cpu and torch.is_autocast_enabled("cpu")):
        return args
    dtype, kept = torch.get_autocast_dtype("cpu"), (*range(10, 14), 18)  # The norms' and the mask.
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype == torch.float32 and i not in kept else x
        for i, x in enumerate(args)
    ]


def autocast_encoder_layers() -> contextlib.AbstractContextManager[None]:
    """In eager, autocast reaches the products inside torch's fused layer. Tracing misses that."""
    return _private.with_arguments(
        aten._transformer_encoder_layer_fwd.default, _autocast_encoder_layer
    )
