"""Calls with gradients: builds their programs, and replays them where only torch will do."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from strop import _private
from strop._compiler import dropout
from strop._compiler.translation import InputFacts, Translation
from strop._native import native


def _sources(joint: _private.Joint) -> Iterator[list[int]]:
    """For each result, the differentiable ones that it is computed from, with none between."""
    outputs: Any = joint.graph.graph.output_node().args[0]
    numbers = {outputs[i]: i for i, each in enumerate(joint.results) if each.is_differentiable}
    nearest: dict[fx.Node, set[int]] = {}
    for node in joint.graph.graph.nodes:
        nearest[node] = set().union(
            *({numbers[x]} if x in numbers else nearest[x] for x in node.all_input_nodes)
        )
    for output, result in zip(outputs, joint.results, strict=False):
        yield sorted(nearest[output]) if result.is_differentiable else []


def translate_joint(
    joint: _private.Joint, facts: Sequence[InputFacts], conditions: Any = None
) -> tuple[native.Trainable, list[Tensor]]:
    """Also gives the tensors that the programs take after the model's inputs."""
    translation = Translation(joint.graph, facts, conditions, joint.tangents)
    inputs = len(facts) + len(translation.extra_inputs)
    results = []
    for given, sources in zip(joint.results, _sources(joint), strict=True):
        result = native.Result()
        result.is_differentiable, result.is_returned = given.is_differentiable, given.is_returned
        result.is_detached, result.sources = given.is_detached, sources
        if given.written is not None:
            result.written = given.written
        if given.viewed_input is not None:
            result.base = given.viewed_input
        if given.viewed_result is not None:
            result.base = inputs + given.viewed_result
        results.append(result)
    return native.Trainable(translation.graph, results, joint.varied), translation.extra_inputs


class Program:
    """One of Dynamo's graphs, for calls with gradients."""

    def __init__(
        self,
        graph: fx.GraphModule,
        joint: _private.Joint,
        facts: Sequence[InputFacts],
        cache: native.ModuleCache,
    ) -> None:
        self.trainable, self._extra = translate_joint(joint, facts)
        self._graph, self._results, self._cache = graph, joint.results, cache
        self._written = joint.written
        self._has_dropout = dropout.has_dropout(joint.graph.graph)
        nodes = joint.graph.graph.nodes
        examples = _private.tree_flatten([node.meta.get("val") for node in nodes])[0]
        devices = {x.device for x in examples if isinstance(x, Tensor)} | {torch.device("cpu")}
        is_random = any(
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes
        )
        self._generators = [_generator_of(device) for device in devices if is_random]
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {device.type for device in devices}
            if torch.amp.is_autocast_available(kind)
        ]

    def __call__(self, args: tuple[Any, ...]) -> list[Any]:
        if self._has_dropout and native.may_repeat_a_call_without_gradients():
            raise native.Failure("a reentrant checkpoint must repeat torch's own dropout")
        if self._generators and _private.is_in_cuda_graph():
            raise native.Failure("a CUDA graph is being captured")
        if self._written:
            native.require_unshared(args, self._written)
        states = [generator.get_state() for generator in self._generators]
        cache = native.current_cache() or self._cache
        replay = functools.partial(self._gradients, states, cache)
        return self.trainable.run(self._cache, (*args, *self._extra), replay)

    @contextlib.contextmanager
    def _as_in_the_call(self, states: list[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, state in zip(self._generators, states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for settings in self._autocasts:
                stack.enter_context(torch.autocast(*settings))
            if self._has_dropout:
                stack.enter_context(dropout.dropout_in_torch())
            with torch.enable_grad():
                yield

    def _replay(self, inputs: list[Any], states: list[Tensor]) -> list[Any]:
        """The inputs and then the results, as the forward program has them, with their history."""
        with self._as_in_the_call(states):
            # Through views, the gradients are this call's alone, and nobody's hooks see them.
            inputs = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in inputs]
            args = inputs[: len(inputs) - len(self._extra)]
            for i in self._written:
                args[i] = args[i].clone()
            results = [*(args[i] for i in self._written), *self._graph.forward(*args)]
        for view, facts in list(zip(results, self._results, strict=False)):
            if facts.viewed_result == len(results):
                results.append(_private.base_of(view))
        return [*inputs, *results]

    @torch.compiler.disable
    def _gradients(
        self,
        states: list[Tensor],
        cache: native.ModuleCache,
        inputs: list[Any],
        tangents: list[Tensor | None],
        wanted: list[int],
        cuts: list[int],
        reason: str,
    ) -> Sequence[Tensor | None]:
        cache.count_replay(reason)
        values = self._replay(inputs, states)
        results = values[len(inputs) :]
        given = {i: x for i, x in enumerate(tangents) if x is not None and results[i].requires_grad}
        if not given or not wanted:
            return [None] * len(wanted)
        with contextlib.ExitStack() as stack:
            for cut in (results[i] for i in cuts):
                stop = functools.partial(_without, cut.output_nr)
                stack.callback(cut.grad_fn.register_prehook(stop).remove)
            return torch.autograd.grad(
                [results[i] for i in given],
                [values[place] for place in wanted],
                list(given.values()),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )


def _without(number: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if i == number else x for i, x in enumerate(gradients))


def _generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator
