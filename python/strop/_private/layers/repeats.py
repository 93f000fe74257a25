"""The node that stands for a repeated layer, and how to spell it out."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import fx


@dataclass(eq=False)
class Body:
    """A template's nodes, as a graph from all that they read to all that they hand on."""

    graph: fx.GraphModule
    module: str  # As Dynamo describes the template.
    modes: tuple[Any, ...]  # Of autograd and autocast, when it was traced.
    aten: fx.GraphModule | None = None


@dataclass(frozen=True)
class Repeat:
    body: Body
    module: str

    def renamed(self, source: str) -> str:
        """The module of this layer that is where `source` is in the template."""
        rest = source.removeprefix(self.body.module)
        return self.module + rest if rest != source and rest[:1] in ".[" else source


def repeat_layer(*operands: Any) -> Any:
    raise RuntimeError("a repeated layer must be inlined before its graph runs")


def repeat_of(node: fx.Node) -> Repeat | None:
    return node.meta["repeat"] if node.target is repeat_layer else None


def with_layers_inlined(module: fx.GraphModule) -> fx.GraphModule:
    """The same graph of Dynamo's, with each repeat's own nodes."""
    if not any(map(repeat_of, module.graph.nodes)):
        return module
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if repeat := repeat_of(node):
            body = repeat.body.graph.graph
            operands = fx.map_arg(node.args, copies.__getitem__)
            inner = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
            for each in body.nodes:
                if each.op not in ("placeholder", "output"):
                    inner[each] = graph.node_copy(each, inner.__getitem__)
                    inner[each].meta["nn_module_stack"] = {
                        key: (repeat.renamed(source), kind)
                        for key, (source, kind) in each.meta.get("nn_module_stack", {}).items()
                    }
            copies[node] = fx.map_arg(body.output_node().args[0], inner.__getitem__)
        elif node.args and isinstance(node.args[0], fx.Node) and repeat_of(node.args[0]):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    inlined = fx.GraphModule(module, graph)
    for name in ("_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(module, name):
            setattr(inlined, name, getattr(module, name))
    for old, new in copies.items():
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    inlined.meta = copy.copy(module.meta)
    return inlined
