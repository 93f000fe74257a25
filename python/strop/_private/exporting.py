"""What `torch.export` keeps to itself."""

import contextlib
import functools
import keyword
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch._export import utils as export_utils
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import SUPPORTED_NODES, MappingKey, register_pytree_node
from torch.utils._sympy.printers import PythonPrinter

from strop._private import compatibility

_shape_config: Any = shape_config


TRACED_TENSORS = (FakeTensor, FunctionalTensor)


def sizes_down_to_one(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Otherwise a trace assumes, without a guard, that no symbolic size is 0 or 1."""
    patch: contextlib.AbstractContextManager[Any] = _shape_config.patch(
        backed_size_oblivious=enabled
    )
    return patch


def assume(condition: Any) -> None:
    """Tells a trace something about its sizes. In eager, it checks it."""
    torch._check(condition)


def tracing_quietly() -> contextlib.AbstractContextManager[Any]:
    """Torch logs a traceback for each op that fails in a trace, even one that was only a try."""
    return mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


def list_composite_ops() -> None:
    """Torch makes this list once. Made while some ops are patched, it would break later exports."""
    export_utils._collect_all_valid_cia_ops()


def composite_decompositions() -> dict[Any, Any]:
    """Those that AOTAutograd applies, and no more, so that both routes give one set of ops."""
    table: dict[Any, Any] = {
        op: export_utils._get_decomp_for_cia(op)
        for op in export_utils._collect_all_valid_cia_ops()
        if export_utils._is_cia_op(op)
    }
    return {op: function for op, function in table.items() if not op._schema.is_mutable}


def decomposed(program: Any, table: dict[Any, Any]) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # Torch 2.11's own use.
        return program.run_decompositions(composite_decompositions() | table)


def size_guards(fakes: Sequence[Any]) -> Iterator[Any]:
    sizes: list[Any] = [n for x in fakes for n in x.shape if isinstance(n, torch.SymInt)]
    for shapes in {size.node.shape_env for size in sizes}:
        for guard in shapes.guards:
            if (condition := shapes.replace(guard.expr)) is not sympy.true:
                yield condition


def relabelled(condition: Any, labels: dict[Any, Any]) -> str:
    names = {str(symbol): str(label) for symbol, label in labels.items()}
    return re.sub(
        r"\b[su]\d+\b",
        lambda match: names.get(match[0], match[0]),
        PythonPrinter().doprint(condition),
    )


def argument_names(program: Any) -> list[str]:
    """Of the positional arguments that it was exported with."""
    count = len(children_of_spec(children_of_spec(program.call_spec.in_spec)[0]))
    return list(program.module_call_graph[0].signature.forward_arg_names or ())[:count]


def children_of_spec(spec: Any) -> list[Any]:
    return list(spec.children() if hasattr(spec, "children") else spec.children_specs)


@compatibility.or_give_up()
def register_mapping(kind: type[dict[str, Any]]) -> None:
    """Lets torch take it apart, as it does a dict."""
    register_pytree_node(
        kind,
        lambda x: (list(x.values()), list(x)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        flatten_with_keys_fn=lambda x: ([(MappingKey(key), x[key]) for key in x], list(x)),
    )


def quoting_names() -> contextlib.AbstractContextManager[Any]:
    """FX writes a module's name into its code between quotes, whatever the name holds."""

    def attribute(code: str, name: str) -> str:
        is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{code}.{name}" if is_plain else f"getattr({code}, {name!r})"

    return mock.patch.object(
        torch.fx.graph,
        "_format_target",
        lambda base, target: functools.reduce(attribute, target.split("."), base),
    )


def registered_dataclass(name: str) -> Any:
    """The class of this name, if its module is imported and torch already takes it apart."""
    module, _, own = name.rpartition(".")
    found = vars(sys.modules[module]).get(own) if module in sys.modules else None
    return (
        found
        if isinstance(found, type) and is_dataclass(found) and found in SUPPORTED_NODES
        else None
    )
