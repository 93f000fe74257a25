"""Inputs that a graph returns untouched, which the caller must get back as the same objects."""

from collections.abc import Callable
from typing import Any

from torch import fx

from strop import _private


def take_out(module: fx.GraphModule) -> dict[int, int]:
    """Drops the results that are inputs after an idle cast. Gives which input each one was."""
    graph = module.graph
    inputs = {node: i for i, node in enumerate(graph.find_nodes(op="placeholder"))}
    casts = [
        x for x in graph.find_nodes(op="call_method") if _private.before_idle_casts(x) is not x
    ]
    for node in casts:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    results: Any = graph.output_node().args[0]
    passed = {i: inputs[x] for i, x in enumerate(results) if x in inputs}
    graph.output_node().args = (tuple(x for x in results if x not in inputs),)
    if casts or passed:
        module.recompile()
    return passed


def passing_on(run: Callable[..., Any], passed: dict[int, int]) -> Callable[..., Any]:
    """Puts them back among the results of `run`."""

    def call(*args: Any) -> list[Any]:
        results = list(run(*args))
        for place, index in passed.items():
            results.insert(place, args[index])
        return results

    return call if passed else run
