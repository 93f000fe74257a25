"""Tensors, real and traced."""

import contextlib
import copy
from collections.abc import MutableMapping, MutableSequence
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._C import _dispatch_keys
from torch._library.fake_impl import allocate_size
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map

dispatch_keys: Any = _dispatch_keys


def tracks_tangents() -> bool:
    """Forward-mode derivatives ignore `no_grad`, and Dynamo has no guard for them."""
    return forward_ad._current_level >= 0


def snapshot(tree: Any) -> Any:
    """A deep copy, of key-value caches too, that a model can change without harm."""
    with torch.inference_mode(False):
        return copy.deepcopy(copy_tensors(tree))


def _copy_of(x: Tensor) -> Tensor:
    if x.layout != torch.strided or x.is_nested or x.numel() == 0:
        return x.detach().clone()
    extent = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride()).detach()


def _attributes(value: Any) -> dict[str, Any]:
    slots = (
        (name, slot)
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and hasattr(value, name)
    )
    return {name: slot.__get__(value) for name, slot in slots} | getattr(value, "__dict__", {})


def _shallow_copy(value: Any) -> Any:
    """Or the value itself, if it is code, owns a resource, or has nothing that could change."""
    is_container = isinstance(value, MutableMapping | MutableSequence | set | SimpleNamespace)
    if callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__del__"):
        return value
    if is_container or hasattr(type(value), "__array_interface__") or _attributes(value):
        with contextlib.suppress(Exception):
            return copy.copy(value)
    return value


def copy_tensors(tree: Any, with_gradients: bool = False) -> Any:
    """Copies that Dynamo cannot tell from the originals: with their strides, and as many.

    The containers and objects around them are copied too, since a model may write to those.
    """
    copies: dict[int, tuple[Any, Any]] = {}  # The original keeps its address from being reused.

    def copied(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)][1]
        if isinstance(x, Tensor):
            copies[id(x)] = x, _copy_of(x).requires_grad_(with_gradients and x.requires_grad)
            return copies[id(x)][1]
        if isinstance(x, MappingProxyType):
            return MappingProxyType(tree_map(copied, dict(x)))
        new = _shallow_copy(x)
        copies[id(x)] = x, new
        if new is not x:
            for name, attribute in _attributes(new).items():
                with contextlib.suppress(AttributeError):  # A property has the same name.
                    object.__setattr__(new, name, tree_map(copied, attribute))
            if isinstance(x, dict | list):
                for key, item in list(x.items() if isinstance(x, dict) else enumerate(x)):
                    new[key] = tree_map(copied, item)
        return new

    return tree_map(copied, tree)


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
    check: Any = torch._C._is_cow_tensor  # type: ignore[attr-defined,unused-ignore]
    return tensor.layout == torch.strided and bool(check(tensor))


def before_idle_casts(node: fx.Node) -> fx.Node:
    """In a graph of Dynamo's, skips each `to` that gives the very tensor that it got."""
    while node.op == "call_method" and node.target == "to":
        operand: Any = node.args[0]
        if operand.meta.get("example_value") is not node.meta["example_value"]:
            break
        node = operand
    return node
