"""Builds, runs and times a model's candidates, as the search in src/tune asks for them."""

import contextlib
import copy
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private
from strop._common.errors import first_line
from strop._compiler import CompiledCall
from strop._native import native
from strop._tuning import accuracy, choices
from strop._tuning.backends import OWN, PEERS, backend_named
from strop._tuning.calibration import InputMeter
from strop._tuning.choices import Choice
from strop._tuning.deadline import OutOfTime, interrupted_after
from strop._tuning.delegation import Delegate
from strop._tuning.divergence import Divergence
from strop._tuning.profiling import ModuleProfile, Workload
from strop._tuning.reports import Candidate, Part, Tuning

_LEAST_TURN = 0.02  # Seconds.

Metric = Callable[[Any, Any], float]


def _with_batch(call: Any, size: int) -> Any:
    """Repeats or cuts a list of text, or the rows of the tensors that have as many as the first."""
    if isinstance(call, str) or (isinstance(call, list) and all(isinstance(x, str) for x in call)):
        return ([call] * size if isinstance(call, str) else call * size)[:size]
    leaves, spec = _private.tree_flatten(call)
    rows = next((len(x) for x in leaves if isinstance(x, Tensor) and x.dim()), 0)
    if rows == 0:
        raise ValueError(
            "the throughput objective needs calls with a batch dimension, or lists of text"
        )
    return spec.unflatten(
        [
            x[torch.arange(size) % rows] if isinstance(x, Tensor) and x.shape[:1] == (rows,) else x
            for x in leaves
        ]
    )


def _layer(weight: Tensor, module: nn.Module, profile: ModuleProfile) -> native.Layer:
    per_pixel = 0
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        per_pixel = module.in_channels * math.prod(module.stride)
    inputs = [(shapes[0], count) for shapes, count in profile.shapes.items() if shapes]
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return native.Layer(weight.shape, profile.calls, inputs, is_table, per_pixel)


@contextlib.contextmanager
def _installed(part: nn.Module, hook: Callable[..., Any] | None) -> Iterator[None]:
    before = _private.call_hook(part)
    _private.set_call_hook(part, hook)
    try:
        yield
    finally:
        _private.set_call_hook(part, before)


