"""Copies a graph of ATen ops into the engine's IR, op for op. All rewriting happens in C++."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from strop import _private
from strop._compiler import module_paths
from strop._compiler.symbolic_sizes import Symbolic, Symbols, UntranslatableError
from strop._native import native

_NAMED = torch.dtype | torch.layout | torch.memory_format | torch.device
_COMPARISONS = {getattr(torch.ops.aten, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LARGEST_CONSTANT = 1 << 16  # Elements. Larger ones are passed with each call.


@dataclass
class InputFacts:
    name: str
    is_parameter: bool


class Translation:
    """The engine's graph, and the tensors that it takes after the original's inputs."""

    def __init__(
        self,
        module: fx.GraphModule,
        facts: Sequence[InputFacts],
        conditions: Mapping[Any, tuple[str, Any]] | None = None,
        tangents: int = 0,
    ) -> None:
        """`conditions` are on the sizes, in sympy. Each has what to say if it does not hold, and
        perhaps the size that this is about.

        The last inputs of a joint graph are `tangents`, whose sizes follow from the others'.
        """
        self.graph = native.Graph()
        self.extra_inputs: list[Tensor] = []
        self._symbols = Symbols(self.graph)
        self._storages: dict[int, int] = {}  # The engine's number for each of the trace's.
        self._storage_count = itertools.count()
        self._storages_of: dict[fx.Node, Any] = {}  # Of the inputs that only repeats read.
        self._layouts: dict[int, Any] = {}  # By the address of an example, which repeats share.
        self._repeat: _private.Repeat | None = None
        self._values: dict[fx.Node, Any] = {}

        inputs = module.graph.find_nodes(op="placeholder")
        self._add_inputs(inputs[: len(inputs) - tangents], facts)
        for node in inputs[len(inputs) - tangents :]:
            self._values[node] = self.graph.add_input(
                "tangent", self._traced(node.meta["val"]), False
            )
        for condition, (message, size) in (conditions or {}).items():
            found = None if size is None else self._symbols.translate(size)
            self.graph.add_check(self._symbols.translate(condition), message, found)
        self._add_nodes(module)
        for result in module.graph.output_node().args[0]:  # type: ignore[union-attr]
            if isinstance(result, fx.Node) and isinstance(result.meta.get("val"), torch.SymBool):
                raise UntranslatableError("it returns a symbolic truth value")
            self.graph.add_output(self._argument(result))

    def _add_nodes(self, module: fx.GraphModule) -> None:
        for node in module.graph.nodes:
            _spell_out_promotion(node)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = self._constant(node, operator.attrgetter(node.target)(module))
            elif repeat := _private.repeat_of(node):
                self._add_repeat(node, repeat)
            elif node.op == "call_function":
                self._values[node] = self._call(node)

    def _add_inputs(self, nodes: Sequence[fx.Node], facts: Sequence[InputFacts]) -> None:
        if len(facts) != len(nodes):
            facts = [InputFacts(node.name, False) for node in nodes]
        for node in nodes:
            example = node.meta["val"]
            dense = isinstance(example, Tensor) and _why_opaque(example) is None
            for number in (*example.shape, *example.stride()) if dense else [example]:
                self._symbols.declare(number)
        for node in nodes:
            for size in getattr(node.meta["val"], "shape", ()):
                self._symbols.declare_multiple(size)
        for node, fact in zip(nodes, facts, strict=True):
            example = node.meta["val"]
            if isinstance(example, Tensor):
                shared = self._storages
                if node.meta.get("is_apart"):  # It has borrowed another input's example.
                    self._storages = {}
                    self._storages_of[node] = self._storage(example)
                traced, self._storages = self._traced(example), shared
                self._values[node] = self.graph.add_input(fact.name, traced, fact.is_parameter)
            elif isinstance(example, int | torch.SymInt | torch.SymFloat):
                self._values[node] = self._symbols.expr(example)
                self.graph.add_number_input(fact.name, self._values[node])
            else:
                raise UntranslatableError(f"input '{fact.name}' is a {type(example).__name__}")

    def _add_repeat(self, node: fx.Node, repeat: _private.Repeat) -> None:
        """Each repeat of a body has storages of its own, though all have the same examples."""
        assert repeat.body.aten is not None
        body, inner = repeat.body.aten.graph, {}
        for place, operand in zip(body.find_nodes(op="placeholder"), node.args, strict=True):
            self._values[place] = self._argument(operand)
            if isinstance(operand, fx.Node):
                storage = self._storages_of.get(operand, self._storage(operand.meta["val"]))
                inner[_private.storage_identity(place.meta["val"])] = storage
        outer, self._storages, self._repeat = self._storages, inner, repeat
        self._add_nodes(repeat.body.aten)
        results: Any = body.output_node().args[0]
        self._values[node] = self._argument(results)
        for item in node.users:
            if item.meta.get("is_shown"):
                storage = self._storage(results[item.args[1]].meta["val"])
                outer[_private.storage_identity(item.meta["val"])] = storage
        self._storages, self._repeat = outer, None

    def _storage(self, example: Tensor) -> int:
        identity = _private.storage_identity(example)
        if identity not in self._storages:
            self._storages[identity] = next(self._storage_count)
        return self._storages[identity]

    def _traced(self, example: Any) -> native.Traced:
        if not isinstance(example, Tensor):
            return native.Traced.opaque("a result is not a tensor", None)
        if example.layout != torch.strided or example.is_nested:
            return native.Traced.opaque("a tensor is not dense", None)
        storage = self._storage(example)
        if id(example) not in self._layouts:
            numbers = (*example.shape, *example.stride(), example.storage_offset())
            reason = _why_opaque(example)
            if reason is None and any(self._symbols.depends_on_data(n) for n in numbers):
                reason = "a size depends on data"
            if reason is not None:
                return native.Traced.opaque(reason, storage)
            self._layouts[id(example)] = example, list(map(self._symbols.expr, numbers))
        (*layout, offset), rank = self._layouts[id(example)][1], example.dim()
        return native.Traced.tensor(
            _name(example.dtype), layout[:rank], storage, layout[rank:], offset
        )

    def _constant(self, node: fx.Node, value: Any) -> native.Value:
        if not isinstance(value, Tensor):
            raise UntranslatableError("it calls a nested graph, as torch.cond does")
        traced = self._traced(node.meta.get("val", value))
        with _private.unset_fake_temporarily():
            plain = _why_opaque(value) is None and value.dtype in (
                torch.float32,
                torch.bfloat16,
                torch.float16,
                torch.int64,
                torch.bool,
            )
            if plain and value.numel() <= _LARGEST_CONSTANT:
                elements = value.detach().flatten().clone().untyped_storage()
                return self.graph.add_constant(traced, bytes(elements.tolist()))
        self.extra_inputs.append(value)
        return self.graph.add_input(node.name, traced, False)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, fx.Node):
            return self._values[value]
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, _NAMED):
            return _name(value)
        if isinstance(value, Symbolic):
            return self._symbols.expr(value)
        if value is None or isinstance(value, float | str):
            return value
        if isinstance(value, int) and -(2**63) <= value < 2**63:
            return value
        raise UntranslatableError(f"an op takes the argument {value!r}")

    def _call(self, node: fx.Node) -> Any:
        op = node.target
        _mend_statistics(node)
        example: Any = node.meta.get("val")
        if op is operator.getitem:
            return self._argument(node.args[0])[node.args[1]]
        if isinstance(example, Symbolic) and self._symbols.knows(example):
            return self._symbols.expr(example)
        if not isinstance(op, _private.OpOverload):
            if isinstance(example, int | float):
                return example
            raise UntranslatableError(
                f"it calls {getattr(op, '__name__', op)}, which is not an ATen op"
            )

        schema = _private.schema_of(op)
        nested = [] if not schema.returns else [example] if len(schema.returns) == 1 else example
        results = [
            item for each in nested for item in (each if isinstance(each, list | tuple) else [each])
        ]
        bound = [] if self._repeat else self._bindings(results)
        values = iter(
            self.graph.add_node(
                str(op),
                self._arguments(node, schema),
                [self._traced(result) for result in results],
                module_paths.path_of(node, self._repeat),
                bound,
                not schema.returns or torch.Tag.nondeterministic_seeded in op.tags,
                len(schema.returns) == 1 and isinstance(example, list | tuple),
                _private.checkpoint_of(node),
            )
        )

        def regroup(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return [regroup(item) for item in each]
            value = next(values)
            return self._symbols.expr(each) if isinstance(each, Symbolic) else value

        return regroup(example) if schema.returns else None

    def _arguments(self, node: fx.Node, schema: Any) -> dict[str, Any]:
        given = dict(
            zip((parameter.name for parameter in schema.arguments), node.args, strict=False)
        )
        given |= node.kwargs
        arguments = {}
        for parameter in schema.arguments:
            value = given.get(parameter.name, parameter.default_value)
            if parameter.N and isinstance(value, int):  # One number may stand for a list of them.
                value = [value] * parameter.N
            arguments[parameter.name] = self._argument(value)
        if _private.is_autocast(node):
            arguments["is_autocast"] = True
        return arguments

    def _bindings(self, results: list[Any]) -> list[tuple[native.Expr, int, native.Source, int]]:
        """Where each symbol that these results are the first to have can be read."""
        bound = []
        for index, result in enumerate(results):
            places = [(result, native.Source.number, 0)]
            if (
                isinstance(result, Tensor)
                and result.layout == torch.strided
                and not result.is_nested
            ):
                places = [(n, native.Source.size, dim) for dim, n in enumerate(result.shape)]
                places += [(n, native.Source.stride, dim) for dim, n in enumerate(result.stride())]
                places.append((result.storage_offset(), native.Source.offset, 0))
            for number, source, dim in places:
                if (symbol := self._symbols.declare_late(number)) is not None:
                    bound.append((symbol, index, source, dim))
        return bound


def _mend_statistics(node: fx.Node) -> None:
    """On the CPU a norm's statistics have its weight's dtype, where tracing gives its input's."""
    aten: Any = torch.ops.aten
    place = {aten.native_layer_norm.default: 2, aten.native_group_norm.default: 1}.get(node.target)
    if place is not None and isinstance(weight := node.args[place], fx.Node):
        (result, *statistics), dtype = node.meta["val"], weight.meta["val"].dtype
        if result.is_cpu:
            node.meta["val"] = (result, *(x.to(dtype) for x in statistics))


