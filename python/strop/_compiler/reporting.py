"""`strop.explain`: what ran on the engine, what did not, and why."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from strop import _private
from strop._common import buffers
from strop._common.calls import call_with, calls_in, models_in
from strop._common.paths import joined
from strop._compiler import dynamo_backend
from strop._compiler.compiled_call import CompiledCall
from strop._native import native

_MOST_ROWS = 15


class EngineModule:
    """Marks a module whose own `forward` calls the engine, as an opened file's does."""

    def _strop_cache(self) -> native.ModuleCache:
        raise NotImplementedError


@dataclass(repr=False)
class Report:
    """A snapshot; print it for a summary. Paths are dotted, from the module that was explained."""

    engine_calls: int = 0
    """Calls in which the engine ran."""
    eager_calls: int = 0
    """Calls in which it did not."""
    eager_reasons: dict[str, int] = field(default_factory=dict)
    """The eager calls, counted by their reason."""
    torch_ops: dict[str, int] = field(default_factory=dict)
    """The nodes that torch runs for the engine, counted by op."""
    fallbacks: list[tuple[str, str, str]] = field(default_factory=list)
    """The op, the module's path and the reason, for each of those nodes."""
    fusions: dict[str, int] = field(default_factory=dict)
    """How often each fusion fired, in all the programs together."""
    programs: list[str] = field(default_factory=list)
    """Each program that has run, as text. The notation may change."""
    recompiles: list[str] = field(default_factory=list)
    """For each capture after the first, the assumption that no longer held."""
    graph_breaks: list[str] = field(default_factory=list)
    """Why and where Python has to run between programs."""
    arena_bytes: int = 0
    """The most memory that the intermediates of one recent call needed."""
    weight_bytes: int = 0
    """The memory of packed copies of weights."""
    seconds_by_module: dict[str, float] = field(default_factory=dict)
    """The engine's time for the calls in `data`, children included. The root is ""."""
    seconds_by_op: dict[str, float] = field(default_factory=dict)
    """The same time, by op."""
    torch_share: float = 1
    """The share of the programs' nodes, views aside, that torch runs. With no program it is 1."""
    instruction_set: str = ""
    """What the kernels use on this processor, as in "AVX-512 with AMX and VNNI"."""
    plans: int = 0
    """How often a program was planned for new sizes."""
    eager_modules: dict[str, str] = field(default_factory=dict)
    """By path, the modules that were called and ran eagerly, each with its most common reason."""
    captures: int = 0
    """How many captures were traced for its calls."""
    cached_captures: int = 0
    """How many came from `STROP_CACHE_DIR` instead."""
    _events: list[dict[str, Any]] = field(default_factory=list, init=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report()) | state)  # An earlier release's pickle has fewer fields.

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timed calls as a Chrome trace, for chrome://tracing or Perfetto."""
        if not self.seconds_by_op:
            raise ValueError(
                "nothing was timed on the engine: use strop.explain(model, data=calls)"
            )
        Path(path).write_text(json.dumps({"traceEvents": self._events}))

    def __repr__(self) -> str:
        fallbacks = Counter(f"{op}: {reason}" for op, _, reason in self.fallbacks)
        modules = [f"        {path or '(root)'}: {why}" for path, why in self.eager_modules.items()]
        share = f"{self.torch_share:.0%}" if not 0 < self.torch_share < 0.01 else "under 1%"
        lines = [
            f"Torch ran {share} of the nodes" if self.programs else "Torch ran everything",
            f"Calls: {self.engine_calls} on the engine, {self.eager_calls} eager",
            f"Programs: {len(self.programs)}, with an arena of {_size(self.arena_bytes)}"
            f" and {_size(self.weight_bytes)} of packed weights",
            f"Captures: {self.captures} traced, {self.cached_captures} from the cache",
            f"Instruction set: {self.instruction_set}",
            *_table("Eager calls", self.eager_reasons),
            *_listed("Eager modules", modules),
            *_table("Fusions", self.fusions),
            *(_table("Ops left to torch", fallbacks) or ["Ops left to torch: none"]),
            *_table("Graph breaks", Counter(self.graph_breaks)),
            *_table("Recompiles", Counter(self.recompiles)),
            *_table("Milliseconds by module", self.seconds_by_module, "{:10.3f}", 1e3),
            *_table("Milliseconds by op", self.seconds_by_op, "{:10.3f}", 1e3),
        ]
        return native.printable("\n".join(lines))


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _table(
    title: str, rows: Mapping[str, float], form: str = "{:6}", scale: float = 1
) -> list[str]:
    ranked = sorted(rows.items(), key=lambda row: -row[1])
    return _listed(title, [f"{form.format(n * scale)}  {name or '(root)'}" for name, n in ranked])


def _listed(title: str, lines: list[str]) -> list[str]:
    more = [f"        and {len(lines) - _MOST_ROWS} more"] if len(lines) > _MOST_ROWS else []
    return [f"{title}:", *lines[:_MOST_ROWS], *more] if lines else []


