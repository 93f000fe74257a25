"""Hands a module's captured graphs to another backend, for as long as that is right."""

import copy
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from strop._common.errors import first_line
from strop._compiler import Capture
from strop._native import native
from strop._tuning.backends import PEERS, Backend, Call, reads_in_place
from strop._tuning.result_layouts import Layouts
from strop._tuning.screening import Screen, are_finite


class Frozen(nn.Module):
    """A captured graph with its weights inside, as a function of the other tensors."""

    def __init__(self, capture: Capture, args: Sequence[Any], in_place: bool) -> None:
        super().__init__()
        assert capture.graph is not None
        self.free = [
            i for i, x in enumerate(args) if isinstance(x, Tensor) and not capture.is_state[i]
        ]
        self.numbers: dict[int, Any] = {}  # Those that are not sizes of the inputs.
        self.dynamic: list[dict[int, Any]] = [{} for _ in self.free]
        self.body = fx.GraphModule(capture.graph, copy.deepcopy(capture.graph.graph))
        self._sizes: dict[int, tuple[int, int]] = {}
        self._count = len(args)
        for i, x in enumerate(args):
            if capture.is_state[i] and isinstance(x, Tensor):
                if in_place:
                    self.register_buffer(f"weight{i}", x)
                else:
                    self.register_parameter(f"weight{i}", nn.Parameter(x.detach().clone(), False))
            elif not isinstance(x, Tensor):
                place = next(
                    (each for each in capture.sizes.get(i, ()) if each[0] in self.free), None
                )
                if place is None:
                    self.numbers[i] = x
                else:
                    self._sizes[i] = self.free.index(place[0]), place[1]
        for position, dim in (place for places in capture.sizes.values() for place in places):
            if position in self.free:
                self.dynamic[self.free.index(position)][dim] = torch.export.Dim.AUTO

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        args = dict(zip(self.free, inputs, strict=True)) | self.numbers
        args |= {i: inputs[k].shape[dim] for i, (k, dim) in self._sizes.items()}
        return tuple(
            self.body(
                *(args[i] if i in args else getattr(self, f"weight{i}") for i in range(self._count))
            )
        )


@dataclass
class _Built:
    call: Call
    free: list[int]
    numbers: dict[int, Any]
    weights: dict[int, Tensor]  # The fingerprints look here.
    fingerprints: native.Fingerprints
    ranges: list[tuple[int, int, int, int]]  # Input, dimension, and the sizes it was checked on.
    results: list[tuple[torch.dtype, torch.device, int]]
    screen: Screen
    layouts: Layouts


