"""Describes Dynamo's variables, so that what two layers were given can be compared."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.variables.lists import ListVariable, SizeVariable, TupleVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from strop._private.layers.twins import require
from strop._private.missing_guards import is_lazy

Variable = Any
SEQUENCES: Any = (TupleVariable, ListVariable, SizeVariable)


class _Size:
    """It is compared as it is at the time, since tracing goes on learning that sizes are equal."""

    def __init__(self, number: Any) -> None:
        self._number = number

    def _now(self) -> Any:
        return self._number.node.expr if isinstance(self._number, torch.SymInt) else self._number

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Size) and bool(self._now() == other._now())

    def __hash__(self) -> int:
        return 0


def layout_of(x: Tensor) -> tuple[Any, ...]:
    """Comparing two of these adds no guard."""
    require(x.layout == torch.strided and not x.is_nested, "a tensor is not dense")
    numbers = tuple(map(_Size, (*x.shape, *x.stride(), x.storage_offset())))
    return numbers, x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg()


def node_of(variable: Variable) -> fx.Node:
    node: fx.Node = variable.as_proxy().node
    return node


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def items_of(variable: Variable) -> list[Variable]:
    """Of a list, a tuple or a dictionary; nothing, of anything else."""
    items = vars(variable).get("items")
    return list(items.values()) if isinstance(items, dict) else items if type(items) is list else []


class Operands:
    """`key` is equal for operands that differ only in which tensors and objects they are."""

    def __init__(self, given: Iterable[Variable], names: Iterable[Any] = ()) -> None:
        self.tensors: list[Variable] = []
        self.objects: list[Variable] = []
        self._others: list[Variable] = []  # Keeps their addresses in use.
        self.key = (tuple(names), tuple(map(self._describe, given)))

    def _describe(self, variable: Variable) -> Any:
        if (
            is_lazy(variable)
            and variable.source
            and variable.peek_type() in (int, float, str, bool)
        ):
            return variable.source.name
        variable = variable.realize()
        kind = type(variable)
        if kind is variables.TensorVariable:
            self.tensors.append(variable)
            nodes = list(map(node_of, self.tensors))
            example = nodes[-1].meta["example_value"]
            return nodes.index(nodes[-1]), variable.class_type, layout_of(example)
        if kind is SymNodeVariable:
            return kind, _Size(variable.sym_num) if type(variable.sym_num) is torch.SymInt else id(
                variable
            )
        if issubclass(kind, variables.ConstantVariable):
            return type(variable.value), repr(variable.value)
        if kind in SEQUENCES:
            return kind, tuple(map(self._describe, variable.items))
        if kind is variables.ConstDictVariable:
            pairs = variable.items.items()
            return kind, tuple((self._describe(k.vt), self._describe(v)) for k, v in pairs)
        if issubclass(kind, variables.UserDefinedObjectVariable):
            self.objects.append(variable)
            return kind, variable.value_type, self.objects.index(variable)
        self._others.append(variable)
        return id(variable)
