"""Clipping and stepping with sparse gradients, for which torch has only some of the ops."""

import functools
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn, optim

from strop import _private

_DENSE_ONLY = (
    *(optim.ASGD, optim.Adadelta, optim.Adafactor, optim.Adam, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)


def sparse_tables(root: nn.Module) -> list[nn.Parameter]:
    tables = (m for m in root.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return [p for table in tables if table.sparse for p in table.parameters(recurse=False)]


def _norm_with_sparse(tensors: list[Tensor], order: float) -> Tensor | None:
    if not any(x.is_sparse for x in tensors):
        return None

    def elements(x: Tensor) -> Tensor:
        values = x.detach().coalesce().values().flatten()
        # One of the zeros that it leaves out does for all, in a norm of any order.
        return values if values.numel() == x.numel() else nn.functional.pad(values, (0, 1))

    return nn.utils.get_total_norm([elements(x) if x.is_sparse else x for x in tensors], order)


@functools.cache
def accept_sparse_gradients() -> None:
    """From now on, `clip_grad_norm_` takes them."""
    _private.intercept_total_norm(torch.compiler.disable(_norm_with_sparse))


def clip_values(parameters: Iterable[Tensor], limit: float) -> None:
    """`clip_grad_value_`, for sparse gradients too."""
    dense = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.detach().coalesce()
            parameter.grad.values().clamp_(-limit, limit)
        elif parameter.grad is not None:
            dense.append(parameter)
    if dense:
        nn.utils.clip_grad_value_(dense, limit)


def _takes_sparse(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    if isinstance(optimizer, optim.SGD | optim.Adagrad):
        return not (group.get("weight_decay") or group.get("fused"))
    return not isinstance(optimizer, _DENSE_ONLY)


def densify_for(optimizer: optim.Optimizer, ids: Container[int]) -> None:
    """Makes these parameters' gradients dense, if the optimizer would refuse sparse ones."""
    for group in optimizer.param_groups:
        for p in () if _takes_sparse(optimizer, group) else group["params"]:
            if id(p) in ids and p.grad is not None and p.grad.is_sparse:
                p.grad = p.grad.to_dense()
