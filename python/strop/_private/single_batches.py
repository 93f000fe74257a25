"""Lets a capture for batches of two or more serve a batch of one too, where that is shown right.

Torch takes a symbolic size to be above 1, and adds no guard for what follows from that. Two things
may: a question that the model's Python asks, and the shape of an op's result, as with `squeeze`.
The questions become guards, and the shapes are worked out again for a batch of one.
"""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import tracing
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

from strop._private.layers import Body, repeat_of
from strop._private.tensors import storage_identity

_asked: list[tuple[Any, Any]] | None = None  # In the capture in progress: each with its answer.
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_for_python() -> bool:
    """Whether Dynamo wants to know for the model's own code, and not for the result of an op."""
    frame: Any = sys._getframe(2)
    while (
        "/fx/experimental/" in frame.f_code.co_filename
        or frame.f_code.co_filename == torch.__file__
    ):
        frame = frame.f_back
    path: str = frame.f_code.co_filename
    return "/_dynamo/" in path and not path.endswith(("builder.py", "utils.py"))


@contextlib.contextmanager
def admitting_single_batches() -> Iterator[None]:
    global _asked
    evaluate = ShapeEnv.evaluate_sym_node

    def noted(shapes: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
        answer = evaluate(shapes, node, *args, **kwargs)
        if _asked is not None and _is_for_python():
            _asked.append((node, answer))
        return answer

    _asked = []
    try:
        with mock.patch.object(ShapeEnv, "evaluate_sym_node", noted):
            yield
    finally:
        _asked = None


class _Rehearsal(fx.Interpreter):
    """Runs a graph on fake tensors of fixed sizes, and compares each result with the trace's."""

    def __init__(self, module: fx.GraphModule, values: dict[Any, int], seen: set[Body]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._values, self._seen = values, seen
        self._storages: dict[Any, Any] = {}
        examples = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        self._has_writes = any(isinstance(x, Tensor) and x._version for x in examples)

    def _number(self, x: Any) -> Any:
        if not isinstance(x, _SYMBOLIC):
            return x
        return x.node.pytype(x.node.expr.xreplace(self._values))

    def _made_like(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return self._number(x)
        sizes, strides = ([self._number(n) for n in numbers] for numbers in (x.shape, x.stride()))
        return torch.empty_strided(sizes, strides, dtype=x.dtype, device=x.device)

    def run_node(self, node: fx.Node) -> Any:
        example = node.meta.get("example_value")
        if repeat := repeat_of(node):
            if repeat.body not in self._seen:
                self._seen.add(repeat.body)
                _Rehearsal(repeat.body.graph, self._values, self._seen).run()
            return tuple(map(self._made_like, example))  # type: ignore[arg-type]
        result = self._made_like(example) if node.op == "placeholder" else super().run_node(node)
        # Whether a result is a view can be seen only by a write, or by the caller.
        is_seen = (
            self._has_writes
            or node.op == "placeholder"
            or any(x.op == "output" for x in node.users)
        )
        pairs = (
            () if example is None else zip(tree_leaves(example), tree_leaves(result), strict=True)
        )
        for traced, found in pairs:
            if not self._agrees(traced, found, is_seen):
                raise ValueError(f"{node.name} differs")
        return result

    def _agrees(self, traced: Any, found: Any, is_seen: bool) -> bool:
        if isinstance(traced, torch.Size):
            return list(map(self._number, traced)) == list(found)
        if not isinstance(traced, Tensor):
            return not isinstance(traced, (*_SYMBOLIC, int, float)) or self._number(traced) == found
        if list(map(self._number, traced.shape)) != list(found.shape):
            return False
        if not is_seen:
            return True
        steps = zip(found.shape, found.stride(), traced.stride(), strict=True)
        theirs, mine = ("traced", storage_identity(traced)), ("found", storage_identity(found))
        return (
            all(size < 2 or step == self._number(known) for size, step, known in steps)
            and self._storages.setdefault(theirs, mine) == mine
            and self._storages.setdefault(mine, theirs) == theirs
        )


def _batch_sizes(module: fx.GraphModule) -> set[Any]:
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [x for x in examples if isinstance(x, Tensor) and x.dim() > 0]
    sizes: list[Any] = [x.shape[0] for x in tensors if x.dim() > 1] or [x.shape[0] for x in tensors]
    return {n.node.expr for n in sizes if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}


def _relaxed(conditions: Sequence[str], names: list[str], added: list[str]) -> list[str]:
    least = re.compile(rf"^2 <= ({'|'.join(map(re.escape, names))})(?=$| and |  #)")
    return [*(least.sub(r"1 <= \1", x) for x in conditions), *added]


def admit_single_batch(module: fx.GraphModule) -> None:
    """For a backend to call, on a graph without gradients that changes nothing."""
    shapes = InstructionTranslator.current_tx().output.shape_env
    batches = _batch_sizes(module) if _asked is not None else set()
    if not batches or any(shapes.var_to_range[x].lower != 2 for x in batches):
        return
    values = {**shapes.backed_var_to_val, **dict.fromkeys(batches, sympy.Integer(1))}
    names = {x: sympy.Symbol(found[0].name) for x, found in shapes.var_to_sources.items() if found}
    first, *others = (names[x].name for x in batches)
    added = [f"({first} == 1) == ({other} == 1)" for other in others]
    try:
        with tracing(None), unset_fake_temporarily(), FakeTensorMode():
            _Rehearsal(module, values, set()).run()
        for node, answer in _asked or ():
            if node.expr.free_symbols & batches:
                printer = PythonPrinter()
                printer._print_Symbol = lambda symbol: names[symbol].name
                added.append(f"({printer.doprint(node.expr)}) == {answer}")
    except Exception as error:  # As eager might raise, for a batch of one.
        logging.getLogger("strop.batches").debug("a batch of one needs its own capture: %r", error)
        return
    produce = shapes.produce_guards_verbose
    sources = [
        x.name
        for symbol, found in shapes.var_to_sources.items()
        if shapes.replace(symbol) in batches
        for x in found
    ]

    def produce_relaxed(*args: Any, **kwargs: Any) -> Any:
        found = produce(*args, **kwargs)
        for each in found:
            each.exprs[:] = _relaxed(each.exprs, sources, list(dict.fromkeys(added)))
        return found

    shapes.produce_guards_verbose = produce_relaxed  # type: ignore[method-assign]


def as_batch_of_two(x: Tensor) -> Tensor:
    """Something to trace in place of a batch of one, laid out as a larger batch would be."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.shape[:1] != (1,):
        return x
    first, *steps = x.stride()
    strides = [
        2 * step if step >= first and size > 1 else step
        for size, step in zip(x.shape[1:], steps, strict=True)
    ]
    with torch.inference_mode(x.is_inference()):
        return x.new_empty_strided((2, *x.shape[1:]), (first, *strides)).requires_grad_(
            x.requires_grad
        )
