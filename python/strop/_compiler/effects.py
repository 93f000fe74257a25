"""Finds the writes that a functional graph would lose or get wrong, so that torch runs those.

AOTAutograd undoes a view to carry a write to its base, and its inverses of `unfold`, `expand` and
`as_strided` are those of gradients. It also drops what a backward function writes, and what a
checkpointed region writes when it is computed again.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from strop import _private


def _tensors_of(node: fx.Node) -> list[Tensor]:
    leaves = _private.tree_flatten(_private.example_in(node))[0]
    return [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided]


def _storages(node: fx.Node) -> set[int]:
    return {_private.storage_identity(x) for x in _tensors_of(node)}


def _name(node: fx.Node) -> str:
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    return str(name).partition(".")[0]


def _repeats_elements(node: fx.Node) -> bool:
    is_view = any(_storages(node) & _storages(x) for x in node.all_input_nodes)
    return is_view and _name(node).startswith(("expand", "broadcast", "meshgrid"))


def _may_overlap(x: Tensor) -> bool:
    """Whether two of its elements may lie in one place."""
    reach = 0
    for stride, size in sorted(
        _private.stand_in(pair) for pair in zip(x.stride(), x.shape, strict=True)
    ):
        if size > 1 and stride <= reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def _views_of(start: fx.Node) -> set[fx.Node]:
    found, storages, pending = {start}, _storages(start), [start]
    while pending:
        for user in pending.pop().users:
            if user not in found and _storages(user) & storages:
                found.add(user)
                pending.append(user)
    return found


def _is_written(nodes: Collection[fx.Node]) -> bool:
    """Through one of these very tensors."""
    changed = [x for x in nodes if _private.may_have_been_written(x)]
    return any(x in _private.written_by(user) for x in changed for user in x.users)


def _losses(graph: fx.Graph) -> Iterator[str]:
    for node in graph.nodes:
        name = _name(node)
        if (name == "unfold" or _repeats_elements(node)) and _is_written(_views_of(node)):
            yield f"it writes through {name}"
        is_input = node.op == "placeholder"
        if is_input and any(map(_may_overlap, _tensors_of(node))) and _is_written(_views_of(node)):
            yield "it writes to an input whose elements overlap"
        if name.startswith("as_strided") and _is_written(
            [x for x in graph.nodes if _storages(x) & _storages(node)]
        ):
            yield f"it writes to memory that {name} reads"
        for backward in _private.backward_graphs(node):
            if any(_is_written(_views_of(x)) for x in backward.find_nodes(op="placeholder")):
                yield "a backward function writes to a tensor that it did not make"


def require_functional(module: fx.GraphModule) -> None:
    """Takes a graph of Dynamo's, or of `torch.export`'s."""
    for each in module.modules():
        for loss in _losses(each.graph) if isinstance(each, fx.GraphModule) else ():
            raise NotImplementedError(loss)


def require_one_stream(module: fx.GraphModule) -> None:
    """Dynamo only notes a node's stream, so not even torch could run its graph on the right one."""
    graphs = [x.graph for x in module.modules() if isinstance(x, fx.GraphModule)]
    if any("stream" in node.meta.get("custom", ()) for graph in graphs for node in graph.nodes):
        raise NotImplementedError("it switches to another stream")


def require_no_repeated_write(module: fx.GraphModule, written: Collection[int]) -> None:
    """`written` are the numbers of the inputs that it writes to."""
    inputs = module.graph.find_nodes(op="placeholder")
    for node in (view for i in written for view in _views_of(inputs[i])):
        if any(map(_private.is_checkpoint, node.users)):
            raise NotImplementedError(
                "a checkpointed region reads what the call writes to, such as running statistics"
            )


def _checkpointed(region: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dynamo has made arguments of the buffers, which a checkpoint would not let change."""
    varied = [i for i, x in enumerate(args) if getattr(x, "requires_grad", False)]

    def run(*given: Tensor) -> Any:
        return region(*(dict(enumerate(args)) | dict(zip(varied, given, strict=True))).values())

    return checkpoint(
        run,
        *(args[i] for i in varied),
        use_reentrant=options.get("use_reentrant") is not False,
        preserve_rng_state=options.get("preserve_rng_state", True),
    )


def restore_checkpoints(module: fx.GraphModule) -> None:
    """For a graph that torch runs: Dynamo's stand-in for a checkpoint computes nothing twice."""
    for each in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        for node in filter(_private.is_checkpoint, each.graph.nodes):
            node.target = _checkpointed
        each.recompile()
