"""Tells the calls that another runtime would answer otherwise than eager, for the engine to run.

Those runtimes wrap an index round, or give zeros, where eager raises. Their activations lose NaN.
OpenVINO keeps integers in 32 bits, and does some of their arithmetic in float32.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from strop import _private

_LARGEST_EXACT = 2**24
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_ALONG = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add"}
_POSITIONS = {"argmax", "argmin", "nonzero", "searchsorted", "bucketize"}

Test = tuple[Callable[..., bool], tuple[Any, ...]]


def are_finite(tensors: Sequence[Tensor]) -> bool:
    """It may also say no if they add up past the largest number."""
    sums = [x.sum(dtype=torch.float32) for x in tensors if x.is_floating_point()]
    return all(map(math.isfinite, sums))  # All are queued before a device is waited for.


def _is_outside(values: Tensor, least: int, end: int) -> bool:
    return values.numel() > 0 and not least <= values.min().item() <= values.max().item() < end


def _strays(ids: Tensor, size: int, may_count_back: bool) -> bool:
    return _is_outside(ids, -size if may_count_back else 0, size)


def _has_zero(divisor: Any) -> bool:
    return not torch.as_tensor(divisor).all()


def _has_negative(*operands: Any) -> bool:
    return any((torch.as_tensor(x) < 0).any() for x in operands)


def _is_truncated(node: fx.Node) -> bool:
    """OpenVINO before 2026.5 rounds towards zero where it should round down."""
    if _name(node) != "floor_divide" and node.kwargs.get("rounding_mode") != "floor":
        return False
    import openvino

    return tuple(map(int, openvino.get_version().split(".")[:2])) < (2026, 5)


def _wraps(result: Tensor, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    wide = [x.long() if isinstance(x, Tensor) and x.dtype == result.dtype else x for x in args]
    exact = op(*wide, **(kwargs | ({"dtype": torch.int64} if "dtype" in kwargs else {})))
    return not torch.equal(exact, result)


def _name(node: fx.Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def _holds_integers(node: Any) -> bool:
    x = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(x, Tensor) and not (
        x.is_floating_point() or x.is_complex() or x.dtype == torch.bool
    )


def _is_position(node: fx.Node) -> bool:
    """Of a maximum or the like: it is in range, and costs the whole model to work out."""
    if _private.is_view(node):
        return _is_position(node.all_input_nodes[0])
    return _name(node) in _POSITIONS or (node.op == "call_function" and not _name(node))


def _lookups(node: fx.Node) -> Iterator[tuple[Any, int, bool]]:
    """The indices that it reads, each with its dimension and whether it may be negative."""
    name = _name(node)
    args: Any = node.args
    if name.lstrip("_") in ("embedding", "embedding_bag", "embedding_bag_forward_only"):
        yield args[1], 0, False
    elif name in _ALONG and args[0].meta["val"].dim() > 0:
        yield args[2], args[1], False
    elif name in ("index", "index_put") and all(x is None or _holds_integers(x) for x in args[1]):
        yield from ((x, dim, True) for dim, x in enumerate(args[1]) if x is not None)


class Screen:
    """Takes the arguments of a graph of ATen ops, and runs as much of it as its tests need."""

    def __init__(self, aten: fx.GraphModule, is_openvino: bool) -> None:
        self._graph = fx.Graph()
        inputs = aten.graph.find_nodes(op="placeholder")
        self._copies = {x: self._graph.placeholder(x.name) for x in inputs}
        self._sizes = {_private.expression_of(x.meta["val"]): x for x in inputs if _is_symbol(x)}
        found = []
        for node in aten.graph.nodes:
            tests = [*self._tests(node), *(self._openvino_tests(node) if is_openvino else ())]
            for test, args in tests:
                found.append(self._graph.call_function(test, fx.map_arg(args, self._copy)))
        self._graph.output(self._graph.call_function(any, (found,)))
        self.objects: Callable[..., bool] = fx.GraphModule(aten, self._graph).forward

    def _copy(self, wanted: fx.Node) -> fx.Node:
        if wanted.graph is self._graph:
            return wanted
        needed, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) not in needed and node not in self._copies:
                needed.add(node)
                pending += node.all_input_nodes
        for node in sorted(needed):
            self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
        return self._copies[wanted]

    def _size(self, node: Any, dim: int) -> Any:
        """Without computing the tensor, if that can be helped."""
        size = node.meta["val"].shape[dim]
        if isinstance(size, int):
            return size
        known = self._sizes.get(_private.expression_of(size))
        return known or self._graph.call_method("size", (self._copy(node), dim))

    def _tests(self, node: fx.Node) -> Iterator[Test]:
        for ids, dim, may_count_back in _lookups(node):
            if "embedding" in _name(node) or not _is_position(ids):
                yield _strays, (ids, self._size(node.args[0], dim), may_count_back)
        if _name(node) in _DIVISIONS and _holds_integers(node):
            yield _has_zero, (node.args[1],)

    def _openvino_tests(self, node: fx.Node) -> Iterator[Test]:
        example = node.meta.get("val")
        if isinstance(example, Tensor) and (example.dtype == torch.float64 or example.is_complex()):
            raise NotImplementedError(f"it would compute {example.dtype} in float32")
        if not _holds_integers(node) or _private.is_view(node) or _is_position(node):
            return
        yield _is_outside, (node, -_LARGEST_EXACT, _LARGEST_EXACT + 1)
        if _is_truncated(node):
            yield _has_negative, node.args[:2]
        if node.op == "call_function" and node.meta["val"].dtype != torch.int64:
            yield _wraps, (node, node.target, node.args, dict(node.kwargs))


def _is_symbol(node: fx.Node) -> bool:
    return isinstance(node.meta["val"], torch.SymInt)
