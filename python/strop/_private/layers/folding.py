"""Makes repeats of the witness and the template too, so that their kind is lowered only once."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from strop._private.layers.operands import layout_of
from strop._private.layers.repeats import Repeat, repeat_layer, repeat_of


def _size_in(node: fx.Node) -> Any:
    example = node.meta.get("example_value")
    return example if isinstance(example, torch.SymInt | int) else None


def _form(nodes: list[fx.Node]) -> tuple[list[Any], list[fx.Node]]:
    """What some nodes compute, whatever they are called; and the tensors read or made, in order."""
    order: dict[fx.Node, int] = {}
    form: list[Any] = []

    def name(node: fx.Node) -> Any:
        if (size := _size_in(node)) is not None:
            return str(size)
        if node not in order:
            example = node.meta.get("example_value")
            form.append(layout_of(example) if isinstance(example, Tensor) else type(example))
        return [order.setdefault(node, len(order))]

    for node in nodes:
        if _size_in(node) is None and not isinstance(node.meta.get("example_value"), torch.Size):
            form.append((node.target, repr(fx.map_arg((node.args, node.kwargs), name)), name(node)))
    return form, list(order)


def _fold(graph: fx.Graph, nodes: list[fx.Node], repeat: Repeat) -> None:
    body = repeat.body.graph.graph
    inputs, results = body.find_nodes(op="placeholder"), body.output_node().all_input_nodes
    form, theirs = _form([x for x in body.nodes if x.op not in ("placeholder", "output")])
    own_form, own = _form(nodes)
    if form != own_form:
        return
    mine, inside = dict(zip(theirs, own, strict=True)), set(nodes)
    given = {mine[x] for x in results}
    outside = [(x, user) for x in nodes if x not in given for user in x.users if user not in inside]
    if not all(
        _size_in(x) is not None and (user.op == "output" or repeat_of(user)) for x, user in outside
    ) or not all(x in mine or _size_in(x) is not None for x in inputs):
        return
    for size, user in outside:
        user.args = fx.map_arg(user.args, lambda x, size=size: _size_in(x) if x is size else x)  # type: ignore[misc]
    with graph.inserting_before(nodes[-1].next):
        call = graph.call_function(repeat_layer)
        call.args = tuple(mine.get(x, _size_in(x)) for x in inputs)
        call.meta["repeat"] = repeat
        for i, result in enumerate(results):
            item = graph.call_function(operator.getitem, (call, i))
            item.meta["example_value"] = mine[result].meta["example_value"]
            mine[result].replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


def folded(graph: fx.Graph) -> fx.Graph:
    """A copy, in which sizes may stand where nodes did. So it cannot be run."""
    copy = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    copy.output(copy.graph_copy(graph, copies))
    regions: dict[Repeat, list[fx.Node]] = {}
    for node in copy.nodes:
        if "like" in node.meta:
            node.meta["like"] = copies[node.meta["like"]]
        if "could_repeat" in node.meta:
            regions.setdefault(node.meta["could_repeat"], []).append(node)
    for repeat, nodes in reversed(regions.items()):
        _fold(copy, nodes, repeat)
    return copy
