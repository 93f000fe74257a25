"""Steps in where Dynamo calls a module, to trace a layer or to repeat one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from strop._private import compatibility
from strop._private.layers import sources
from strop._private.layers.operands import Variable
from strop._private.layers.recording import Recording
from strop._private.layers.template import Template, Witness, current_modes, written_so_far
from strop._private.layers.twins import UnlikeError, unless_unlike
from strop._private.names import readable

FEWEST_LAYERS = 4
_MOST_REFUSALS = 4


@dataclass
class _Family:
    """The modules of one class in one container."""

    witnesses: list[tuple[Witness, frozenset[str] | None]] = field(default_factory=list)
    templates: list[Template] = field(default_factory=list)
    settings: set[Any] = field(default_factory=set)  # Numbers that differ, and are no indices.
    refusals: int = 0


@dataclass
class _Trace:
    families: dict[Any, _Family] = field(default_factory=dict)
    mutated: list[Variable] = field(default_factory=list)
    is_in_layer: bool = False

    def family_of(self, tx: Any, layer: Variable) -> _Family | None:
        if self.is_in_layer or tx.output.current_tracer is not tx.output.root_tracer:
            return None
        try:
            holder, kind = sources.place_of(tx, layer)[0], type(layer.value)
        except UnlikeError:
            return None
        siblings = sources.siblings_of(tx, holder)
        if not layer.value._modules or sum(type(x) is kind for x in siblings) < FEWEST_LAYERS:
            return None
        family = self.families.setdefault((holder, kind), _Family())
        return family if family.refusals < _MOST_REFUSALS else None

    def call(
        self, tx: Any, family: _Family, call: Witness, trace: Callable[[], Variable]
    ) -> Variable:
        for known in family.templates:
            with unless_unlike(call.module):
                match = known.match(call)
                break
        else:
            return self._traced(tx, family, call, trace)
        return known.repeat(match, call.module)

    def _template(self, tx: Any, family: _Family, call: Witness) -> Template | None:
        for witness, names in reversed(family.witnesses):
            with unless_unlike(call.module):
                template = Template(tx, witness, call, names, self.mutated)
                if not any(path in family.settings for _, path, *_ in template.indices.values()):
                    return template
        return None

    def _traced(
        self, tx: Any, family: _Family, call: Witness, trace: Callable[[], Variable]
    ) -> Variable:
        output, layer, start = tx.output, call.given[0], len(self.mutated)
        template = self._template(tx, family, call)
        recording = call.recording = (
            Recording() if template is None else Recording(template.indices, template.note)
        )
        last, effects = next(reversed(output.graph.nodes), None), _other_effects(output)
        self.is_in_layer = True
        try:
            with recording.watching():
                result = trace()
        finally:
            self.is_in_layer = False
        recording.nodes, recording.end = _nodes_after(output.graph, last), len(self.mutated)
        call.written = written_so_far(tx)
        if _other_effects(output) != effects:
            recording.refusal = "it draws in Python, adds a hook or changes a mode"
        family.witnesses.append((call, sources.attributes_read(tx, layer)))
        if template is not None:
            family.settings |= {template.indices[name][1] for name in recording.misused}
            family.refusals += 1
            with unless_unlike(call.module):
                template.finish(result, start)
                family.templates.append(template)
                family.refusals -= 1
        return result


def _other_effects(output: Any) -> tuple[Any, ...]:
    return len(output.random_calls), len(output.side_effects.tensor_hooks), current_modes()


def _nodes_after(graph: fx.Graph, last: fx.Node | None) -> list[fx.Node]:
    nodes = list(graph.nodes)
    return [
        x for x in nodes[0 if last is None else nodes.index(last) + 1 :] if x.op != "placeholder"
    ]


@contextlib.contextmanager
def repeating_layers() -> Iterator[None]:
    """For one capture. Other versions of torch trace every layer."""
    if not compatibility.HAS_SHORT_CUTS:
        yield
        return
    traces: dict[int, tuple[Any, _Trace]] = {}  # Dynamo may start again, with a new graph.
    call_module = UnspecializedNNModuleVariable.call_function
    check_effect = SideEffects.check_allowed_side_effect

    def trace_of(output: Any) -> _Trace:
        if id(output) not in traces:
            traces[id(output)] = output, _Trace()
        return traces[id(output)][1]

    def call(layer: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        trace = trace_of(tx.output)
        if (family := trace.family_of(tx, layer)) is None:
            return call_module(layer, tx, args, kwargs)
        name = readable(layer.get_nn_module_stack_source().name)
        given = Witness([layer, *args, *kwargs.values()], tuple(kwargs), current_modes(), name)
        return trace.call(tx, family, given, lambda: call_module(layer, tx, args, kwargs))

    def note_effect(effects: SideEffects, variable: Variable) -> bool:
        trace_of(effects.output_graph_weakref()).mutated.append(variable.unwrap())
        return check_effect(effects, variable)

    with (
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", call),
        mock.patch.object(SideEffects, "check_allowed_side_effect", note_effect),
    ):
        try:
            yield
        finally:
            traces.clear()
