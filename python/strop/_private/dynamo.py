"""Dynamo's captures, and what its graphs know."""

import contextlib
import copy
import functools
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import set_eval_frame as _set_eval_frame
from torch._dynamo import config, convert_frame, symbolic_convert, trace_rules, utils
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.exc import InternalTorchDynamoError, RestartAnalysis
from torch._dynamo.guards import (
    get_guard_fail_reason_helper,
)
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import user_defined
from torch.fx.experimental import _config as shape_config

from strop._private import compatibility
from strop._private.aot import unguarded_convolutions
from strop._private.calls import call_plainly, skip_code, with_own_code

# Dynamo steers itself with these, so a backend must let them through.
RESTARTS = (RestartAnalysis,)

# Torch's annotations of these are missing or too narrow.
set_eval_frame: Callable[[Any], Any] = _set_eval_frame
_shape_config: Any = shape_config
_compiler_config: Any = torch.compiler.config

# With these short cuts, some versions of torch miss a changed class, default or tensor.
_THOROUGH_GUARDS: dict[str, Any] = {
    name: False
    for name in (
        "skip_guards_on_constant_func_defaults",
        "skip_tensor_guards_with_matching_dict_tags",
        "use_lamba_guard_for_object_aliasing",
        "use_recursive_dict_tags_for_guards",
    )
    if compatibility.why_all_is_eager is None and hasattr(config, name)
}

Frame = Any
Sizes = Literal["none", "changed", "all"]
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def _is_transformer_forward(code: CodeType) -> bool:
    """Dynamo starts no capture in torch's own code. These break the graph to look at their masks,
    and would otherwise run eagerly from there on."""
    return code.co_filename == nn.modules.transformer.__file__ and "forward" in code.co_name


def size_of(x: Tensor, dim: int) -> Any:
    return x.size(dim) if type(x) is Tensor else utils.call_size(x, dim)


skip_code(size_of.__code__)


def _reading_sizes_directly() -> contextlib.AbstractContextManager[Any]:
    """Dynamo's code makes and wraps a function for each size that it reads, and a KV cache has two
    sizes for each layer."""
    load = PyCodegen.load_import_from

    def load_quicker(self: PyCodegen, module: str, name: str) -> None:
        is_size = (module, name) == (utils.__name__, "call_size")
        load(self, *((__name__, size_of.__name__) if is_size else (module, name)))

    return mock.patch.object(PyCodegen, "load_import_from", load_quicker)


@contextlib.contextmanager
def _without_source_lines() -> Iterator[None]:
    """Dynamo would tokenize each file that it meets, and format a stack for each node. Strop's
    errors name modules."""
    translator = symbolic_convert.InstructionTranslatorBase
    with (
        mock.patch.object(symbolic_convert, "get_funcname", lambda *_: None),
        mock.patch.object(translator, "is_co_filename_from_nn_modules", lambda _: True),
    ):
        yield