class Trials:
    """The search calls the methods from `callees` on; see src/tune/search.h. Parts go by id."""

    def __init__(
        self,
        workload: Workload,
        metric: Metric | Divergence | None,
        report: Tuning,
        budget_s: float,
        say: Callable[[str], None],
    ) -> None:
        self.say = say
        self._workload, self._metric, self._report = workload, metric, report
        self._end = time.monotonic() + budget_s
        self._expected: list[Any] = []
        self._parts: dict[int, nn.Module] = {}
        self._latest: CompiledCall | None = None
        self._kept: dict[str, CompiledCall] = {}  # For the part in hand, by backend.

    def left(self) -> float:
        return self._end - time.monotonic()

    def _expect(self, call: Any) -> float:
        """Notes what eager gives, and returns its seconds."""
        with (
            self._metric.recording(self._workload.paths)
            if isinstance(self._metric, Divergence)
            else contextlib.nullcontext()
        ):
            result, seconds = self._workload.run(call)
        self._expected.append(copy.deepcopy(result))
        return seconds

    def _expect_logits(self) -> None:
        if isinstance(self._metric, Divergence):
            with self._workload.timing():
                self._metric.expect()

    def record(self) -> list[nn.Module]:
        """Runs the calls eagerly, for as long as can be spared. Returns the outermost modules."""
        workload, seconds = self._workload, 0.0
        allowance = self.left() / 12
        with workload.timing():
            workload.run(workload.calls[0])
        with workload.timing() as (self._profiles, self._callees):
            for call in workload.calls:
                seconds += self._expect(call)
                if seconds > allowance and len(self._expected) >= 2:
                    break
        del workload.calls[len(self._expected) :]
        self._expect_logits()
        self._report.inspection = workload.inspection(self._profiles, seconds)
        if self._metric is None and not accuracy.has_outputs(self._expected[0]):
            raise ValueError("the model returns nothing that can be compared; give a metric")
        self._searched, held_out, timed = native.split_calls(len(workload.calls))
        self._timed = [workload.calls[i] for i in timed]
        self._report.calls, self._report.held_out_calls = len(workload.calls), len(held_out)
        self._parts = {id(module): module for module in self._profiles}
        self._outermost = native.worth_tuning(self.callees(None))
        return [self._parts[each.id] for each in self._outermost]

    def search(self, names: list[str] | None, allows_only_rounding: bool) -> None:
        report = self._report
        # Four bits are only ever faster where weights stream past a few rows.
        own = [x for x in OWN if x != "strop-int4" or isinstance(self._metric, Divergence)]
        options = native.SearchOptions(
            backends=names or [*own, *PEERS],
            are_named=names is not None,
            tolerance=report.tolerance,
            allows_only_rounding=allows_only_rounding,
            has_metric=self._metric is not None,
            has_real_outputs=self._metric is not None
            or not accuracy.is_discrete(self._expected[0]),
            takes_first_win=report.objective == "first",
            seconds=self.left(),
            round_seconds=report.inspection.seconds / report.calls * (len(self._timed) + 1),
        )
        parts, report.error = native.search(self, self._outermost, options)
        for path, share, candidates, backend in parts:
            report.parts[path] = Part(share, [Candidate(*each) for each in candidates], backend)

    def sweep(self, most_seconds: float, seconds: float) -> None:
        """Finds the batch size with the best throughput, for the model as it is now."""
        end = time.monotonic() + seconds

        def timed(size: int) -> float | None:
            if size > 1 and time.monotonic() > end:
                return None
            call = _with_batch(self._workload.calls[0], size)
            try:
                self._workload.run(call)
            except Exception:
                return None
            return statistics.median(
                native.race(1, lambda _: self._workload.run(call)[1], seconds / 40)[0]
            )

        self._report.batch_size, self._report.seconds_by_batch = native.sweep(timed, most_seconds)

    def aim_at_batch(self, parts: list[nn.Module], most_seconds: float) -> None:
        with contextlib.ExitStack() as stack:
            for part in parts:
                stack.enter_context(_installed(part, CompiledCall(part)))
            self.sweep(most_seconds, self.left() / 6)
        if not self._report.seconds_by_batch:
            raise ValueError(
                "the model takes no other size of batch, so only its latency can be tuned"
            )
        call = _with_batch(
            self._workload.calls[0], self._report.batch_size or min(self._report.seconds_by_batch)
        )
        with self._workload.timing():
            self._expect(call)
        self._expect_logits()
        self._workload.calls.append(call)
        self._timed = [call]

    def _worst(self, indices: Iterable[int]) -> tuple[float, str]:
        """The error, and the name of its output unless the user's metric has judged."""
        worst, metric = (-math.inf, ""), self._metric
        if isinstance(metric, Divergence):
            return metric.mean(indices), ""
        for i in indices:
            pair = self._workload.run(self._workload.calls[i])[0], self._expected[i]
            error, name = (
                accuracy.worst_output(*pair) if metric is None else (float(metric(*pair)), "")
            )
            worst = max(worst, (math.inf if math.isnan(error) else error, name))
        return worst

    def _calibrate(self, weights: dict[str, nn.Parameter]) -> InputMeter:
        """On the calls that are not held out."""
        meter = InputMeter(weights)
        with self._workload.timing(), meter:
            for i in range(0, len(self._workload.calls), 2):
                if isinstance(self._metric, Divergence):
                    self._metric.replay(i)
                else:
                    self._workload.run(self._workload.calls[i])
        return meter

    def _quantize(
        self, part: nn.Module, hook: CompiledCall, precision: str, seconds: float
    ) -> None:
        weights = {name: p for name, p in choices.plain_parameters(part).items() if p.dim() >= 2}
        is_kl = isinstance(self._metric, Divergence)
        if precision == "int4" or (precision == "int8" and is_kl):
            measured = hook.choice.input_rms = self._calibrate(weights).input_rms()
            # A step reads one row of a table, so narrowing it would gain nothing.
            tables = {id(x.weight) for x in part.modules() if isinstance(x, nn.Embedding)}
            weights = {k: p for k, p in weights.items() if k in measured or id(p) not in tables}
        if precision == "int8" and any(weight.dim() == 4 for weight in weights.values()):
            hook.choice.input_ranges = self._calibrate(weights).input_ranges()
        choices.set_layers(part, hook, dict.fromkeys(weights, precision))
        self._worst(self._searched)
        names = [name for name, weight in weights.items() if hook.cache.has_quantized(weight)]
        if not names:
            raise ValueError(f"it has no layer that {precision} suits")
        owners = {id(p): module for module in self._profiles for p in module.parameters(False)}
        owned = [(weights[name], owners.get(id(weights[name]), part)) for name in names]
        layers = [_layer(weight, owner, self._profiles[owner]) for weight, owner in owned]
        rest = [i for i in range(len(self._workload.calls)) if i not in self._searched]
        end = time.monotonic() + seconds
        # The search takes errors to add as squares, and a divergence is a square already.
        measure: Callable[[float], float] = math.sqrt if is_kl else float

        def search(narrow: str, tolerance: float, others: dict[str, str]) -> dict[str, str]:
            def error(calls: list[int], chosen: list[int]) -> float:
                # A layer is ranked by its own error. A divergence averages many tokens in a call.
                is_alone = len(chosen) == 1 < len(names) and calls is not rest
                narrowed = {names[i]: narrow for i in chosen}
                choices.set_layers(part, hook, narrowed if is_alone else others | narrowed)
                return measure(self._worst(calls[:2] if is_alone and is_kl else calls)[0])

            chosen = native.layers_to_quantize(
                layers,
                measure(tolerance),
                functools.partial(error, self._searched),
                functools.partial(error, rest),
                lambda: time.monotonic() < end,
            )
            return others | {names[i]: narrow for i in sorted(chosen)}

        tolerance, wider = self._report.tolerance, {}
        if precision == "int4" and self._worst(range(len(self._workload.calls)))[0] > tolerance:
            wider = search("int8", tolerance - abs(tolerance) / 2, {})
        choices.set_layers(part, hook, search(precision, tolerance, wider))

    def _build(self, part: nn.Module, name: str, seconds: float) -> native.Build:
        backend = None if name in OWN else backend_named(name)
        delegate = Delegate(backend) if backend else None
        choice = Choice(name, delegate=delegate, tolerance=self._report.tolerance)
        hook = self._latest = choices.hook_for(part, choice)
        assert hook is not None
        build = native.Build(native.BuildStatus.built, b"")
        with _installed(part, hook):
            if name.startswith("strop-"):
                self._quantize(part, hook, name.removeprefix("strop-"), seconds / 3)
            build.error, build.worst_output = self._worst(range(len(self._workload.calls)))
        choices.finish_choice(part, choice)
        build.layers = list(choice.layers.items())
        if hook.cache.engine_calls == 0:
            build.why_not_captured = next(iter(hook.cache.eager_calls), "")
        if delegate is not None and delegate.calls == 0:
            build.idleness = delegate.idleness
        return build

    def callees(self, part: int | None) -> list[native.CalledModule]:
        return [
            native.CalledModule(
                id(module),
                self._workload.paths[module],
                self._profiles[module].share,
                all(p.is_cpu for p in module.parameters()),
            )
            for module in self._callees.get(None if part is None else self._parts[part], ())
        ]

    def build(self, part: int, backend: str, seconds: float) -> native.Build:
        self._latest = None
        try:
            with interrupted_after(seconds):
                return self._build(self._parts[part], backend, seconds)
        except OutOfTime:
            return native.Build(native.BuildStatus.out_of_time, b"")
        except Exception as error:
            is_missing = isinstance(error, ImportError)
            status = native.BuildStatus.not_installed if is_missing else native.BuildStatus.failed
            return native.Build(status, first_line(error)[:300].encode(errors="replace"))

    def keep(self) -> None:
        assert self._latest is not None
        self._kept[self._latest.choice.backend] = self._latest

    def race(self, part: int, backends: list[str], seconds: float) -> list[list[float]]:
        """Only the part's own time counts, so the rest of the model adds no noise."""
        watch = _private.Stopwatch(self._parts[part])

        def passes(calls: list[Any]) -> list[float]:
            times: list[float] = []
            end = time.perf_counter() + _LEAST_TURN
            while not times or time.perf_counter() < end:
                watch.seconds = 0
                for call in calls:
                    self._workload.run(call)
                times.append(watch.seconds / len(calls))
            return times

        def turn(index: int) -> float:
            watch.hook = self._kept.get(backends[index])
            passes(self._timed[:1])  # The last turn has left the caches and threads its way.
            return statistics.median(passes(self._timed))

        # The module is written to only once, since each write costs the engine its cached guards.
        with _installed(self._parts[part], watch):
            return native.race(len(backends), turn, seconds)

    def install(self, part: int, backend: str) -> None:
        hook, self._kept, self._latest = self._kept.get(backend), {}, None
        _private.set_call_hook(self._parts[part], hook)
        if hook is not None:  # Its counters start afresh.
            hook.cache.engine_calls, hook.cache.eager_calls = 0, {}

    def error(self) -> float:
        return self._worst(range(len(self._workload.calls)))[0]