def _spell_out_promotion(node: fx.Node) -> None:
    """Integers are compared with a Python float in the default dtype, which no result shows."""
    if getattr(node.target, "overloadpacket", None) not in _COMPARISONS:
        return
    x: Any = node.args[0]
    other = node.args[1].meta["val"] if isinstance(node.args[1], fx.Node) else node.args[1]
    if not isinstance(other, float | torch.SymFloat) or not isinstance(x, fx.Node):
        return
    example, dtype = x.meta["val"], torch.get_default_dtype()
    if not (example.is_floating_point() or example.is_complex()):
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(torch.ops.aten._to_copy.default, (x,), {"dtype": dtype})
        cast.meta = node.meta | {"val": example.to(dtype)}
        node.update_arg(0, cast)


def holds_list_ids(node: fx.Node) -> bool:
    """Whether all that reads this tensor takes it as the values of lists, with offsets."""

    def takes_as_list(user: Any) -> bool:
        if user.target is torch.ops.strop.transforms.default:
            if user.args[2] == [None]:  # One function of the values alone, such as a hash.
                return all(map(holds_list_ids, user.users))
            pairs = zip(user.args[1], user.args[2], strict=True)
            return any(values is node and offsets is not None for values, offsets in pairs)
        return "aten._embedding_bag" in str(user.target) and node in (user.args[1], *user.args[6:7])

    return bool(node.users) and all(map(takes_as_list, node.users))


def _name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _why_opaque(tensor: Tensor) -> str | None:
    if tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        return "a tensor is not dense"
    return None
