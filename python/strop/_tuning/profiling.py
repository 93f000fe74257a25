"""`strop.inspect`: where the time goes in eager, and which modules a callable calls."""

import contextlib
import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from strop import _private
from strop._common import buffers, random_state
from strop._common.calls import call_with, calls_in, held_by
from strop._common.paths import joined
from strop._common.wrappers import plain_trees, unwrap
from strop._native import native

MOST_CALLS = 256
_MOST_SHAPES = 64

Shapes = tuple[tuple[int, ...], ...]


@dataclass
class ModuleProfile:
    kind: str
    seconds: float = 0
    """In all its calls, its children's time included."""
    share: float = 0
    """Of the whole run."""
    calls: int = 0
    shapes: dict[Shapes, int] = field(default_factory=Counter)
    """The shapes of its tensor arguments, and how often each set came."""


@dataclass(repr=False)
class Inspection:
    """Print it for a table."""

    seconds: float
    modules: dict[str, ModuleProfile]
    """By dotted path, in the order of their first calls. The root is ""."""

    def __repr__(self) -> str:
        return native.inspection_text(self)


class Workload:
    """A callable and its data, which can be run any number of times and left as it was found."""

    def __init__(self, target: Callable[..., Any], data: Iterable[Any], function: str) -> None:
        if not callable(target):
            raise TypeError(
                f"strop.{function} takes a module or something to call, not a "
                f"{type(target).__name__}"
            )
        self.target = unwrap(target) if isinstance(target, nn.Module) else target
        self.calls = [
            _private.copy_tensors(dict(x) if isinstance(x, Mapping) else x)
            for x in itertools.islice(calls_in(data, "data"), MOST_CALLS)
        ]
        if not self.calls:
            raise ValueError("data is empty; give at least one call")
        self.paths: dict[nn.Module, str] = {}
        self._backups: list[buffers.Backup] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Workload":
        with contextlib.ExitStack() as self._undo:
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            self._undo.enter_context(torch.random.fork_rng(devices))
            self._undo.enter_context(random_state.forked())
            self._undo.enter_context(torch.no_grad())
            self._undo.callback(self._restore_buffers)
            for path, root in held_by(self.target).items():
                self.adopt(root, path)
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def adopt(self, root: nn.Module, path: str) -> None:
        for module in root.modules():
            self._undo.callback(setattr, module, "training", module.training)
            module.training = False
        self._backups.append(buffers.Backup(root))
        with plain_trees([root]) as (plain,):
            for name, module in plain.named_modules():
                self.paths.setdefault(module, joined(path, name))

    def _restore_buffers(self) -> None:
        for backup in self._backups:
            backup.restore()

    def run(self, call: Any) -> tuple[Any, float]:
        """The result and its seconds. Every run starts from the same state."""
        self._restore_buffers()
        call = _private.copy_tensors(call)
        random_state.seed_outside_torch(0)
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(0)
        _private.synchronise()
        start = time.perf_counter()
        result = call_with(self.target, call)
        _private.synchronise()
        return result, time.perf_counter() - start

    @contextlib.contextmanager
    def timing(
        self,
    ) -> Iterator[
        tuple[dict[nn.Module, ModuleProfile], dict[nn.Module | None, dict[nn.Module, None]]]
    ]:
        """Runs modules eagerly. Gives their profiles, and the modules that each calls directly."""
        profiles: dict[nn.Module, ModuleProfile] = {}
        callees: dict[nn.Module | None, dict[nn.Module, None]] = {}
        stack: list[nn.Module | None] = [None]
        thread = threading.get_ident()

        def timed(given: nn.Module, args: Any, kwargs: Any) -> Any:
            module = unwrap(given)
            if threading.get_ident() != thread or module in stack:
                return _private.call_plainly(module, args, kwargs)
            if module not in self.paths:
                taken, kind = set(self.paths.values()), type(module).__name__
                names = itertools.chain([kind], (f"{kind}_{n}" for n in itertools.count(2)))
                self.adopt(module, next(name for name in names if name not in taken))
            profile = profiles.setdefault(module, ModuleProfile(type(module).__name__))
            callees.setdefault(stack[-1], {})[module] = None
            leaves = _private.tree_flatten((args, kwargs))[0]
            shapes = tuple(
                tuple(x.shape) for x in leaves if isinstance(x, Tensor) and not x.is_nested
            )
            if shapes in profile.shapes or len(profile.shapes) < _MOST_SHAPES:
                profile.shapes[shapes] += 1
            profile.calls += 1
            stack.append(module)
            _private.synchronise()
            start = time.perf_counter()
            try:
                return _private.call_plainly(module, args, kwargs)
            finally:
                _private.synchronise()
                profile.seconds += time.perf_counter() - start
                stack.pop()

        with _private.all_calls_through(timed):
            yield profiles, callees

    def inspection(self, profiles: Mapping[nn.Module, ModuleProfile], seconds: float) -> Inspection:
        for profile in profiles.values():
            profile.share, profile.shapes = profile.seconds / seconds, dict(profile.shapes)
        return Inspection(seconds, {self.paths[module]: each for module, each in profiles.items()})


def inspect(model: Callable[..., Any], data: Iterable[Any]) -> Inspection:
    """Runs `data`, an iterable of calls, through a module or anything that calls modules.

    It runs eagerly, in eval mode and without gradients, and leaves no trace.
    """
    with Workload(model, data, "inspect") as workload:
        with workload.timing():
            workload.run(workload.calls[0])
        with workload.timing() as (profiles, _):
            seconds = sum(workload.run(call)[1] for call in workload.calls)
        return workload.inspection(profiles, seconds)
