"""Keeps ops whole that tracing would take apart."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strop import _private
from strop._compiler import recurrent

aten = torch.ops.aten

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


def export_table() -> dict[Any, Any]:
    """The same rules, as `torch.export` takes them."""
    return _resize_rules() | recurrent.RULES


def whole_resizes() -> contextlib.AbstractContextManager[None]:
    """Torch's decompositions of resizing are many gathers, each as large as the result."""
    whole = {getattr(aten, name).default: None for name in _RESIZES}
    return _private.traced_as(whole | _resize_rules())


@torch.library.custom_op("strop::embedding_sparse_backward", mutates_args=())
def _sparse_rows(
    grad: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    """Stands for ATen's op of this name while tracing, which cannot keep that one whole."""
    op = aten.embedding_sparse_backward.default
    rows: Tensor = op(grad, indices, num_weights, padding_idx, scale_grad_by_freq)
    return rows


@_sparse_rows.register_fake
def _no_rows(grad: Tensor, _indices: Tensor, rows: int, *_: Any) -> Tensor:
    return torch.empty(
        (rows, grad.shape[-1]), dtype=grad.dtype, layout=torch.sparse_coo, device=grad.device
    )


def _no_bag_rows(grad: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    rows: Tensor = _no_rows(grad, indices, rest[3])
    return rows


def whole_sparse_gradients() -> contextlib.AbstractContextManager[None]:
    """Taken apart, they have a size that depends on how many of the ids are padding."""
    return _private.traced_as(
        {
            aten.embedding_sparse_backward.default: _sparse_rows,
            aten._embedding_bag_sparse_backward.default: _no_bag_rows,
        }
    )


def restore_sparse_gradients(graph: torch.fx.Graph) -> None:
    """ATen's own op runs without Python."""
    stand_in = torch.ops.strop.embedding_sparse_backward.default
    for node in graph.nodes:
        if node.target is stand_in:
            node.target = aten.embedding_sparse_backward.default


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