def _drawing_examples_aside() -> contextlib.AbstractContextManager[Any]:
    """Dynamo draws an example of each of Python's random numbers, which must use none up."""
    draw: Any = user_defined.call_random_fn

    def aside(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        generator = getattr(function, "__self__", None)
        if type(generator) is not random.Random or generator in tx.output.side_effects:
            return draw(tx, function, args, kwargs)
        example = draw(tx, getattr(copy.copy(generator), function.__name__), args, kwargs)
        calls = tx.output.random_calls
        calls[-1] = (function, *calls[-1][1:])
        return example

    return mock.patch.object(user_defined, "call_random_fn", aside)


class FrameHandler:
    """What Dynamo calls for each Python frame that none of its captures fits."""

    def __init__(self, backend: Compiler) -> None:
        self._torchdynamo_orig_backend = backend  # Dynamo keys its captures by this.
        with compatibility.or_give_up():
            self._hooks = Hooks()
            self._convert_any = convert_frame.convert_frame(backend, self._hooks)
            self._convert_users = convert_frame.catch_errors_wrapper(self._convert_any, self._hooks)

    def _convert(self, frame: Frame, state: Any) -> Any:
        if _is_transformer_forward(frame.f_code):
            return self._convert_any(frame, None, self._hooks, state)
        return self._convert_users(frame, None, state)

    def __call__(self, frame: Frame, _entry: Any, state: Any) -> Any:
        if trace_rules.check(frame.f_code) and not _is_transformer_forward(frame.f_code):
            return self._convert(frame, state)
        # None runs this one frame, and all that it calls, without Dynamo.
        eagerly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        outcome = None
        with compatibility.or_give_up():
            outcome = self.handle(frame, state)
        return outcome or ConvertFrameReturn(eagerly, apply_to_code=False)

    def handle(self, frame: Frame, state: Any) -> Any:
        """Returns an outcome, such as that of `trace`, or None for an eager call."""
        raise NotImplementedError

    def trace(
        self,
        frame: Frame,
        state: Any,
        sizes: Sizes = "none",
        integers: Sequence[str] = (),
        lists: Collection[str] = (),
    ) -> Any:
        """Takes which sizes are symbolic, the names of integer attributes that are, and the sources
        of the vectors whose length may be anything, 0 and 1 included."""
        sources = [re.escape(re.sub(r"^(\w+)(?<!^G)", r"L['\1']", name)) + "$" for name in integers]
        sources.append(torch.compiler.config.dynamic_sources)
        unbacked = [re.sub(r"\W", ".", source) + "$" for source in lists]
        unbacked.append(torch.compiler.config.unbacked_sources)
        with (
            config.patch(
                allow_rnn=True,
                assume_static_by_default=sizes != "all",
                automatic_dynamic_shapes=sizes != "none",
                optimize_ddp=False,
                specialize_float=True,
                suppress_errors=False,
                recompile_limit=1 << 20,  # The subclass decides when to stop.
                accumulated_recompile_limit=1 << 20,
                **_THOROUGH_GUARDS,
            ),
            _shape_config.patch(use_duck_shape=False),
            _compiler_config.patch(
                dynamic_sources=",".join(filter(None, sources)),
                unbacked_sources=",".join(filter(None, unbacked)),
            ),
            unguarded_convolutions(),
            _reading_sizes_directly(),
            _without_source_lines(),
            _drawing_examples_aside(),
        ):
            return self._convert(frame, state)

    def captures_of(self, code: CodeType) -> list[Any]:
        backend = self._torchdynamo_orig_backend
        return [
            entry
            for entry in eval_frame._debug_get_cache_entry_list(code)
            if entry.backend is backend
        ]

    def why_no_capture_fits(self, frame: Frame) -> list[str]:
        """The guard that fails in each capture, the latest first."""
        entries = sorted(
            self.captures_of(frame.f_code), key=lambda e: e.compile_id.frame_compile_id
        )
        return [_failed_guard(entry, frame) for entry in reversed(entries)]


def detached(frame: Frame, names: dict[str, Any]) -> Frame:
    """A frame that outlives its call, with other locals."""
    kept = ("f_code", "f_globals", "f_builtins", "f_lasti", "f_lineno", "closure")
    return SimpleNamespace(f_locals=names, **{name: getattr(frame, name) for name in kept})


def code_of(outcome: Any) -> Any:
    """It can stand among what `captures_of` gives."""
    return outcome.guarded_code


def is_for(capture: Any, frame: Frame) -> bool:
    return bool(capture.guard_manager.check(frame.f_locals))


def is_fault_of_tracing(error: Exception) -> bool:
    """And not of the model or its input."""
    return isinstance(error, InternalTorchDynamoError | AssertionError)


def _failed_guard(entry: Any, frame: Frame) -> str:
    try:
        reason = get_guard_fail_reason_helper(entry.guard_manager, frame.f_locals, None, None)
    except Exception:
        return "a guard failed"
    return reason.removeprefix("None: ").splitlines()[0].split("  #")[0].strip() if reason else ""


def was_captured(outcome: Any) -> bool:
    return outcome.guarded_code is not None


def was_reset(outcome: Any) -> bool:
    """Whether `torch.compiler.reset` has been called since this capture was made."""
    return outcome.guarded_code.code not in convert_frame.output_codes


def for_this_call(outcome: Any) -> Any:
    """The same verdict, which Dynamo will not remember."""
    return replace(outcome, apply_to_code=False)


@contextlib.contextmanager
def capture_turn(waits: bool = False) -> Iterator[bool]:
    """Whether this thread may capture now."""
    mine = convert_frame.compile_lock.acquire(blocking=waits)
    try:
        yield mine
    finally:
        if mine:
            convert_frame.compile_lock.release()


def hook_functions(root: nn.Module) -> list[FunctionType]:
    """The functions behind the forward hooks of a module tree, and behind the global ones."""
    tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    tables += [t for m in root.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]
    functions = set()
    for hook in (hook for table in tables for hook in table.values()):
        while isinstance(hook, functools.partial | MethodType):
            hook = hook.__func__ if isinstance(hook, MethodType) else hook.func
        functions.add(hook if isinstance(hook, FunctionType) else type(hook).__call__)
    return [function for function in functions if isinstance(function, FunctionType)]


@contextlib.contextmanager
def left_to_python(functions: Sequence[FunctionType]) -> Iterator[None]:
    """Makes a capture end its graph at a call of any of these."""
    with contextlib.ExitStack() as stack:
        for function in functions:
            stack.enter_context(mock.patch.dict(vars(function), _torchdynamo_disable=True))
        yield


def captured_scope() -> dict[str, Any]:
    """The names in which Dynamo describes where it found things: `L['self'].layers`."""
    output = InstructionTranslator.current_tx().output
    return {"L": output.local_scope, "G": output.global_scope}


def graph_break_reason(graph: fx.GraphModule) -> str | None:
    cause = getattr(graph, "compile_subgraph_reason", None)
    if cause is None or not cause.graph_break:
        return None
    place = (
        f" at {cause.user_stack[-1].filename}:{cause.user_stack[-1].lineno}"
        if cause.user_stack
        else ""
    )
    return str(cause.reason).strip().splitlines()[0] + place


def input_source(placeholder: fx.Node) -> str:
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", placeholder.name)
    return str(name() if callable(name) else name)


def size_places(graph: fx.GraphModule) -> dict[int, list[tuple[int, int]]]:
    """For each input that is a symbolic size, the inputs and dimensions that have that size."""
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    places: dict[Any, list[tuple[int, int]]] = {}
    for i, x in enumerate(examples):
        for dim, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if isinstance(size, torch.SymInt):
                places.setdefault(size.node.expr, []).append((i, dim))
    return {
        i: places.get(x.node.expr, [])
        for i, x in enumerate(examples)
        if isinstance(x, torch.SymInt) and not x.node.expr.is_number
    }


def mark_varying(x: Tensor, dims: list[int]) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dims)


def frozen_by_inductor(
    module: nn.Module, example: Sequence[Tensor], freezes: bool = True
) -> Callable[..., Any]:
    """It compiles now. Each module gets code of its own, and so its own limit on compilations."""
    from torch._inductor import config as inductor

    entry = with_own_code(call_plainly, f"frozen_{id(module):x}")
    compiled = torch.compile(entry, fullgraph=True)
    with inductor.patch(freezing=freezes):
        compiled(module, tuple(example), {})

    def call(*inputs: Tensor) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return compiled(module, tuple(x.clone() for x in inputs), {})

    return call


def is_encoder_layer(node: fx.Node) -> bool:
    return node.target is torch._transformer_encoder_layer_fwd
