"""The ops that stand for LSTMs and GRUs, whose decompositions take a capture for each length.

Plain inference keeps a whole stack as one op. With gradients, dropout or autocast, only the loop
over the steps is an op, one for each layer and direction. The products that cover all steps at once
are traced as any others are, so autograd and the passes deal with them.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from strop import _private
from strop._native import native

aten, ops = torch.ops.aten, torch.ops.strop

_REFUSAL = "with gradients, dropout or autocast, the engine has no recurrent layer "
_PROJECTS = _REFUSAL + "that has projections"
_IS_FOREIGN = _REFUSAL + "for this device or mixture of types"
REFUSALS = (_PROJECTS, _IS_FOREIGN)
IS_PACKED = "the engine has no recurrent layer for packed sequences"

_REAL = {torch.float32, torch.bfloat16, torch.float16}
_RECORDED = 5  # As in kernels/recurrent.h.

_library = torch.library.Library("strop", "FRAGMENT")
_library.define(
    "recur(Tensor driven, Tensor weights, Tensor? bias, Tensor hidden, Tensor? memory, "
    "bool reverse, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_library.define(
    "recur_backward(Tensor out, Tensor hidden, Tensor? memory, Tensor record, Tensor weights, "
    "bool reverse, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)"
)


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


@torch.library.register_fake("strop::recur", lib=_library)
def _fake_recur(
    driven: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
    reverse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The hidden state after each step, the last one, and the last memory; and for gradients, the
    hidden state before each step, and a record of the gates."""
    steps, batch, width = *driven.shape[:2], weights.shape[1]
    return (
        driven.new_empty(steps, batch, width, dtype=dtype),
        *(driven.new_empty(batch, width, dtype=dtype) for _ in range(2)),
        driven.new_empty(steps, batch, width),
        driven.new_empty(steps, batch, _RECORDED * width, dtype=torch.float32),
    )


