"""Turns a `torch.export` program into one of the engine's, with its conditions on sizes."""

import builtins
import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from strop import _compiler, _private
from strop._compiler import InputFacts, Translation
from strop._export import pytrees
from strop._native import native

_RELATIONS = {
    "<=": ("at most ", 0),
    "<": ("at most ", -1),
    ">=": ("at least ", 0),
    ">": ("at least ", 1),
    "==": ("", 0),
    "!=": ("not ", 0),
}


@dataclass
class TracedProgram:
    program: native.Executable | native.Trainable
    sources: list[int | str]
    structure: dict[str, Any]
    sizes: list[list[Any]]  # Of each input, as sympy expressions or integers.
    examples: dict[Any, int]  # For their symbols.
    takes_lists: bool
    conditions: list[Any]  # On the symbols.


def _symbolic_len(x: Any, plain: Callable[[Any], int] = len) -> int:
    """Python's own would fix the size that it is asked for."""
    return x.shape[0] if type(x) in _private.TRACED_TENSORS and x.dim() else plain(x)


@contextlib.contextmanager
def tracing(any_size: bool, gradients: bool = False) -> Iterator[None]:
    _private.list_composite_ops()
    with (
        torch.set_grad_enabled(gradients),
        _compiler.tracing_dropout() if gradients else contextlib.nullcontext(),
        _compiler.whole_recurrent_layers(),
        _compiler.whole_resizes(),
        _private.unguarded_convolutions(),
        _private.quoting_names(),
        _private.keeping_draws(),
        _private.sizes_down_to_one(any_size),
        mock.patch.object(builtins, "len", _symbolic_len),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*_flat_weights")  # Torch's own recurrent layers.
        yield


def require_cpu(values: Any) -> None:
    for x in _private.tree_flatten(values)[0]:
        if isinstance(x, Tensor) and not x.is_cpu:
            raise ValueError(
                f"an exported model runs on the CPU, but this one has a tensor on {x.device}; move "
                "the model and its inputs there first"
            )


def _refuse_effects(program: ExportedProgram) -> None:
    for spec in program.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            what = f"changes '{spec.target}'" if spec.target else "has side effects"
            raise ValueError(
                f"the model {what} when it is called, and an exported model keeps no state; "
                "if it is in training mode, call eval() first, or pass train=True"
            )


def _name_arguments(arguments: dict[str, Any], positional: Sequence[str]) -> dict[str, Any]:
    """One node for all of `forward`'s arguments, by their names."""
    args, kwargs = arguments["items"]
    names = [*positional, *(f"args_{i}" for i in range(len(positional), len(args["items"])))]
    keys = [*names[: len(args["items"])], *kwargs["keys"]]
    return {
        "kind": "dict",
        "keys": keys,
        "items": args["items"] + kwargs["items"],
        "positional": names,
    }


def _conditions(program: ExportedProgram, symbols: set[Any], fakes: list[Tensor]) -> Iterator[Any]:
    """All that the trace assumed about the sizes."""
    for symbol, bounds in program.range_constraints.items():
        if symbol.free_symbols and symbol.free_symbols <= symbols:
            if bounds.lower > 2:  # Torch writes 2 where it has assumed nothing.
                yield symbol >= bounds.lower
            if bounds.upper.is_Integer and bounds.upper < 2**62:
                yield symbol <= bounds.upper
    yield from _private.size_guards(fakes)


def _complaint(condition: Any, labels: dict[Any, Any]) -> tuple[str, Any]:
    """What to say when the condition does not hold, and the size that it is about, if one."""
    lead = "the model was exported for sizes where"
    if not condition.is_Relational or not (condition.lhs.is_integer and condition.rhs.is_integer):
        return f"{lead} {_private.relabelled(condition, labels)}", None
    condition = condition.reversed if condition.lhs.is_Integer else condition
    words, shift = _RELATIONS[condition.rel_op]
    size, bound = (_private.relabelled(x, labels) for x in (condition.lhs, condition.rhs + shift))
    return f"{lead} {size} is {words}{bound}", condition.lhs


def _joint(module: fx.GraphModule, varied: Sequence[bool]) -> _private.Joint:
    module.recompile()
    inputs = module.graph.find_nodes(op="placeholder")
    fakes = [x.meta["val"].detach().requires_grad_(v) for x, v in zip(inputs, varied, strict=True)]
    return _private.joint_of(module, fakes)


def _executable(
    module: fx.GraphModule, facts: Sequence[InputFacts], conditions: Mapping[Any, Any]
) -> tuple[native.Executable, list[Tensor]]:
    translation = Translation(module, facts, conditions)
    return native.Executable(translation.graph, True), translation.extra_inputs


def translate_program(
    original: ExportedProgram, positional: Sequence[str], name_of: Callable[[str, Tensor], str]
) -> TracedProgram:
    """`name_of` gives the name in the file of a tensor that the program knows by another.

    While gradients are enabled, it gives a backward program too.
    """
    _compiler.require_functional(original.graph_module)
    program = original
    if not torch.is_grad_enabled():
        program = _private.decomposed(original, _compiler.export_table())
    _refuse_effects(program)
    graph, signature = program.graph, program.graph_signature
    tensors = {**original.state_dict, **original.constants}
    sources: list[int | str] = []
    leaves: list[pytrees.Node] = []
    fakes: list[Any] = []
    varied: list[bool] = []
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            assert spec.target is not None
            if node.users:
                tensor = (
                    tensors[spec.target]
                    if spec.target in tensors
                    else program.constants[spec.target]
                )
                sources.append(name_of(spec.target, tensor))
                varied.append(spec.kind == InputKind.PARAMETER and tensor.requires_grad)
                continue
        elif isinstance(spec.arg, ConstantArgument):
            leaves.append(pytrees.constant(spec.arg.value, node.name))
            node.replace_all_uses_with(spec.arg.value)
        elif isinstance(node.meta["val"], Tensor):
            leaves.append({"leaf": len(fakes)})
            sources.append(len(fakes))
            fakes.append(node.meta["val"])
            varied.append(fakes[-1].requires_grad)
            continue
        else:
            raise ValueError(f"'{node.name}' is a number that varies; pass it as a tensor")
        graph.erase_node(node)

    output, numbers = graph.output_node(), itertools.count()
    given: Any = output.args[0]
    results = [
        {"leaf": next(numbers)} if isinstance(x, fx.Node) else pytrees.constant(x, "output")
        for x in given
    ]
    output.args = (tuple(x for x in given if isinstance(x, fx.Node)),)
    structure = {
        "inputs": _name_arguments(
            pytrees.describe(program.call_spec.in_spec, iter(leaves)), positional
        ),
        "outputs": pytrees.describe(program.call_spec.out_spec, iter(results)),
    }
    names = list(pytrees.names(structure["inputs"]))
    require_cpu([node.meta.get("val") for node in graph.nodes])
    # Tracing the gradients can add conditions on the sizes, so it comes before they are read.
    joint = _joint(program.graph_module, varied) if torch.is_grad_enabled() else None

    sizes = [
        [n if isinstance(n, int) else _private.expression_of(n) for n in x.shape] for x in fakes
    ]
    sizes = [[int(n) if getattr(n, "is_Integer", False) else n for n in shape] for shape in sizes]
    labels: dict[Any, Any] = {}
    examples = {}
    for name, x, shape in zip(names, fakes, sizes, strict=True):
        for dim, size in enumerate(shape):
            if getattr(size, "is_Symbol", False):
                labels.setdefault(size, sympy.Symbol(f"{name}.size({dim})"))
                examples[size] = int(_private.example_of(x.shape[dim]) or 2)
    symbols = {
        symbol for shape in sizes for size in shape for symbol in sympy.sympify(size).free_symbols
    }
    conditions = {each: _complaint(each, labels) for each in _conditions(program, symbols, fakes)}
    facts = [
        InputFacts(names[x], False) if isinstance(x, int) else InputFacts(x, True) for x in sources
    ]
    built, extra = (
        _compiler.translate_joint(joint, facts, conditions)
        if joint
        else _executable(program.graph_module, facts, conditions)
    )
    sources += [name_of("", tensor) for tensor in extra]
    takes_lists = any(
        "transforms" in str(n.target) or "embedding_bag" in str(n.target) for n in graph.nodes
    )
    return TracedProgram(built, sources, structure, sizes, examples, takes_lists, list(conditions))
