"""A traced layer that others may repeat: what they must be like, and what a repeat does."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from strop._private.layers import sources
from strop._private.layers.operands import (
    SEQUENCES,
    Operands,
    Variable,
    is_tensor,
    layout_of,
    node_of,
)
from strop._private.layers.recording import IndexUse, Recording
from strop._private.layers.repeats import Body, Repeat, repeat_layer
from strop._private.layers.twins import Likeness, Path, TwinGuard, require
from strop._private.tensors import before_idle_casts, storage_identity

_GLOBALS = ("NewGlobalVariable", "PythonModuleVariable")


def current_modes() -> tuple[Any, ...]:
    casts = [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch._C._len_torch_function_stack(), *casts


@dataclass
class Witness:
    """A call of a layer that Dynamo traced."""

    given: list[Variable]  # The layer, and its arguments.
    keywords: tuple[str, ...]
    modes: tuple[Any, ...]
    module: str  # As Dynamo describes it.
    recording: Recording = field(init=False)
    written: dict[Variable, dict[str, Variable]] = field(init=False)  # By the trace, at its end.

    def operands(self) -> Operands:
        return Operands(self.given, (*self.keywords, self.modes))


@dataclass
class _Own:
    """An object of the template's own, such as the layer itself or its part of a KV cache."""

    witness: Variable
    variable: Variable
    pending: dict[str, Variable]  # What the trace had written to it before.
    described: Operands
    guard: TwinGuard | None = None


@dataclass
class _Match:
    """What a repeat has in place of the template's tensors, objects and indices."""

    tensors: dict[fx.Node, Variable] = field(default_factory=dict)
    objects: dict[int, Variable] = field(default_factory=dict)
    likenesses: dict[int, Likeness] = field(default_factory=dict)
    indices: dict[str, Any] = field(default_factory=dict)


def _pending(tx: Any, variable: Variable) -> dict[str, Variable]:
    return dict(tx.output.side_effects.store_attr_mutations.get(variable, {}))


def written_so_far(tx: Any) -> dict[Variable, dict[str, Variable]]:
    return {x: _pending(tx, x) for x in tx.output.side_effects.store_attr_mutations}


def _item(tx: Any, use: IndexUse, index: Any) -> Variable:
    key = variables.ConstantVariable.create(index)
    if type(use.container) is not variables.ConstDictVariable:
        require(
            type(index) is int and 0 <= index < len(use.container.items), "an index is too large"
        )
    elif use.method == "__getitem__":
        is_there = use.container.call_method(tx, "__contains__", [key], {})
        require(is_there.as_python_constant(), "a key is missing")
    return use.container.call_method(tx, use.method, [key, *use.rest], {}).realize()