@torch.library.register_fake("strop::recur_backward", lib=_library)
def _fake_recur_backward(
    out: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    record: Tensor,
    weights: Tensor,
    reverse: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The gradients of the inputs' share of the gates, of the state's, and of the first states."""
    gates = (out.new_empty(*out.shape[:2], weights.shape[0], dtype=dtype) for _ in range(2))
    return *gates, *(hidden.new_empty(hidden.shape, dtype=torch.float32) for _ in range(2))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, weights, _, _, memory, ctx.reverse, _ = inputs
    ctx.is_lstm = memory is not None
    ctx.save_for_backward(weights, *output[3:])
    ctx.mark_non_differentiable(*output[3:])


def _backward(
    ctx: Any, out: Tensor, hidden: Tensor, memory: Tensor, *_: Tensor
) -> tuple[Tensor | None, ...]:
    weights, before, record = ctx.saved_tensors
    driven, shares, *states = ops.recur_backward(
        out, hidden, memory if ctx.is_lstm else None, record, weights, ctx.reverse, before.dtype
    )
    rows = (driven if ctx.is_lstm else shares).flatten(0, 1)
    gradients = [driven, rows.t().mm(before.flatten(0, 1)), rows.sum(0), *states, None, None]
    return tuple(x if ctx.needs_input_grad[i] else None for i, x in enumerate(gradients))


torch.library.register_autograd("strop::recur", _backward, setup_context=_save, lib=_library)


def _refuse(reason: str) -> NoReturn:
    if (hook := native.current_hook()) is not None:  # Dynamo keeps the error to itself.
        hook.note_refusal(reason)
    raise NotImplementedError(reason)


def _result_type(x: Tensor, states: Sequence[Tensor]) -> torch.dtype:
    """Under autocast, oneDNN's LSTM converts everything. Torch's own cells only multiply in the
    narrow type, and then promote."""
    if not torch.is_autocast_enabled("cpu"):
        return x.dtype
    narrow, onednn = torch.get_autocast_dtype("cpu"), torch.backends.mkldnn
    is_fused = len(states) == 2 and onednn.is_available() and onednn.enabled
    if is_fused and x.dtype != torch.float32:
        is_fused = x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return narrow if is_fused else torch.promote_types(narrow, states[-1].dtype)


def _layer_on_engine(
    dtype: torch.dtype, x: Tensor, states: list[Tensor], parameters: Sequence[Tensor]
) -> Sequence[Tensor]:
    rows, sides = x.flatten(0, 1), []
    each = len(parameters) // states[0].shape[0]
    for side in range(len(parameters) // each):
        from_input, from_state, *biases = parameters[side * each : (side + 1) * each]
        input_bias, state_bias = biases or (None, None)
        driven = torch.nn.functional.linear(rows, from_input, input_bias)
        driven = driven.view(*x.shape[:2], from_input.shape[0])
        hidden, memory = states[0][side], states[1][side] if len(states) == 2 else None
        sides.append(ops.recur(driven, from_state, state_bias, hidden, memory, side == 1, dtype))
    outs, *finals = list(zip(*sides, strict=True))[: 1 + len(states)]
    return [outs[0] if len(outs) == 1 else torch.cat(outs, 2), *map(torch.stack, finals)]


def _layer_by_layer(
    run: Callable[[Tensor, list[Tensor], Sequence[Tensor]], Sequence[Tensor]],
    x: Tensor,
    states: list[Tensor],
    parameters: Sequence[Tensor],
    layers: int,
    rate: float,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """`run` takes one layer's input, with the steps first, and its states and parameters."""
    x = x.transpose(0, 1) if batch_first else x
    each, sides, finals = len(parameters) // layers, states[0].shape[0] // layers, []
    for i in range(layers):
        x, *last = run(
            torch.dropout(x, rate, True) if i and rate else x,
            [state[i * sides : (i + 1) * sides] for state in states],
            parameters[i * each : (i + 1) * each],
        )
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _traced(
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else list(state)
    tensors, rate = (x, *states, *parameters), rate if training else 0.0
    needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    casts = torch.is_autocast_enabled(x.device.type)
    if not (rate or needs_gradients or casts):
        results = _recurrent(
            x, states, list(parameters), has_biases, layers, bidirectional, batch_first
        )
        return tuple(results[: 1 + len(states)])
    count = layers * (1 + bidirectional)
    if len(parameters) != count * (4 if has_biases else 2):
        _refuse(_PROJECTS)
    if not all(t.is_cpu and t.dtype in (_REAL if casts else _REAL & {x.dtype}) for t in tensors):
        _refuse(_IS_FOREIGN)
    if x.dim() != 3 or any(t.dim() != 3 or t.shape[0] != count for t in states):
        raise RuntimeError(f"expected a batch of sequences, and states for {count} cells")
    run = functools.partial(_layer_on_engine, _result_type(x, states))
    return _layer_by_layer(run, x, states, parameters, layers, rate, batch_first)


def _with_dropout(op: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """Torch's decompositions leave out the dropout between layers."""

    def stack(
        x: Tensor,
        state: Tensor,
        parameters: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        rate: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> Any:
        def run(x: Tensor, states: list[Tensor], own: Sequence[Tensor]) -> Sequence[Tensor]:
            return op(x, states[0], own, has_biases, 1, 0.0, True, bidirectional, False)

        if not (training and rate):
            return NotImplemented
        return _layer_by_layer(run, x, [state], parameters, layers, rate, batch_first)

    return stack


RULES: dict[Any, Any] = {aten.lstm.input: _traced, aten.gru.input: _traced}
_UNGATED = (aten.rnn_tanh.input, aten.rnn_relu.input)


def whole_recurrent_layers() -> contextlib.AbstractContextManager[None]:
    return _private.traced_as(RULES | {op: _with_dropout(op) for op in _UNGATED})


def as_in_eager() -> contextlib.AbstractContextManager[None]:
    """For eager code under Python's dispatcher, which would take the decompositions."""
    return _private.traced_as(dict.fromkeys([*RULES, *_UNGATED]))
