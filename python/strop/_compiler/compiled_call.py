"""What stands in for the `__call__` of a compiled module."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from strop import _private
from strop._common import generation, quota
from strop._compiler import capturing, generating, module_paths, recurrent, trial
from strop._compiler.guard_cache import GuardCache
from strop._native import native
from strop._private import set_eval_frame

_refusals: "weakref.WeakKeyDictionary[Callable[..., Any], str]" = weakref.WeakKeyDictionary()


class CompiledCall:
    """Stands in for a module's `__call__`.

    It holds its module weakly, to make no reference cycle, and prefers the one that is calling
    it, so that a shallow copy, such as DataParallel's, runs on its own attributes.

    A child is a module that is compiled only because it is inside another. It acts when it is
    called from outside any compiled call. Inside one it is plain, even if that call is eager.
    """

    def __init__(self, module: nn.Module, is_child: bool = False, delegate: Any = None) -> None:
        _private.hide_from_dynamo(CompiledCall)
        trial.run_once(CompiledCall)
        quota.warn_of_excess_threads()
        self.cache = native.ModuleCache()
        self.policy = capturing.Policy(weakref.ref(module), needs_whole_graphs=delegate is not None)
        self.choice: Any = None  # If it has been tuned.
        self.delegate = delegate
        self._zeroes_padding = False
        self._is_recurrent = isinstance(module, nn.RNNBase)
        self._generates = generation.generates(module)
        self.is_child = is_child and not self._generates  # `generate` needs each step as a call.
        self.was_passed_over = False  # As a child with no weights.
        self._has_weights = False
        self._entry: Callable[..., Any] | None = None
        self.guard_cache: GuardCache | None = None
        if not self.is_child:  # Most children are never called by themselves.
            self._prepare(module)
        if self._generates:
            generating.quicken_bans(_is_compiled)
            generating.watch_generate(_is_compiled)

    def _prepare(self, module: nn.Module) -> GuardCache:
        self._entry = capturing.entry_for(module, self.policy.needs_whole_graphs)
        self.guard_cache = GuardCache(self._entry)
        return self.guard_cache

    def set_background(self, in_background: bool) -> None:
        self.policy.in_background = self.cache.paces_copies = in_background

    def set_zero_padding(self, zeroes: bool) -> None:
        self._zeroes_padding = zeroes
        self.cache.set_zeroes_padding(zeroes)

    def inherit(self, earlier: object) -> None:
        """Keeps what `compile` was told, on taking the place of another hook."""
        if isinstance(earlier, CompiledCall):
            self.set_zero_padding(earlier._zeroes_padding)
            self.follow(earlier)

    def follow(self, other: "CompiledCall") -> None:
        """Captures when `other` would."""
        self.policy.may_capture = other.policy.may_capture
        self.policy.on_miss = other.policy.on_miss
        self.set_background(other.policy.in_background)

    def note_refusal(self, reason: str) -> None:
        """Dynamo may now skip the code for good, in every module of this architecture."""
        self.cache.count_eager(reason)
        assert self._entry is not None
        _refusals[self._entry] = reason

    def refusal(self) -> str | None:
        return None if self._entry is None else _refusals.get(self._entry)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Copies and pickles of the module are plain.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A parent is being captured.
            return _private.call_plainly(self.policy.module(), args, kwargs)  # type: ignore[arg-type]
        if _private.compatibility.why_all_is_eager is not None:
            if not self.is_child:
                self.cache.count_replay(_private.compatibility.why_all_is_eager)
            return _private.call_past_hook(self.policy.module, args, kwargs)
        if self._is_recurrent and args and isinstance(args[0], PackedSequence):
            self.cache.count_replay(recurrent.IS_PACKED)  # It counts even inside a parent's call.
            return _private.call_past_hook(self.policy.module, args, kwargs)
        if self.is_child and (
            native.current_hook() is not None
            or _private.is_inside_others_work()
            or not (self._has_weights or self._look_for_weights())
        ):
            return _private.call_past_hook(self.policy.module, args, kwargs)
        return native.call_in_scope(self.cache, self, set_eval_frame, self._call, args, kwargs)

    def _look_for_weights(self) -> bool:
        """An activation, a loss or a metric is not worth a capture of its own."""
        self._has_weights = _holds_tensors(self.policy.module())
        self.was_passed_over = not self._has_weights
        return self._has_weights

    def _call(self, why_eager: str | None, args: Any, kwargs: Any) -> Any:
        module: Any = _private.module_calling_hook()
        if module is None:
            module = self.policy.module()
        if_valid = capturing.current.if_valid
        try:
            if _private.is_in_cuda_graph():
                why_eager = "a CUDA graph is being captured"
            elif self.choice is not None:
                self.choice.check(self)
            if self.is_child:
                why_eager = why_eager or _why_child_is_eager(module, args)
            if why_eager is not None:
                self.cache.count_eager(why_eager)
                return _private.call_plainly(module, args, kwargs)
            if self._generates and generating.is_generates_own(module, kwargs):
                native.grow_caches()
            run = (self.guard_cache or self._prepare(module)).find(module, args, kwargs)
            set_eval_frame(capturing.handler)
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


def _holds_tensors(module: nn.Module | None) -> bool:
    return module is not None and bool(
        _private.parameters_of(module)
        or _private.buffers_of(module)
        or any(map(_holds_tensors, _private.children_of(module).values()))
    )


def _why_child_is_eager(module: nn.Module, args: Any) -> str | None:
    # `nn.TransformerEncoder` gives its layers one, and Dynamo would give up on them for good.
    if args and isinstance(args[0], torch.Tensor) and args[0].is_nested:
        return "it got a nested tensor"
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript"
    if _private.may_be_computed_again():  # The backward pass could not tell how this call ran.
        return "it is called under a checkpoint, or other hooks on saved tensors"
    return None


def _is_compiled(module: nn.Module) -> bool:
    return isinstance(_private.call_hook(module), CompiledCall)


_private.skip_code(CompiledCall.__call__.__code__)