class Template:
    """Made before the layer is traced, told of each use of an index, and then finished."""

    def __init__(
        self,
        tx: Any,
        witness: Witness,
        call: Witness,
        names: frozenset[str] | None,
        mutated: list[Variable],
    ) -> None:
        self.witness, self.call = witness, call
        self.indices: dict[str, tuple[int, Path, Any, Any]] = {}  # With the two layers' values.
        self._tx, self._names, self._mutated = tx, names, mutated
        self._own: dict[int, _Own] = {}
        self._varying: set[fx.Node] = set()
        self._uses: list[tuple[IndexUse, Operands | None]] = []
        self._written: set[int] = set()  # The dictionaries that it writes to under its index.
        self._before = written_so_far(tx)
        self._between = self._changed_since(witness)
        self._operands, shown = call.operands(), witness.operands()
        require(shown.key == self._operands.key, "the arguments differ")
        self._learn(self._operands, shown)

    def _learn(self, operands: Operands, shown: Operands | None) -> None:
        """Notes which operands are not the witness's."""
        for i, tensor in enumerate(operands.tensors):
            if shown is None or node_of(shown.tensors[i]) is not node_of(tensor):
                self._varying.add(node_of(tensor))
        for witness, variable in zip(shown.objects, operands.objects, strict=True) if shown else ():
            if witness is variable or id(variable) in self._own:
                continue
            pending = _pending(self._tx, variable)
            own = _Own(witness, variable, pending, Operands(pending.values(), pending))
            self._own[id(variable)] = own
            self._learn(own.described, None)
            require(type(variable).__name__ in sources.PLAIN_OBJECTS, "an object is special")
            if variable.source is not None or witness.source is not None:
                likeness = self._likeness(own, None)
                for path, (first, second) in likeness.indices.items():
                    name = sources.name_at(variable, path)
                    self.indices[name] = id(variable), path, first, second

    def _likeness(self, own: _Own, other: Variable | None) -> Likeness:
        row = [own.witness, own.variable] + [other] * (other is not None)
        require(len({sources.place_of(self._tx, x)[0] for x in row}) == 1, "they are held apart")
        witness, template, *others = (x.value for x in row)
        likeness = Likeness(self._names, witness, template, others)
        tracked, changed = self._tx.output.side_effects.id_to_variable, set(map(id, self._mutated))
        for members in list(likeness.members.values())[1:]:
            require(id(tracked.get(id(members[-1]))) not in changed, "the trace wrote to a part")
        return likeness

    def note(self, use: IndexUse) -> None:
        if use.test is not None:
            return self._uses.append((use, None))
        use.container = use.container.realize()
        kind = type(use.container)
        is_dict = kind is variables.ConstDictVariable
        require(
            is_dict or (kind in SEQUENCES and use.method == "__getitem__"), "it is no container"
        )
        require(not self.call.recording.has_made(use.container), "it indexes what it made")
        require(id(use.container) in self.witness.recording.touched, "it has its own container")
        is_written = any(
            x.container is use.container and x.method == "__setitem__" for x, _ in self._uses
        )
        if use.method == "__setitem__":
            return self._uses.append((use, None))
        require(not is_written, "it reads what it wrote")
        require(not Operands(use.rest).tensors, "a default is a tensor")
        found, shown = Operands([use.result.realize()]), None
        if found.objects:
            shown = Operands([_item(self._tx, use, self.indices[use.index][2])])
            require(shown.key == found.key, "the items differ")
        self._learn(found, shown)
        return self._uses.append((use, found))

    def finish(self, result: Variable, start: int) -> None:
        """`start` is where the layer's mutations begin in the capture's list."""
        recording, witness = self.call.recording, self.witness.recording
        require(recording.refusal is None, str(recording.refusal))
        require(not recording.generators & witness.generators, "it draws from a generator")
        require(not recording.misused, "it computes with an index")
        require(_steps(witness.nodes) == _steps(recording.nodes), "the witness did other things")
        require(self.call.operands().key == self._operands.key, "it changes an argument")
        self._written = {id(x.container) for x, _ in self._uses if x.method == "__setitem__"}
        for container in self._written:
            uses = sum(id(x.container) == container for x, _ in self._uses)
            require(recording.loads[container] == uses, "it does more with a dictionary")
        for variable in self._mutated[start:]:
            is_known = id(variable) in self._own or id(variable) in self._written
            is_known = (
                is_known or recording.has_made(variable) or self._is_as(self._before, variable)
            )
            require(is_known, f"it writes to a {type(variable).__name__}")
        require(self._between <= self._written, "what the witness read has changed")
        require(not witness.touched & self._own.keys(), "the witness touched its objects")
        for own in self._own.values():
            require(not sources.has_identity_guard(self._tx, own.variable), "its identity counts")
        for name, (key, path, *_) in self.indices.items():
            read = sources.read_as(self._tx, self._own[key].variable, path)
            require(read <= self.indices.keys(), f"{name} was read in another way")

        self._result = result
        self._stores = [
            (key, name, value, self._tx.output.side_effects.attr_mutation_kinds[own.variable][name])
            for key, own in self._own.items()
            for name, value in _pending(self._tx, own.variable).items()
            if own.pending.get(name) is not value
        ]
        self._inside = set(recording.nodes)
        self._results: dict[fx.Node, Variable] = {}
        self._handed_on: dict[fx.Node, Variable] = {}
        stored = [x.rest[0] for x, _ in self._uses if x.method == "__setitem__"]
        for value in (result, *(store[2] for store in self._stores), *stored):
            self._rebuilt(
                value, self._note_result, {key: x.variable for key, x in self._own.items()}
            )
        self._inputs = [x for x in _read_by(recording.nodes) if x not in self._inside]
        self._inputs += [x for x in self._handed_on if x not in self._inputs]
        self._find_members()
        seen = set(_read_by(witness.nodes))
        require(not seen & {*self._varying, *self._members}, "the witness read its tensors")
        shared = {x for x in _read_by(recording.nodes) if x not in self._inside and is_tensor(x)}
        require(shared <= {*seen, *self._varying, *self._members}, "it has a tensor from elsewhere")
        self._body = Body(fx.GraphModule({}, self._body_graph()), self.call.module, self.call.modes)
        for call in (self.witness, self.call):
            for node in call.recording.nodes:
                node.meta["could_repeat"] = Repeat(self._body, call.module)

    def _note_result(self, tensor: Variable) -> Variable:
        node = before_idle_casts(node_of(tensor))
        (self._results if node in self._inside else self._handed_on)[node] = tensor
        return tensor

    def _find_members(self) -> None:
        """The inputs that belong to the template's own objects."""
        self._members: dict[fx.Node, tuple[int, int]] = {}
        for key, own in self._own.items():
            members = self._likeness(own, None).members if own.variable.source else {}
            for node in self._inputs:
                if (tensor := sources.real_tensor(node)) is not None and id(tensor) in members:
                    require(sources.lies_in(node, own.variable), "a tensor was found elsewhere")
                    require(node not in self._varying, "it is given its own tensor")
                    self._members[node] = key, id(tensor)

    def _body_graph(self) -> fx.Graph:
        graph, copies = fx.Graph(), {}
        for node in self._inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["example_value"] = node.meta["example_value"]
        for node in self.call.recording.nodes:
            require(node.op in ("call_function", "call_method"), "it has a subgraph or a constant")
            require(not node.meta.get("unbacked_bindings"), "a size depends on data")
            require(node.target is not torch._transformer_encoder_layer_fwd, "it is one op")
            same = before_idle_casts(node)
            copies[node] = (
                graph.node_copy(node, copies.__getitem__) if same is node else copies[same]
            )
        require(all(node.op != "get_attr" for node in self._inputs), "it has a subgraph")
        graph.output(tuple(copies[node] for node in self._results))
        read, made = (
            [
                storage_identity(x)
                for n in nodes
                if isinstance(x := n.meta["example_value"], torch.Tensor)
            ]
            for nodes in (self._inputs, self._results)
        )
        require(len(set(made) - set(read)) == len(made), "a result shares its memory")
        for node in self._results:
            layout_of(node.meta["example_value"])
            require(not free_unbacked_symbols(node.meta["example_value"]), "it depends on data")
        return graph

    def _rebuilt(self, value: Variable, tensor: Any, objects: dict[int, Variable]) -> Variable:
        """What the template made or handed on, as it is for a repeat."""
        source = vars(value).get("source")
        require(source is None or source.name not in self.indices, "it hands on an index")
        value = value.realize()
        kind = type(value)
        if kind is variables.TensorVariable:
            return tensor(value)
        if issubclass(kind, variables.ConstantVariable):
            return variables.ConstantVariable.create(value.value) if source else value
        if kind is variables.TupleVariable:
            return kind([self._rebuilt(item, tensor, objects) for item in value.items])
        is_size = kind is variables.SymNodeVariable and type(value.sym_num) is torch.SymInt
        require(is_size or id(value) in objects, "it hands on an object")
        return objects.get(id(value), value)

    def _is_as(self, before: dict[Variable, dict[str, Variable]], variable: Variable) -> bool:
        """Whether all that was written to an object, such as a context variable, was undone."""
        if type(variable).__name__ not in sources.PLAIN_OBJECTS:
            return False
        tables = before.get(variable, {}), _pending(self._tx, variable)
        old, new = (Operands(table.values(), table) for table in tables)
        members = ([*map(id, x.tensors), *map(id, x.objects)] for x in (old, new))
        return old.key == new.key and next(members) == next(members)

    def _changed_since(self, call: Witness) -> set[int]:
        """The addresses of what the call may have read, and has been written to since."""
        return {
            id(x)
            for x in self._mutated[call.recording.end :]
            if (id(x) in call.recording.touched or type(x).__name__ in _GLOBALS)
            and not self._is_as(call.written, x)
        }

    def match(self, call: Witness) -> _Match:
        """Changes nothing but guards. Raises `UnlikeError` unless the call is a repeat."""
        match = _Match()
        self._bind(self._operands, call.operands(), match)
        require(self._changed_since(self.call) <= self._written, "what it read has changed")
        for use, found in self._uses:
            index = match.indices[use.index]
            if use.test is not None:
                require(use.test(index) == use.test(self.indices[use.index][3]), "a test differs")
            elif found is not None:
                self._bind(found, Operands([_item(self._tx, use, index)]), match)
        return match

    def _bind(self, mine: Operands, theirs: Operands, match: _Match) -> None:
        require(mine.key == theirs.key, "the operands differ")
        for old, new in zip(mine.tensors, theirs.tensors, strict=True):
            known = match.tensors.setdefault(
                node_of(old), new if node_of(old) in self._varying else old
            )
            require(node_of(known) is node_of(new), "sharing differs")
        for old, new in zip(mine.objects, theirs.objects, strict=True):
            if (own := self._own.get(id(old))) is None or id(old) in match.objects:
                require(match.objects.get(id(old), old) is new, "sharing differs")
                continue
            require(id(new) not in self.call.recording.touched, "the template touched its objects")
            require(not any(x is new for x in match.objects.values()), "two objects are one")
            match.objects[id(old)] = new
            pending = _pending(self._tx, new)
            self._bind(own.described, Operands(pending.values(), pending), match)
            if old.source is not None or new.source is not None:
                likeness = match.likenesses[id(old)] = self._likeness(own, new)
                for name, (key, path, *_) in self.indices.items():
                    if key == id(old):
                        match.indices[name] = likeness.indices[path][2]

    def repeat(self, match: _Match, module: str) -> Variable:
        tx, tensors = self._tx, match.tensors
        for key, likeness in match.likenesses.items():
            own = self._own[key]
            own.guard = own.guard or sources.guard_twins(tx, own.witness, own.variable, self._names)
            if (place := sources.place_of(tx, match.objects[key])[1]) in own.guard.keys[2:]:
                continue
            own.guard.keys.append(place)
            for path, row in likeness.indices.items():
                own.guard.indices.setdefault(path, row[:2]).append(row[2])
        moved: dict[Any, Any] = {}
        for node, (key, address) in self._members.items():
            moved[self._own[key].variable.source] = match.objects[key].source
            tensor = match.likenesses[key].members[address][2]
            tensors[node] = sources.input_like(tx, node, tensor, moved)
        operands = [
            (
                tensors[node].as_proxy()
                if node in tensors
                else fx.Proxy(node, tx.output.current_tracer)
            )
            for node in self._inputs
        ]
        proxy = tx.output.create_proxy("call_function", repeat_layer, tuple(operands), {})
        examples = tuple(sources.fake_like(node.meta["example_value"]) for node in self._results)
        proxy.node.meta.update(repeat=Repeat(self._body, module), example_value=examples)
        for i, (node, old) in enumerate(self._results.items()):
            item = tx.output.create_proxy("call_function", operator.getitem, (proxy, i), {})
            tensors[node] = sources.tensor_like(tx, old, item, examples[i])

        def rebuilt(value: Variable) -> Variable:
            return self._rebuilt(
                value, lambda x: tensors.get(before_idle_casts(node_of(x)), x), match.objects
            )

        for key, name, value, kind in self._stores:
            tx.output.side_effects.store_attr(match.objects[key], name, rebuilt(value), kind)
        for use, _ in self._uses:
            if use.method == "__setitem__":
                index = variables.ConstantVariable.create(match.indices[use.index])
                use.container.call_method(tx, use.method, [index, rebuilt(use.rest[0])], {})
        return rebuilt(self._result)


def _read_by(nodes: list[fx.Node]) -> dict[fx.Node, None]:
    return {each: None for node in nodes for each in node.all_input_nodes}


def _steps(nodes: list[fx.Node]) -> list[Any]:
    """Sizes are left out, since the first layer to need one works it out for all."""
    return [
        (node.target, repr(fx.map_arg((node.args, node.kwargs), lambda _: None)))
        for node in nodes
        if is_tensor(node)
    ]