def _modules(models: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Each once, by its first path."""
    seen: set[nn.Module] = set()
    return {
        path: module
        for prefix, model in models.items()
        for path, module in model.named_modules(seen, prefix)
    }


def _caches(modules: Mapping[str, nn.Module]) -> list[tuple[str, native.ModuleCache]]:
    """Those of the compiled modules, and of the graphs that torch.compile captured from any."""
    caches = []
    for path, module in modules.items():
        if isinstance(hook := _private.call_hook(module), CompiledCall):
            if hook.cache.engine_calls or hook.cache.eager_calls or not hook.is_child:
                caches.append((path, hook.cache))
        elif isinstance(module, EngineModule):
            caches.append((path, module._strop_cache()))
    mine = {id(x) for module in modules.values() for x in (module, *module.parameters(False))}
    for capture in list(dynamo_backend.captures):
        used = capture.cache.engine_calls or capture.cache.eager_calls
        if used and any(ref and id(ref()) in mine for ref in (capture.module, *capture.parameters)):
            caches.append(("", capture.cache))
    return caches


def _time(model: Any, models: Mapping[str, nn.Module], data: Iterable[Any], report: Report) -> None:
    calls = list(calls_in(data, "data"))
    with torch.no_grad(), buffers.preserved(nn.ModuleList(models.values())):
        for call in calls:  # Capturing and planning are not part of the time.
            call_with(model, call)
        caches = _caches(_modules(models))
        profiles = [native.Profile() for _ in caches]
        try:
            for (_, cache), profile in zip(caches, profiles, strict=True):
                cache.profile = profile
            for call in calls:
                call_with(model, call)
        finally:
            for _, cache in caches:
                cache.profile = None
    by_module: Counter[str] = Counter()
    by_op: Counter[str] = Counter()
    for (prefix, _), profile in zip(caches, profiles, strict=True):
        by_module.update(profile.seconds_by_module(prefix))
        by_op.update(profile.seconds_by_op())
        report._events += [
            {
                "name": op,
                "ph": "X",
                "ts": start * 1e6,
                "dur": seconds * 1e6,
                "pid": 0,
                "tid": thread,
                "args": {"module": joined(prefix, path)},
            }
            for op, path, start, seconds, thread in profile.events()
        ]
    report.seconds_by_module, report.seconds_by_op = dict(by_module), dict(by_op)


def _note_modules(modules: Mapping[str, nn.Module], report: Report) -> None:
    passed_over: tuple[str, ...] = ()
    for path, module in modules.items():
        if isinstance(hook := _private.call_hook(module), CompiledCall):
            report.recompiles += hook.policy.recompiles
            report.captures += hook.policy.traced
            report.cached_captures += hook.policy.loaded
            if hook.was_passed_over and not path.startswith(passed_over):
                passed_over += (f"{path}.",)
                report.eager_modules[path] = "it has no weights, so it is not captured by itself"


def explain(model: Any, *, data: Iterable[Any] | None = None) -> Report:
    """Reports on `model`, a module or a pipeline, and the compiled modules in it.

    With `data`, an iterable of calls, it also runs each twice and times the second run.
    """
    models = models_in(model, "explain")
    report = Report(instruction_set=native.instruction_set())
    if data is not None:
        _time(model, models, data, report)
    modules = _modules(models)
    _note_modules(modules, report)
    captures = {
        id(c.executable): c for c in list(dynamo_backend.captures) if c.executable is not None
    }
    reasons: Counter[str] = Counter()
    fusions: Counter[str] = Counter()
    kernels = 0
    for prefix, cache in _caches(modules):
        report.engine_calls += cache.engine_calls
        report.weight_bytes += cache.weight_bytes()
        hook = _private.call_hook(modules[prefix]) if prefix in modules else None
        refusal = hook.refusal() if isinstance(hook, CompiledCall) else None
        own: Counter[str] = Counter()
        for reason, count in cache.eager_calls.items():
            own[reason or refusal or "Dynamo captured no tensor op"] += count
        reasons += own
        if own:
            report.eager_modules[prefix] = own.most_common(1)[0][0]
        for executable in cache.executables():
            report.programs.append(executable.text())
            report.arena_bytes = max([report.arena_bytes, *executable.arena_bytes()])
            report.plans += executable.plans_made()
            kernels += executable.kernel_count()
            fusions.update(executable.fusions())
            for op, path, reason in executable.foreign_nodes():
                report.fallbacks.append((op, joined(prefix, path), reason))
            capture = captures.get(id(executable))
            if capture is not None and capture.graph_break is not None:
                report.graph_breaks.append(capture.graph_break)
    report.eager_calls, report.eager_reasons = reasons.total(), dict(reasons)
    report.fusions = dict(fusions)
    if report.programs:
        report.torch_share = len(report.fallbacks) / max(len(report.fallbacks) + kernels, 1)
    report.torch_ops = dict(Counter(op for op, _, _ in report.fallbacks))
    return report