class Delegate:
    """While `is_open`, graphs are built for as they come. Afterwards the engine runs what is new.

    A backend that was chosen elsewhere has `tolerance`: it may build for as many graphs as it did
    there, and each is checked against the graph itself at every size outside those checked so far.
    """

    def __init__(
        self, backend: Backend, builds: int | None = None, tolerance: float | None = None
    ) -> None:
        self.backend = backend
        self.is_open = builds is None
        self.builds = 0
        self.calls = 0
        self.idleness = native.Idleness.unsuitable_graphs  # Why it last left a call alone.
        self._most_builds, self._tolerance = builds or 0, tolerance
        self._built: weakref.WeakKeyDictionary[Capture, _Built | None] = weakref.WeakKeyDictionary()
        self._building = threading.Lock()

    def __call__(self, capture: Capture, args: Sequence[Any]) -> list[Tensor] | None:
        """None leaves the call to the engine."""
        if capture.graph is None:
            return None
        try:
            built = self._built[capture] if capture in self._built else self._build(capture, args)
            return None if built is None else self._run(capture, built, args)
        except Exception as error:
            if self.is_open:
                raise
            if not self._is_bad_input(capture, args):
                self._drop(capture, f"it failed: {first_line(error)}")
            return None

    def _is_bad_input(self, capture: Capture, args: Sequence[Any]) -> bool:
        assert capture.graph is not None
        try:
            capture.graph.forward(*args)
        except Exception:
            return True
        return False

    def _drop(self, capture: Capture, reason: str) -> None:
        self._built[capture] = None
        warnings.warn(
            f"a part that ran on {self.backend.name} returns to Strop's engine, because {reason}",
            stacklevel=2,
        )

    def _build(self, capture: Capture, args: Sequence[Any]) -> _Built | None:
        if not (self.is_open or self.builds < self._most_builds) or not self._building.acquire(
            False
        ):
            return None
        try:
            assert capture.aten is not None
            screen = Screen(capture.aten, is_openvino=self.backend is PEERS["openvino"])
            weights = {
                i: x for i, x in enumerate(args) if capture.is_state[i] and isinstance(x, Tensor)
            }
            in_place = reads_in_place(self.backend, weights.values())
            with torch.inference_mode(False), torch.no_grad():
                frozen = Frozen(capture, args, in_place).eval()
                example = tuple(
                    args[i].clone(memory_format=torch.contiguous_format) for i in frozen.free
                )
                expected = frozen(*example)
                if not example or not all(isinstance(x, Tensor) for x in expected):
                    self._built[capture] = None
                    return None
                call = self.backend.build(frozen, example, (tuple(frozen.dynamic),))
            fingerprints = native.Fingerprints()
            for i, weight in () if in_place else weights.items():
                fingerprints.add(weights, i, isinstance(weight, nn.Parameter))
            ranges = [
                (i, d, 2**62, 0)
                for i, dims in zip(frozen.free, frozen.dynamic, strict=True)
                for d in dims
            ] or [(-1, 0, 1, 0)]
            results = [(x.dtype, x.device, x.dim()) for x in expected]
            self.builds += 1
            built = self._built[capture] = _Built(
                call,
                frozen.free,
                frozen.numbers,
                weights,
                fingerprints,
                ranges,
                results,
                screen,
                Layouts(capture.aten),
            )
            return built
        finally:
            self._building.release()

    def _run(self, capture: Capture, built: _Built, args: Sequence[Any]) -> list[Tensor] | None:
        if any(args[i] != number for i, number in built.numbers.items()):
            return None
        for i, weight in built.weights.items():
            if args[i] is not weight:  # Layers of one kind may share a graph.
                return None
        if not built.fingerprints.hold():
            self._drop(capture, "its weights have changed")
            return None
        sizes = [args[i].shape[d] if i >= 0 else 0 for i, d, _, _ in built.ranges]
        is_new = any(
            not low <= n <= high for n, (_, _, low, high) in zip(sizes, built.ranges, strict=True)
        )
        if is_new and not self.is_open and self._tolerance is None:
            return None
        inputs = [args[i].contiguous() for i in built.free]
        if not are_finite(inputs) or built.screen.objects(*args):
            self.idleness = native.Idleness.risky_inputs
            return None
        results = list(built.call(*inputs))
        if [(x.dtype, x.device, x.dim()) for x in results] != built.results:
            raise RuntimeError("its results have other types than eager's, or lie elsewhere")
        if not are_finite(results):
            self.idleness = native.Idleness.results_not_finite
            return None
        if is_new:
            if self._tolerance is not None and not self._agrees(
                capture, args, results, self._tolerance
            ):
                self._drop(capture, "its results differ from eager's here")
                return None
            built.ranges = [
                (i, d, min(low, n), max(high, n))
                for n, (i, d, low, high) in zip(sizes, built.ranges, strict=True)
            ]
        built.layouts.restore(args, results)
        self.calls += 1
        native.count_as_engine_call()
        return results

    def _agrees(
        self, capture: Capture, args: Sequence[Any], results: list[Tensor], tolerance: float
    ) -> bool:
        assert capture.graph is not None
        pairs = zip(results, capture.graph.forward(*args), strict=True)
        return all(
            a.shape == b.shape and native.relative_error(a, b) <= tolerance for a, b in pairs
        )
