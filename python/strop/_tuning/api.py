"""`strop.tune`"""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from torch import nn

from strop import _private
from strop._common.progress import progress_bar
from strop._compiler import CompiledCall, reach_children
from strop._parallel import gathered, parallel_models
from strop._tuning import accuracy, choices
from strop._tuning.backends import OWN, PEERS, Backend, backend_named, register_backend
from strop._tuning.divergence import Divergence
from strop._tuning.profiling import Workload
from strop._tuning.reports import Tuning
from strop._tuning.trials import Metric, Trials

_OBJECTIVES = ("latency", "throughput", "first")
_IN_PLACE = ("eager", "strop")
_TOLERANCE = 1e-4
_KL_TOLERANCE = 0.01


@contextlib.contextmanager
def _uncompiled_unless_stopped(parts: list[nn.Module]) -> Iterator[None]:
    """Tuning starts from eager. If it does not finish, the model is called as it was before."""
    hooks = {module: _private.call_hook(module) for part in parts for module in part.modules()}
    for module, hook in hooks.items():
        if isinstance(hook, CompiledCall):
            _private.set_call_hook(module, None)
    try:
        yield
    except BaseException:
        for module, hook in hooks.items():
            _private.set_call_hook(module, hook)
        raise
    for module, earlier in hooks.items():
        if isinstance(hook := _private.call_hook(module), CompiledCall):
            hook.inherit(earlier)
    eager = [part for part in parts if _private.call_hook(part) is None]
    for module in [x for x in hooks if _private.call_hook(x) is not None]:
        reach_children(module, eager)


@contextlib.contextmanager
def _whole(workload: Workload, names: list[str] | None) -> Iterator[list[str] | None]:
    """Gathers what is sharded. Gives the backends that are left, since no copy of it would last."""
    roots = {parallel.root() for parallel in parallel_models if parallel.shards}
    with contextlib.ExitStack() as stack:
        for module in (x for x in workload.paths if x in roots):
            if others := [name for name in names or () if name not in _IN_PLACE]:
                raise ValueError(
                    f"{others[0]} needs a copy of the weights, so it cannot run a sharded model"
                )
            stack.enter_context(gathered(module))
            names = names or list(_IN_PLACE)
        yield names


def _names_of(backends: Any) -> list[str] | None:
    if backends is None:
        return None
    names = []
    for each in [backends] if isinstance(backends, str | Backend) else backends:
        if not isinstance(each, str):
            register_backend(each)
        elif each not in OWN and backend_named(each) is None:
            raise ValueError(
                f"there is no backend '{each}'; expected one of {[*OWN, *PEERS]}, or a "
                f"strop.Backend"
            )
        names.append(each if isinstance(each, str) else each.name)
    if not names:
        raise ValueError("backends is empty")
    return list(dict.fromkeys(names))


def tune(
    model: Callable[..., Any],
    data: Iterable[Any],
    tolerance: float | None = None,
    backends: Iterable[str | Backend] | str | Backend | None = None,
    budget_s: float = 120,
    objective: Literal["latency", "throughput", "first"] = "latency",
    *,
    metric: Metric | Literal["kl"] | None = None,
    max_latency_s: float | None = None,
) -> Tuning:
    """Finds the fastest way to run each part of a model within `tolerance`, and installs it.

    `model` is a module or anything that calls modules, and `data` an iterable of calls. `tolerance`
    bounds the relative L2 error of each output against eager, or else `metric(actual, expected)`.
    By default it is 1e-4, or for a model in half precision, four times that type's epsilon.
    With `metric="kl"` it bounds the mean KL divergence of `generate`, by default to 0.01.
    A single backend is installed if it passes, faster or not. docs/tuning.md has the rest.
    """
    if objective not in _OBJECTIVES:
        raise ValueError(f"objective must be one of {_OBJECTIVES}, not {objective!r}")
    if not (metric is None or metric == "kl" or callable(metric)):
        raise ValueError(f"metric must be 'kl' or a function of two results, not {metric!r}")
    is_default, default = tolerance is None, _KL_TOLERANCE if metric == "kl" else _TOLERANCE
    tolerance = default if tolerance is None else tolerance
    if not budget_s > 0 or math.isnan(tolerance) or (tolerance < 0 and not callable(metric)):
        raise ValueError("budget_s must be positive, and tolerance must not be negative")
    if max_latency_s is not None and (objective != "throughput" or not max_latency_s > 0):
        raise ValueError("max_latency_s must be positive, and goes with objective='throughput'")
    start, names = time.monotonic(), _names_of(backends)
    report = Tuning(objective, tolerance, "")
    form = "{desc} |{bar:20}| {n:.0f} s" + (
        f" of at most {budget_s:.0f}" if budget_s < math.inf else ""
    )
    with (
        Workload(model, data, "tune") as workload,
        _whole(workload, names) as names,
        progress_bar(total=min(budget_s, 1e9), bar_format=form) as bar,
    ):

        def say(step: str) -> None:
            bar.n = min(time.monotonic() - start, budget_s)
            bar.set_description_str(step)

        say("recording")
        trials = Trials(
            workload,
            Divergence() if isinstance(metric, str) else metric,
            report,
            min(budget_s, 1e9),
            say,
        )
        parts = trials.record()
        report.hardware = choices.hardware_of(p for part in parts for p in part.parameters())
        noise = accuracy.rounding_noise(workload.paths) if is_default and metric is None else 0
        report.tolerance = noise or tolerance
        most_seconds = max_latency_s or math.inf
        with _uncompiled_unless_stopped(parts):
            if objective == "throughput":
                trials.aim_at_batch(parts, most_seconds)
            trials.search(names, allows_only_rounding=noise > 0)
            if objective == "throughput" and trials.left() > 1:
                trials.sweep(most_seconds, min(trials.left() / 2, 20))
    report.seconds = time.monotonic() - start
    return report
