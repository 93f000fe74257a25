"""Where a layer's objects and tensors come from, and how a repeat gets its own."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import source as kinds
from torch._dynamo.guards import GuardManagerType, _get_closure_vars, install_guard
from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker
from torch._dynamo.variables.builder import GraphArg

from strop._private.layers.operands import Variable
from strop._private.layers.twins import Path, TwinGuard, require

PLAIN_OBJECTS = {
    "UserDefinedObjectVariable",
    "UnspecializedNNModuleVariable",
    "UnspecializedBuiltinNNModuleVariable",
}
_ITEMS = {"GetItemSource", "DictGetItemSource", "DictSubclassGetItemSource"}
_ALWAYS_READ = {"_modules", "_parameters", "_buffers"}


def _chain(source: Any) -> Iterator[Any]:
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _bare(source: Any) -> Any:
    return next(x for x in _chain(source) if not isinstance(x, kinds.NNModuleSource))


@functools.lru_cache(maxsize=64)
def _code_of(source: str) -> Any:
    return compile(source, "<source>", "eval")


def value_of(output: Any, source: Any) -> Any:
    names = {"L": output.local_scope, "G": output.global_scope, **_get_closure_vars()}
    return eval(_code_of(source.name), names)


def place_of(tx: Any, variable: Variable) -> tuple[Any, Any]:
    """The source of the attribute that holds it among its siblings, and its key there."""
    require(variable.source is not None, "it was made in the call")
    item = _bare(variable.source)
    require(type(item).__name__ in _ITEMS, "it is no item")
    holder = _bare(item.base)
    require(isinstance(holder, kinds.AttrSource), "its holder is no attribute")
    key = value_of(tx.output, item.index) if hasattr(item.index, "name") else item.index
    owner = value_of(tx.output, holder.base)
    require(type(key) in (int, str) and not isinstance(owner, dict | type), "it is held oddly")
    require(holder.member in getattr(owner, "__dict__", ()), "its holder is computed")
    return holder, key


def siblings_of(tx: Any, holder: Any) -> list[Any]:
    held = value_of(tx.output, holder)
    return list(held.values() if isinstance(held, dict) else held)


def name_at(variable: Variable, path: Path) -> str:
    """The source of a number inside an object, as Dynamo writes it."""
    name, value = variable.source.name, variable.value
    for step in path:
        is_item = isinstance(value, dict | list | tuple)
        name += f"[{step!r}]" if is_item else f".{step}"
        value = value[step] if is_item else getattr(value, step)
    return str(name)


def read_as(tx: Any, variable: Variable, path: Path) -> set[str]:
    """The sources inside an object that end as `path` does, of all that have been guarded."""
    inside = variable.source.name
    return {
        source.name
        for source in tx.output.guards.source_to_guards
        if getattr(source, "member", getattr(source, "index", None)) == path[-1]
        and inside in source.name
    }


def attributes_read(tx: Any, layer: Variable) -> frozenset[str] | None:
    """The names of all that the capture has read so far, or None if that cannot be told."""
    names, prefix = set(_ALWAYS_READ), layer.source.name
    sources = {guard.originating_source for guard in tx.output.guards}
    for source in sources | set(tx.output.variable_tracker_cache):
        for step in _chain(source):
            if isinstance(name := getattr(step, "member", getattr(step, "index", None)), str):
                if name == "__dict__" and step.name.startswith(prefix):
                    return None
                names.add(name)
    return frozenset(names)


def has_identity_guard(tx: Any, variable: Variable) -> bool:
    guards = tx.output.guards.get_guards_for_source(variable.source)
    return any(guard.create_fn_name() in ("ID_MATCH", "NN_MODULE") for guard in guards)


def guard_twins_with(builder: Any, guard: Any, twins: TwinGuard) -> None:
    """It gets a node of its own, so that it can be dropped while others on the owner stay."""
    label = twins.label(guard.name)
    node = builder.get_guard_manager(guard).lambda_manager(
        python_lambda=lambda owner: owner,
        source=label,
        example_value=None,
        guard_manager_enum=GuardManagerType.GUARD_MANAGER,
    )
    node.add_lambda_guard(twins, [label], None)


def guard_twins(
    tx: Any, witness: Variable, template: Variable, names: frozenset[str] | None
) -> TwinGuard:
    """The guard is built when the capture ends, so repeats can still be added to it."""
    (holder, first), (_, second) = place_of(tx, witness), place_of(tx, template)
    twins = TwinGuard(holder.member, [first, second], names)
    install_guard(holder.base.make_guard(functools.partial(guard_twins_with, twins=twins)))
    return twins


def real_tensor(node: fx.Node) -> Tensor | None:
    example = getattr(node.meta.get("grapharg"), "example", None)
    return example if isinstance(example, Tensor) else None


def lies_in(node: fx.Node, variable: Variable) -> bool:
    return variable.source in _chain(node.meta["grapharg"].source)


def _moved(source: Any, moved: dict[Any, Any]) -> Any:
    if source not in moved:
        moved[source] = dataclasses.replace(source, base=_moved(source.base, moved))
    return moved[source]


def fake_like(x: Any) -> Tensor:
    """With memory of its own."""
    with x.fake_mode.shape_env.suppress_guards(), torch._C._DisableTorchDispatch(), torch.no_grad():
        meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    fake: Tensor = type(x)(x.fake_mode, meta, x.device, requires_grad=x.requires_grad)
    return fake


def tensor_like(tx: Any, like: Variable, proxy: fx.Proxy, example: Tensor) -> Variable:
    if example.requires_grad:
        example = example.clone()  # It is no leaf.
    proxy.node.meta["example_value"] = example
    made = like.clone(proxy=proxy, source=None, mutation_type=None, _is_name_set=False)
    return tx.output.side_effects._track_obj(proxy, made, mutation_type_cls=AttributeMutationNew)


def input_like(tx: Any, node: fx.Node, tensor: Tensor, moved: dict[Any, Any]) -> Variable:
    """Makes `tensor` an input, with the symbols of `node`. The twins' guard is all it needs."""
    output, like = tx.output, node.meta["grapharg"]
    source = _moved(like.source, moved)
    if tensor in output.side_effects:
        return VariableTracker.build(tx, tensor, source).realize()
    fake: Any = fake_like(node.meta["example_value"])
    fake._is_param = isinstance(tensor, torch.nn.Parameter)
    proxy = output.root_tracer.create_graph_input(
        f"{node.name}_{id(tensor):x}", type(tensor), fake, source=source
    )
    proxy.node.meta |= {
        "grapharg": GraphArg(source, tensor, False, fake),
        "tensor_dict": node.meta["tensor_dict"],
        "like": node,
    }
    made = output.input_source_to_var[like.source].clone(
        proxy=proxy, source=source, mutation_type=None
    )
    output.input_source_to_var[source] = output.side_effects.track_object_existing(tensor, made)
    contexts = output.tracing_context.tensor_to_context
    contexts[tensor] = contexts[like.example]
    return output.input_source_to_var[source]
