"""Takes a graph with repeats down to ATen ops, tracing each kind of layer once."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from strop._private.aot import Functional, functionalise
from strop._private.layers.folding import folded
from strop._private.layers.operands import is_tensor, layout_of
from strop._private.layers.repeats import Body, Repeat, repeat_layer, repeat_of
from strop._private.layers.template import current_modes
from strop._private.layers.twins import require, unless_unlike
from strop._private.tensors import storage_identity

# While the rest of the graph is traced, this op stands for a repeat. Torch remembers the results of
# an op for given arguments, so no number is used twice.
_library = torch.library.Library("strop", "FRAGMENT")
_library.define("repeat(int number, Tensor[] operands) -> Tensor[]")
_numbers = itertools.count()
_examples: dict[int, list[Tensor]] = {}


@torch.library.register_fake("strop::repeat", lib=_library)
def _(number: int, operands: Sequence[Tensor]) -> list[Tensor]:
    return list(map(_fresh, _examples[number]))


def _fresh(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _aten(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    found: list[fx.GraphModule] = []

    def keep(aten: fx.GraphModule) -> Callable[..., Any]:
        found.append(aten)
        return lambda _: []

    functional = functionalise(module, inputs, keep)
    require(isinstance(functional, Functional) and functional.is_whole, "it writes or shares")
    return found[0]


class _Outline:
    """The graph without what only repeats read or make, such as their weights and KV caches."""

    def __init__(self, whole: fx.Graph, inputs: Sequence[Any]) -> None:
        self.graph = fx.Graph()
        self.inputs: dict[fx.Node, Any] = {}
        self.calls: dict[int, tuple[fx.Node, list[fx.Node], list[fx.Node]]] = {}
        self.results: list[fx.Node] = []
        copies: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in whole.nodes:
            if node.op == "placeholder":
                value = next(given)
                if "like" not in node.meta or not all(map(repeat_of, node.users)):
                    self.inputs[node] = value
                    copies[node] = self.graph.node_copy(node)
            elif repeat_of(node):
                operands = [x for x in node.all_input_nodes if x in copies and is_tensor(x)]
                items = [x for x in node.users if any(y.op != "output" for y in x.users)]
                items = items or list(node.users)[:1]  # Or it would be dropped.
                number = next(_numbers)
                self.calls[number] = node, operands, items
                _examples[number] = [x.meta["example_value"] for x in items]
                call = self.graph.call_function(
                    torch.ops.strop.repeat.default, (number, [copies[x] for x in operands])
                )
                for i, item in enumerate(items):
                    copies[item] = self.graph.call_function(operator.getitem, (call, i))
            elif node.op == "output":
                self.results = [x for x in node.all_input_nodes if x in copies]
                self.graph.output(tuple(copies[x] for x in self.results))
            elif not (node.all_input_nodes and repeat_of(node.all_input_nodes[0])):
                copies[node] = self.graph.node_copy(node, copies.__getitem__)


class _Stitching:
    """Puts the inputs, results and repeats back into the outline's ATen graph."""

    def __init__(self, whole: fx.Graph, outline: _Outline, aten: fx.GraphModule) -> None:
        self.graph = fx.Graph()
        self._nodes: dict[fx.Node, Any] = {}  # For those of both graphs.
        traced = dict(zip(outline.inputs, aten.graph.find_nodes(op="placeholder"), strict=True))
        for node in whole.find_nodes(op="placeholder"):
            made = self._nodes[node] = self.graph.placeholder(node.name)
            if node in traced:
                made.meta, self._nodes[traced[node]] = traced[node].meta, made
            else:
                made.meta["like"] = node.meta["like"]
        for node in self.graph.find_nodes(op="placeholder"):
            if like := node.meta.pop("like", None):
                node.meta["val"] = self._nodes[like].meta["val"]
                node.meta["is_apart"] = True
        left = dict(outline.calls)
        for node in aten.graph.nodes:
            if node.target is torch.ops.strop.repeat.default:
                self._add_repeat(node, *left.pop(node.args[0]))
            elif node.op == "output":
                require(not left, "a layer's results are not used")
                results = fx.map_arg(node.args[0], self._nodes.__getitem__)
                self._nodes.update(zip(outline.results, results, strict=True))
                results = whole.output_node().args[0]
                self.graph.output(()).args = (fx.map_arg(results, self._nodes.__getitem__),)
            elif node not in self._nodes:
                self._nodes[node] = self.graph.node_copy(node, self._nodes.__getitem__)

    def _add_repeat(
        self, call: Any, node: Any, operands: list[fx.Node], items: list[fx.Node]
    ) -> None:
        given = self._nodes | dict(
            zip(operands, (self._nodes[x] for x in call.args[1]), strict=True)
        )
        args = fx.map_arg(
            node.args, lambda x: given[x] if is_tensor(x) else x.meta["example_value"]
        )
        require(
            all(isinstance(x, fx.Node | torch.SymInt | int) for x in args), "it takes a real number"
        )
        repeat: Repeat = node.meta["repeat"]
        examples = [x.meta["val"] if isinstance(x, fx.Node) else x for x in args]
        aten = repeat.body.aten = repeat.body.aten or _lowered(repeat.body, examples)
        traced = [x.meta["val"] for x in aten.graph.find_nodes(op="placeholder")]
        require(_layouts(examples) == _layouts(traced), "an operand differs")
        made = self.graph.call_function(repeat_layer)
        made.args = tuple(args)
        results: Any = aten.graph.output_node().args[0]
        made.meta.update(repeat=repeat, val=[x.meta["val"] for x in results])
        for item in node.users:
            self._nodes[item] = self.graph.call_function(operator.getitem, (made, item.args[1]))
            self._nodes[item].meta["val"] = made.meta["val"][item.args[1]]
        for user in call.users:
            item = self._nodes[user] = self._nodes[items[user.args[1]]]
            require(layout_of(user.meta["val"]) == layout_of(item.meta["val"]), "a result differs")
            item.meta["val"], item.meta["is_shown"] = user.meta["val"], True


def _layouts(operands: list[Any]) -> list[Any]:
    """With which of them share their memory."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    storages = list(map(storage_identity, tensors))
    return [*map(layout_of, tensors), *map(storages.index, storages)]


def _lowered(body: Body, examples: list[Any]) -> fx.GraphModule:
    require(body.modes == current_modes(), "it runs in another mode")
    return _aten(body.graph, examples)


def functionalise_layers(
    module: fx.GraphModule, inputs: Sequence[Any], check: Callable[[fx.GraphModule], None]
) -> fx.GraphModule | None:
    """An ATen graph with the same inputs, results and repeats, if one can be made piece by piece.

    That takes pieces that need no gradients, change nothing and return no view of an input.
    `check` is shown each piece first.
    """
    if torch.is_grad_enabled() or not any(map(repeat_of, module.graph.nodes)):
        return None
    with unless_unlike("the graph"):
        bodies = {x.body for x in map(repeat_of, module.graph.nodes) if x}
        for piece in (module, *(body.graph for body in bodies)):
            check(piece)
        whole = folded(module.graph)
        outline = _Outline(whole, inputs)
        try:
            aten = _aten(fx.GraphModule(module, outline.graph), list(outline.inputs.values()))
        finally:
            _examples.clear()
        return fx.GraphModule(aten, _Stitching(whole, outline, aten).graph)
    return None
