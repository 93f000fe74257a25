"""What stands in for the `__call__` of a compiled module."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from strop import _private
from strop._common import generation
from strop._compiler import capture_policy, generating, module_paths
from strop._compiler.guard_cache import GuardCache
from strop._native import native
from strop._private import set_eval_frame

_refusals: "weakref.WeakKeyDictionary[Callable[..., Any], str]" = weakref.WeakKeyDictionary()


class CompiledCall:
    """Stands in for a module's `__call__`.

    It holds its module weakly, to make no reference cycle, and prefers the one that is calling
    it, so that a shallow copy, such as DataParallel's, runs on its own attributes.
    """

    def __init__(self, module: nn.Module) -> None:
        self.cache = native.ModuleCache()
        self.policy = capture_policy.Policy(weakref.ref(module))
        self._entry = capture_policy.entry_for(module)
        self.guard_cache = GuardCache(self._entry)
        self.choice: Any = None  # If it has been tuned.
        self.delegate: Any = None
        self._zeroes_padding = False
        self._generates = generation.generates(module)
        if self._generates:
            generating.quicken_bans(_is_compiled)
            generating.watch_generate(_is_compiled)

    def set_zero_padding(self, zeroes: bool) -> None:
        self._zeroes_padding = zeroes
        self.cache.set_zeroes_padding(zeroes)

    def inherit(self, earlier: object) -> None:
        """Keeps what `compile` was told, on taking the place of another hook."""
        if isinstance(earlier, CompiledCall):
            self.set_zero_padding(earlier._zeroes_padding)
            self.policy.may_capture = earlier.policy.may_capture

    def note_refusal(self, reason: str) -> None:
        """Dynamo may now skip the code for good, in every module of this architecture."""
        self.cache.count_eager(reason)
        _refusals[self._entry] = reason

    def refusal(self) -> str | None:
        return _refusals.get(self._entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Copies and pickles of the module are plain.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A parent is being captured.
            return _private.call_plainly(self.policy.module(), args, kwargs)  # type: ignore[arg-type]
        return native.call_in_scope(self.cache, self, set_eval_frame, self._call, args, kwargs)

    def _call(self, why_eager: str | None, args: Any, kwargs: Any) -> Any:
        module: Any = _private.module_calling_hook()
        if module is None:
            module = self.policy.module()
        if_valid = capture_policy.current.if_valid
        try:
            if self.choice is not None:
                self.choice.check(self)
            if why_eager is not None:
                self.cache.count_eager(why_eager)
                return _private.call_plainly(module, args, kwargs)
            if self._generates and generating.is_generates_own(module, kwargs):
                native.grow_caches()
            run = self.guard_cache.find(module, args, kwargs)
            set_eval_frame(capture_policy.handler)
            result = run(module, args, kwargs)
            set_eval_frame(None)
            while if_valid:
                if_valid.pop()()
            return result
        except BaseException as error:
            set_eval_frame(None)
            if_valid.clear()
            if isinstance(error, Exception):
                module_paths.name_module(error, module)
            raise


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(_private.call_hook(module), CompiledCall)


_private.skip_code(CompiledCall.__call__.__code__)
