"""Tensors, real and traced."""

import copy
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._library.fake_impl import allocate_size
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only


def tracks_tangents() -> bool:
    """Forward-mode derivatives ignore `no_grad`, and Dynamo has no guard for them."""
    return forward_ad._current_level >= 0


def snapshot(tree: Any) -> Any:
    """A deep copy, of key-value caches too, that a model can change without harm."""
    with torch.inference_mode(False):
        return copy.deepcopy(copy_tensors(tree))


def copy_tensors(tree: Any, with_gradients: bool = False) -> Any:
    """Copies that Dynamo cannot tell from the originals: with their strides, and as many."""
    copies: dict[int, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x.layout != torch.strided or x.is_nested or x.numel() == 0:
            return x.detach().clone()
        extent = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        return (
            x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride()).detach()
        )

    return tree_map_only(
        Tensor,
        lambda x: copies.setdefault(
            id(x), copy_of(x).requires_grad_(with_gradients and x.requires_grad)
        ),
        tree,
    )


def data_dependent_size() -> Any:
    """For a fake op. The public way makes Dynamo break its graph unless it is told otherwise."""
    return allocate_size(torch.library.get_ctx()._shape_env)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_view(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def storage_identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def shares_memory(tensor: Tensor) -> bool:
    """Whether another tensor holds its storage, beside it and the storage's Python object."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def expression_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    return number.node.expr


def example_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> float | None:
    hint: Any = number.node.hint
    return hint if isinstance(hint, int | float) else None


def is_copy_on_write(tensor: Tensor) -> bool:
    check: Any = torch._C._is_cow_tensor  # type: ignore[attr-defined]
    return tensor.layout == torch.strided and bool(check(tensor))
