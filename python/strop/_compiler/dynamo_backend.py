"""Turns one graph that Dynamo captured into a call of the engine."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from strop import _private
from strop._common.errors import first_line
from strop._compiler import (
    dropout,
    effects,
    encoder_padding,
    module_paths,
    passed_inputs,
    training,
    undecomposed_ops,
)
from strop._compiler.translation import InputFacts, Translation, holds_list_ids
from strop._native import native


@dataclass(eq=False)
class Capture:
    """One captured graph, as `explain` tells of it. It lives as long as Dynamo keeps the graph."""

    module: "weakref.ref[nn.Module] | None"  # Whose code was running.
    parameters: "list[weakref.ref[Tensor]]"
    graph_break: str | None
    executable: native.Executable | None = None
    # For torch.compile's calls.
    cache: native.ModuleCache = field(default_factory=native.ModuleCache)
    # For other backends; there is a graph only if it changes nothing and returns no view.
    graph: fx.GraphModule | None = None
    aten: fx.GraphModule | None = None  # The same, with no op that works in place.
    is_state: list[bool] = field(default_factory=list)  # Of each input.
    sizes: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


captures: "weakref.WeakSet[Capture]" = weakref.WeakSet()


@dataclass
class StoredProgram:
    """All that a later process needs to run a graph."""

    aten: bytes  # For the engine.
    graph: bytes  # Dynamo's, for a call that the engine fails.
    graph_break: str | None
    passed_on: dict[int, int]


@dataclass
class Made:
    """What became of the graph of the capture in progress."""

    is_wanted_stored: bool = False
    trains: bool = False
    is_brief: bool = False  # It was never spelled out op for op, so no other backend can take it.
    aten: bytes | None = None
    program: Callable[[], StoredProgram | None] = lambda: None  # Raises if it cannot be stored.


class DynamoBackend:
    def __init__(self) -> None:
        self.__name__ = "strop"
        self.made = Made()
        self._list_sources: set[str] = set()

    def take_list_sources(self) -> set[str]:
        """The inputs of the latest graph that were only read as the ids of lists.

        A capture for each mix of empty, single and longer lists would never end.
        """
        sources, self._list_sources = self._list_sources, set()
        return sources

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        effects.require_one_stream(graph)
        if _private.compatibility.why_all_is_eager is None:
            with _private.compatibility.or_give_up():
                return self._captured(graph, inputs)
        return graph.forward

    def _captured(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        _private.tighten_guards()
        encoder_padding.zero_encoder_padding(graph)
        module = _private.captured_scope()["L"].get("self")
        if isinstance(module, nn.Module):
            module_paths.quote_odd_names(graph.graph, module)
        capture = Capture(
            weakref.ref(module) if isinstance(module, nn.Module) else None,
            [weakref.ref(x) for x in inputs if isinstance(x, nn.Parameter)],
            _private.graph_break_reason(graph),
        )
        captures.add(capture)
        passed_on, made = passed_inputs.take_out(graph), self.made
        made.aten = None
        run = self._runner(graph, inputs, capture)

        def program() -> StoredProgram:
            if made.aten is None:
                raise _private.UnportableError(
                    "its graph writes to an input, returns a view of one, or is not the engine's"
                )
            return StoredProgram(
                made.aten, _private.pack_graph(graph), capture.graph_break, passed_on
            )

        if made.is_wanted_stored:
            made.program = program
        return passed_inputs.passing_on(run, passed_on)

    def load(self, program: StoredProgram) -> Callable[..., Any]:
        executable = native.Executable(native.Graph.from_bytes(program.aten), True)
        capture, packed = Capture(None, [], program.graph_break, executable), program.graph
        captures.add(capture)
        graph = functools.cache(lambda: _private.with_layers_inlined(_private.unpack_graph(packed)))
        run = functools.partial(executable.run, capture.cache)
        return passed_inputs.passing_on(_with_replay(run, graph, capture), program.passed_on)

    def _runner(
        self, graph: fx.GraphModule, inputs: Sequence[Any], capture: Capture
    ) -> Callable[..., Any]:
        whole = functools.cache(lambda: _private.with_layers_inlined(graph))
        try:
            return _with_replay(self._compile(graph, inputs, capture), whole, capture)
        except _private.RESTARTS:
            raise
        except Exception as error:
            refusal = f"the graph runs in torch, because {first_line(error)}"
        capture.executable = self.made.aten = None
        effects.restore_checkpoints(whole())

        def run_in_torch(*args: Any) -> Any:
            capture.cache.count_eager(refusal)
            return whole().forward(*args)

        return run_in_torch

    def _compile(
        self, graph: fx.GraphModule, inputs: Sequence[Any], capture: Capture
    ) -> Callable[[tuple[Any, ...]], Any]:
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        self.made.trains = trains
        sources = [_private.input_source(node) for node in graph.graph.find_nodes(op="placeholder")]
        facts = [
            InputFacts(module_paths.dotted(source), isinstance(x, nn.Parameter))
            for source, x in zip(sources, inputs, strict=True)
        ]
        sizes = _private.size_places(graph)
        calls: list[Callable[[Sequence[Any]], list[Any]]] = []
        traced: list[fx.GraphModule] = []

        def compiler(aten: fx.GraphModule) -> Callable[[Sequence[Any]], list[Any]]:
            translation = Translation(aten, facts)
            traced.append(aten)
            if len(nodes := aten.graph.find_nodes(op="placeholder")) == len(sources):
                pairs = zip(sources, nodes, strict=True)
                self._list_sources = {source for source, node in pairs if holds_list_ids(node)}
            if self.made.is_wanted_stored and not translation.extra_inputs:
                self.made.aten = translation.graph.to_bytes()
            capture.executable = native.Executable(translation.graph, True)
            run, cache, extra = capture.executable.run, capture.cache, translation.extra_inputs
            if extra:
                calls.append(lambda args: run(cache, [*args, *extra]))
            else:
                calls.append(functools.partial(run, cache))
            return calls[0]

        with (
            undecomposed_ops.whole_resizes(),
            undecomposed_ops.autocast_encoder_layers(),
            undecomposed_ops.whole_sparse_gradients(),
            dropout.tracing_dropout() if trains else nullcontext(),
        ):
            aten = _private.functionalise_layers(graph, inputs, effects.require_functional)
            if aten is None:
                graph = _private.with_layers_inlined(graph)
                effects.require_functional(graph)
                functional = _private.functionalise(graph, inputs, compiler)
            else:
                self.made.is_brief = True
                _private.admit_single_batch(graph)
                return compiler(aten)
        if isinstance(functional, _private.Joint):
            effects.require_no_repeated_write(graph, functional.written)
            undecomposed_ops.restore_sparse_gradients(functional.graph.graph)
            program = training.Program(graph, functional, facts, capture.cache)
            capture.executable = program.trainable.forward()
            return program
        if functional.is_whole:
            _private.admit_single_batch(graph)
            capture.graph, capture.aten, capture.sizes = graph, traced[0], sizes
            capture.is_state = [
                isinstance(x, nn.Parameter) or "_buffers[" in source
                for source, x in zip(sources, inputs, strict=True)
            ]
            return calls[0]
        self.made.aten = None

        def run_and_write(args: tuple[Any, ...]) -> Any:
            # Dynamo does not notice that inputs overlap in this call and did not in the first.
            native.require_unshared(args, functional.mutated)
            return functional.run(*args)

        return run_and_write


class _Replay(fx.Interpreter):
    """Runs Dynamo's graph in torch, and names the module in which an op fails."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        try:
            return super().run_node(node)
        except Exception as error:
            module_paths.name_node(error, node)
            raise


def _general(failure: native.Failure) -> str:
    """Without the numbers, so that a stream of bad inputs makes one reason and not many."""
    path, _, cause = first_line(failure).partition(": ")
    return f"{path}: {re.sub(r'(?<![a-z0-9])-?[0-9]+', 'N', cause)}" if cause else path


def _with_replay(
    run: Callable[[tuple[Any, ...]], Any], graph: Callable[[], fx.GraphModule], capture: Capture
) -> Callable[..., Any]:
    """A call that the engine fails has changed nothing, so torch runs it again.

    Bad input then raises exactly what eager raises, and anything else gets the right result.
    """

    def call(*args: Any) -> Any:
        try:
            if _private.tracks_tangents():
                raise native.Failure("it needs forward-mode derivatives")
            delegate = getattr(native.current_hook(), "delegate", None)
            if delegate is not None and (results := delegate(capture, args)) is not None:
                return results
            return run(args)
        except native.Failure as failure:
            capture.cache.count_eager(f"the engine gave the call to torch: {_general(failure)}")
        return _Replay(graph()).run(*args)

    return call


# The entry point of `torch.compile(backend="strop")`.
backend = DynamoBackend()
