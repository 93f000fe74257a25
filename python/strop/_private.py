"""Every use of torch's private Python API. A new version of torch can break only this file."""

import contextlib
import copy
import functools
import logging
import re
import sys
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import Tensor, fx, nn
from torch._C._dynamo import eval_frame
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, convert_frame, trace_rules
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import (
    GuardBuilder,
    _get_closure_vars,
    get_guard_fail_reason_helper,
    install_guard,
)
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._export import utils as export_utils
from torch._functorch import aot_autograd
from torch._functorch import config as aot_config
from torch._guards import TracingContext
from torch._library.fake_impl import allocate_size
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import SUPPORTED_NODES, tree_flatten, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "OpOverload",
    "enable_python_dispatcher",
    "set_eval_frame",
    "skip_code",
    "tree_flatten",
    "unset_fake_temporarily",
]

# Dynamo steers itself with these, so a backend must let them through.
RESTARTS = (RestartAnalysis,)

# Torch's annotations of these are missing or too narrow.
set_eval_frame: Callable[[Any], Any] = eval_frame.set_eval_frame
_aot_module: Any = aot_autograd.aot_module_simplified
_aot_config: Any = aot_config
_shape_config: Any = shape_config
_compiler_config: Any = torch.compiler.config

Frame = Any
# Takes whether sizes are symbolic, the names of integer attributes that are, and the sources of the
# vectors whose length may be anything, 0 and 1 included.
Capture = Callable[[bool, Sequence[str], Collection[str]], Any]
Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


# How a module is called. `nn.Module.compile` attaches at the same place.


def call_hook(module: nn.Module) -> Any:
    return module.__dict__.get("_compiled_call_impl")


def set_call_hook(module: nn.Module, hook: Callable[..., Any] | None) -> None:
    if hook is None:
        module.__dict__.pop("_compiled_call_impl", None)
    else:
        module.__dict__["_compiled_call_impl"] = hook


def call_plainly(self: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the module's hooks and `forward`. It is also where capture starts."""
    return self._call_impl(*args, **kwargs)


def all_calls_through(
    function: Callable[[nn.Module, Any, Any], Any],
) -> contextlib.AbstractContextManager[Any]:
    """Takes the place of every module's `__call__`. Hooks would turn off torch's fast paths."""
    return mock.patch.object(
        nn.Module, "__call__", lambda self, *args, **kwargs: function(self, args, kwargs)
    )


def set_default_call_hook(function: Callable[[nn.Module, Any, Any], Any]) -> None:
    """For the modules that have none of their own."""

    def hook(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_impl(*args, **kwargs)
        return function(self, args, kwargs)

    nn.Module._compiled_call_impl = hook


@contextlib.contextmanager
def timing_calls(module: nn.Module) -> Iterator[list[float]]:
    """Gives the seconds of each call of the module, through whatever hook it has."""
    spent: list[float] = []
    hook = call_hook(module)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = (hook or module._call_impl)(*args, **kwargs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        spent.append(time.perf_counter() - start)
        return result

    set_call_hook(module, timed)
    try:
        yield spent
    finally:
        set_call_hook(module, hook)


_CALLER = nn.Module._wrapped_call_impl.__code__


def module_calling_hook() -> nn.Module | None:
    """For a call hook to ask. There is none if Dynamo has inlined the module's `__call__`."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code is _CALLER else None


def without_torch_compile(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped to make this module, or else the module."""
    is_wrapper = isinstance(module, torch._dynamo.eval_frame.OptimizedModule)
    return module.get_submodule("_orig_mod") if is_wrapper else module


# Dynamo.


class GuardNode:
    """The guards on one object, and the steps from it to other objects."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.source: str = manager.get_source()

    def checks(self) -> list[str]:
        return [type(guard).__name__ for guard in self._manager.get_leaf_guards()]

    def checks_order(self) -> bool:
        return hasattr(self._manager, "get_key_value_managers")

    def children(self) -> Iterator[tuple[str, str, "GuardNode"]]:
        """The kind of each step, its key, index or name as text, and where it leads."""
        manager = self._manager
        for accessor, child in zip(
            manager.get_accessors(), manager.get_child_managers(), strict=True
        ):
            kind, _, detail = accessor.repr().partition("(")
            yield kind, detail.removesuffix(")"), GuardNode(child)
        for index, pair in manager.get_key_value_managers().items() if self.checks_order() else ():
            for kind, child in zip(("key", "value"), pair, strict=True):
                if child is not None:
                    yield kind, str(index), GuardNode(child)


class CapturedCode:
    """What Dynamo runs in place of a function, when its guards hold."""

    def __init__(self, function: Callable[..., Any], entry: Any) -> None:
        self._globals, self._code, self._guards = (
            function.__globals__,
            entry.code,
            entry.guard_manager,
        )
        self.fits: Callable[[dict[str, Any]], bool] = self._guards.check

    @property
    def guards(self) -> GuardNode:
        return GuardNode(self._guards.root)

    def pruned(self, sources: set[str]) -> Callable[[dict[str, Any]], bool]:
        """The global guards, and those on `sources`, each of which comes with its parents."""
        original = self._guards
        root = original.root.clone_manager(
            lambda m: m is original.root or m.get_source() in sources
        )
        return lambda names: original is not None and root.check(names)  # The copy needs it alive.

    def weak_function(self) -> Callable[[], Callable[..., Any] | None]:
        """Gives the code as a function, for as long as Dynamo keeps it."""
        skip_code(self._code)
        reference, names = weakref.ref(self._code), self._globals
        return lambda: None if (code := reference()) is None else FunctionType(code, names)


def captures_of(function: Callable[..., Any]) -> list[CapturedCode]:
    entries = eval_frame._debug_get_cache_entry_list(function.__code__)
    return [CapturedCode(function, entry) for entry in entries if entry.code is not None]


def _is_transformer_forward(code: CodeType) -> bool:
    """Dynamo starts no capture in torch's own code. These break the graph to look at their masks,
    and would otherwise run eagerly from there on."""
    return code.co_filename == nn.modules.transformer.__file__ and "forward" in code.co_name


class FrameHandler:
    """What Dynamo calls for each Python frame that none of its captures fits."""

    def __init__(self, backend: Backend) -> None:
        self._torchdynamo_orig_backend = backend  # Dynamo keys its captures by this.
        self._hooks = Hooks()
        self._convert_any = convert_frame.convert_frame(backend, self._hooks)
        self._convert_users = convert_frame.catch_errors_wrapper(self._convert_any, self._hooks)

    def _convert(self, frame: Frame, entry: Any, state: Any) -> Any:
        if _is_transformer_forward(frame.f_code):
            return self._convert_any(frame, entry, self._hooks, state)
        return self._convert_users(frame, entry, state)

    def __call__(self, frame: Frame, entry: Any, state: Any) -> Any:
        if trace_rules.check(frame.f_code) and not _is_transformer_forward(frame.f_code):
            return self._convert(frame, entry, state)

        def capture(dynamic: bool, integers: Sequence[str], lists: Collection[str]) -> Any:
            sources = [
                re.escape(re.sub(r"^(\w+)(?<!^G)", r"L['\1']", name)) + "$" for name in integers
            ]
            sources.append(torch.compiler.config.dynamic_sources)
            unbacked = [re.sub(r"\W", ".", source) + "$" for source in lists]
            unbacked.append(torch.compiler.config.unbacked_sources)
            with (
                config.patch(
                    allow_rnn=True,
                    assume_static_by_default=not dynamic,
                    automatic_dynamic_shapes=dynamic,
                    optimize_ddp=False,
                    specialize_float=True,
                    suppress_errors=False,
                    recompile_limit=1 << 20,  # The subclass decides when to stop.
                    accumulated_recompile_limit=1 << 20,
                ),
                _shape_config.patch(use_duck_shape=False),
                _compiler_config.patch(
                    dynamic_sources=",".join(filter(None, sources)),
                    unbacked_sources=",".join(filter(None, unbacked)),
                ),
                unguarded_convolutions(),
            ):
                return self._convert(frame, entry, state)

        # None runs this one frame, and all that it calls, without Dynamo.
        eagerly = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        return self.handle(frame, capture) or ConvertFrameReturn(eagerly, apply_to_code=False)

    def handle(self, frame: Frame, capture: Capture) -> Any:
        """Returns what `capture` did, or None for an eager call."""
        raise NotImplementedError

    def captures_of(self, code: CodeType) -> list[Any]:
        backend = self._torchdynamo_orig_backend
        return [
            entry
            for entry in eval_frame._debug_get_cache_entry_list(code)
            if entry.backend is backend
        ]

    def why_no_capture_fits(self, frame: Frame) -> str:
        """The guard that fails in the capture that was made last."""
        entry = max(self.captures_of(frame.f_code), key=lambda e: e.compile_id.frame_compile_id)
        try:
            reason = get_guard_fail_reason_helper(entry.guard_manager, frame.f_locals, None, None)
        except Exception:
            return "a guard failed"
        return (
            reason.removeprefix("None: ").splitlines()[0].split("  #")[0].strip() if reason else ""
        )


def was_captured(outcome: Any) -> bool:
    return outcome.guarded_code is not None


def for_this_call(outcome: Any) -> Any:
    """The same verdict, which Dynamo will not remember."""
    return replace(outcome, apply_to_code=False)


@contextlib.contextmanager
def capture_turn() -> Iterator[bool]:
    """Whether this thread may capture now. It does not wait for another."""
    mine = convert_frame.compile_lock.acquire(blocking=False)
    try:
        yield mine
    finally:
        if mine:
            convert_frame.compile_lock.release()


def tighten_guards() -> None:
    """Makes the capture in progress notice three changes that Dynamo would not.

    They are a hook that is added, a list inside a tuple that changes, and an OrderedDict's order.
    """
    output = InstructionTranslator.current_tx().output
    for guard in list(output.guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif guard.create_fn in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
            install_guard(guard.originating_source.make_guard(_guard_contents))
    for source in output.guard_on_key_order:
        install_guard(source.make_guard(_guard_contents))


def _guard_contents(builder: GuardBuilder, guard: Any) -> None:
    value = builder.get(guard)
    if isinstance(value, OrderedDict) and len(value) > 1 and all(type(key) is str for key in value):
        contents: list[Any] = list(value)
    elif isinstance(value, tuple) and any(isinstance(x, list | set | dict) for x in _nested(value)):
        contents = copy.deepcopy(list(value))
    else:
        return
    builder.add_python_lambda_leaf_guard_to_root(
        [f"list({builder.arg_ref(guard)}) == ___contents"],
        [f"list({guard.name}) == {contents}"],
        closure_vars={**_get_closure_vars(), "___contents": contents},
    )


def _nested(items: tuple[Any, ...]) -> Iterator[Any]:
    for item in items:
        yield from _nested(item) if isinstance(item, tuple) else [item]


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


def frozen_by_inductor(module: nn.Module, example: Sequence[Tensor]) -> Callable[..., Any]:
    """It compiles now. Each module gets code of its own, and so its own limit on compilations."""
    from torch._inductor import config as inductor

    template = call_plainly
    entry = FunctionType(
        template.__code__.replace(co_name=f"frozen_{id(module):x}"),
        {"__name__": __name__, "__builtins__": __builtins__},
    )
    compiled = torch.compile(entry, fullgraph=True)
    with inductor.patch(freezing=True):
        compiled(module, tuple(example), {})

    def call(*inputs: Tensor) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return compiled(module, tuple(x.clone() for x in inputs), {})

    return call


def is_encoder_layer(node: fx.Node) -> bool:
    return node.target is torch._transformer_encoder_layer_fwd


# AOTAutograd.


@dataclass
class Functional:
    """A graph of ATen ops that changes nothing, and the code that stands for the original."""

    run: Callable[..., Any]
    is_whole: bool  # The graph has the original's very inputs and results, and `run` adds nothing.
    mutated: Sequence[int]  # The inputs that `run` writes to afterwards.


@dataclass
class JointResult:
    is_differentiable: bool
    is_returned: bool = False  # The others are new values of inputs, and bases of views.
    written: int | None = None
    viewed_input: int | None = None
    viewed_result: int | None = None
    is_detached: bool = False


@dataclass
class Joint:
    """A graph of ATen ops, from the inputs and tangents to the results and the inputs' gradients."""

    graph: fx.GraphModule
    results: list[JointResult]

    @property
    def tangents(self) -> int:
        return sum(each.is_differentiable for each in self.results)


class _JointFoundError(Exception):
    pass


def _joint(graph: fx.GraphModule, inputs: Sequence[Any], facts: Any, has_gradients: bool) -> Joint:
    def require(condition: object, what: str) -> None:
        if not condition:
            raise NotImplementedError(f"it needs gradients and {what}")

    require(has_gradients and facts.grad_enabled_mutation is None, "switches them on or off")
    require(not facts.tokens, "has ops with side effects")
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    require(
        all(type(x) in (Tensor, nn.Parameter, FakeTensor) for x in tensors),
        "takes a tensor subclass",
    )
    written = list(facts.mutated_inp_runtime_indices)
    results = []
    for i in written:
        info = facts.input_info[i]
        is_hidden = (
            info.mutations_hidden_from_autograd or info.mutations_under_no_grad_or_inference_mode
        )
        require(not info.mutates_metadata, "changes the sizes of an input")
        require(not (info.requires_grad and is_hidden), "writes to a parameter")
        results.append(JointResult(info.requires_grad, written=i))
    outputs: Any = graph.graph.output_node().args[0]
    examples = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    for info in facts.output_info:
        kind, is_tensor = info.output_type.name, issubclass(info.raw_type, Tensor)
        result = JointResult(False, is_returned=True, is_detached=not info.requires_grad)
        base = None
        if kind in ("is_input", "alias_of_input"):
            require(
                kind == "is_input" or info.base_idx not in written,
                "returns a view of what it writes to",
            )
            result.viewed_input, base = info.base_idx, examples[info.base_idx]
        elif kind.startswith("alias_of_intermediate"):
            skipped = 0 if kind.endswith("user_output") else len(facts.output_info)
            result.viewed_result = len(written) + skipped + info.base_idx
            base = outputs[result.viewed_result].meta["val"]
        else:
            result.is_differentiable = is_tensor and getattr(
                info, "requires_grad_for_backward", info.requires_grad
            )
        require(
            base is None or base.dtype == outputs[len(results)].meta["val"].dtype,
            "returns a view of another type",
        )
        results.append(result)
    results += [JointResult(True) for _ in range(facts.num_intermediate_bases)]
    joint = Joint(graph, results)
    require(
        len(examples) == len(inputs) + joint.tangents
        and len(outputs) == len(results) + len(inputs),
        "writes to inputs that overlap",
    )
    return joint


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def checkpoint_of(node: fx.Node) -> int:
    """The region of `torch.utils.checkpoint` in which the node is to be computed again, or -1."""
    policy = getattr(node.meta.get("recompute"), "name", "")
    return int(node.meta.get("ac_graph_id", 0)) % 2**31 if policy.endswith("RECOMPUTE") else -1


def _result_count(graph: fx.GraphModule) -> int:
    results: Any = graph.graph.output_node().args[0]
    return len(results)


def functionalise(
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Callable[[list[Any]], list[Any]]],
) -> Functional | Joint:
    """Traces `graph` down to ATen ops. If no result needs gradients, `compiler` gets them."""
    is_whole, has_gradients = False, torch.is_grad_enabled()
    mutated: Sequence[int] = ()

    def compile_inference(aten: fx.GraphModule, _inputs: Any) -> Any:
        nonlocal is_whole, mutated
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        same_inputs = len(aten.graph.find_nodes(op="placeholder")) == len(inputs)
        if facts.mutated_inp_runtime_indices:
            mutated = facts.mutated_inp_runtime_indices if same_inputs else range(len(inputs))
        is_whole = (
            same_inputs
            and not mutated
            and facts.num_outputs_aliased == 0
            and facts.grad_enabled_mutation is None
            and not facts.tokens
            and _result_count(aten) == _result_count(graph)
            and all(type(x) in (Tensor, nn.Parameter) for x in inputs if isinstance(x, Tensor))
        )
        run: Any = compiler(aten)
        run._boxed_call = True
        return run

    def stop_at_joint(joint: fx.GraphModule, *_: Any, **__: Any) -> Any:
        # Nothing hands a partitioner the facts about the results, and its callers have them.
        frames = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
        facts = next(names["fw_metadata"] for names in frames if "fw_metadata" in names)
        raise _JointFoundError(_joint(joint, inputs, facts, has_gradients))

    try:
        # Eager's backward pass is meant to run outside autocast.
        with _aot_config.patch(backward_pass_autocast="off"):
            run = _aot_module(
                graph,
                inputs,
                compile_inference,
                partition_fn=stop_at_joint,
                inference_compiler=compile_inference,
            )
    except _JointFoundError as found:
        joint: Joint = found.args[0]
        return joint
    return Functional(run, is_whole, mutated)


_patching = threading.RLock()


@contextlib.contextmanager
def traced_as(replacements: dict[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """While tracing, makes ops call these functions in place of torch's Python decompositions.

    None leaves the op whole, and a function that returns `NotImplemented` leaves the call to torch.
    Eager calls never see Python's kernels, so other threads are safe.
    """

    def or_original(op: OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
        original = originals[op].get(keys[1]) or functools.partial(op._op_dk, keys[1])

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return original(*args, **kwargs) if result is NotImplemented else result

        return call

    keys = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
    with _patching:
        originals = {op: dict(op.py_kernels) for op in replacements}
        try:
            for op, function in replacements.items():
                for key in keys:
                    op.py_kernels.pop(key, None)
                    if function is not None:
                        op.py_kernels[key] = or_original(op, function)
                op._dispatch_cache.clear()
            yield
        finally:
            for op, kernels in originals.items():
                op.py_kernels.clear()
                op.py_kernels.update(kernels)
                op._dispatch_cache.clear()


@contextlib.contextmanager
def unguarded_convolutions() -> Iterator[None]:
    """Tracing asks which of torch's convolutions would run, only to learn the result's strides.

    The answer depends on thresholds of size, each of which would otherwise cost a capture.
    """
    select = torch._C._select_conv_backend

    def unguarded(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            return select(x, *args, **kwargs)

    with _patching, mock.patch.object(torch._C, "_select_conv_backend", unguarded):
        yield


# Tensors, real and traced.


def tracks_tangents() -> bool:
    """Forward-mode derivatives ignore `no_grad`, and Dynamo has no guard for them."""
    return forward_ad._current_level >= 0


def snapshot(tree: Any) -> Any:
    """A deep copy, of key-value caches too, that a model can change without harm."""
    with torch.inference_mode(False):
        return copy.deepcopy(copy_tensors(tree))


def copy_tensors(tree: Any) -> Any:
    """Copies that Dynamo cannot tell from the originals: with their strides, and as many."""
    copies: dict[int, Tensor] = {}

    def copy_of(x: Tensor) -> Tensor:
        if x.layout != torch.strided or x.is_nested or x.numel() == 0:
            return x.detach().clone()
        extent = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        return (
            x.detach().as_strided((extent,), (1,)).clone().as_strided(x.shape, x.stride()).detach()
        )

    return tree_map_only(Tensor, lambda x: copies.setdefault(id(x), copy_of(x)), tree)


def data_dependent_size() -> Any:
    """For a fake op. The public way makes Dynamo break its graph unless it is told otherwise."""
    return allocate_size(torch.library.get_ctx()._shape_env)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def storage_identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def expression_of(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Basic:
    return number.node.expr


def example_of(number: torch.SymInt | torch.SymFloat) -> float | None:
    hint: Any = number.node.hint
    return hint if isinstance(hint, int | float) else None


# Other libraries' wrappers, by the names of their classes, and where each keeps its module.

WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "lightning.fabric.wrappers._FabricModule": "_original_module",
    "lightning_fabric.wrappers._FabricModule": "_original_module",
}
OTHER_WRAPPER_SEGMENTS = ("_forward_module", "_fsdp_wrapped_module")


# A module's state.

EXTRA_STATE = "_extra_state"


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    named = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in named if tensor is not None]


def is_persistent(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def extra_state_keys(root: nn.Module) -> list[str]:
    modules = root.named_modules(remove_duplicate=False)
    return [f"{path}.{EXTRA_STATE}".lstrip(".") for path, each in modules if has_extra_state(each)]


def state_versions(state: Any) -> dict[str, Any]:
    return getattr(state, "_metadata", {})


def loads_plainly(module: nn.Module) -> bool:
    """Whether loading its own state comes down to copying each tensor."""
    method = getattr(module._load_from_state_dict, "__func__", None)
    return (
        method is nn.Module._load_from_state_dict
        and not module._load_state_dict_pre_hooks
        and not has_extra_state(module)
    )


def load_own_state(
    module: nn.Module, state: dict[str, Any], prefix: str, version: Any, *reports: Any
) -> None:
    module._load_from_state_dict(state, prefix, dict(version), True, *reports)


def has_load_post_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_post_hooks)


def run_load_post_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))


def adopt_state(module: nn.Module, name: str, value: Any) -> None:
    """Registers a parameter or a buffer, under any name."""
    if isinstance(value, nn.Parameter):
        module._parameters[name] = value
    else:
        module._buffers[name] = value


def table_with(module: nn.Module, name: str) -> dict[str, Any]:
    if name not in module._parameters and name not in module._buffers:
        raise KeyError(name)
    return module._parameters if name in module._parameters else module._buffers


# Exporting.

TRACED_TENSORS = (FakeTensor, FunctionalTensor)


def sizes_down_to_one(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Otherwise a trace assumes, without a guard, that no symbolic size is 0 or 1."""
    patch: contextlib.AbstractContextManager[Any] = _shape_config.patch(
        backed_size_oblivious=enabled
    )
    return patch


def tracing_quietly() -> contextlib.AbstractContextManager[Any]:
    """Torch logs a traceback for each op that fails in a trace, even one that was only a try."""
    return mock.patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


def composite_decompositions() -> dict[Any, Any]:
    """Those that AOTAutograd applies, and no more, so that both routes give one set of ops."""
    table: dict[Any, Any] = {
        op: export_utils._get_decomp_for_cia(op) for op in export_utils._collect_all_valid_cia_ops()
    }
    return {op: function for op, function in table.items() if not op._schema.is_mutable}


def size_guards(fakes: Sequence[Any]) -> Iterator[Any]:
    sizes: list[Any] = [n for x in fakes for n in x.shape if isinstance(n, torch.SymInt)]
    for shapes in {size.node.shape_env for size in sizes}:
        for guard in shapes.guards:
            if (condition := shapes.replace(guard.expr)) is not sympy.true:
                yield condition


def relabelled(condition: Any, labels: dict[Any, Any]) -> str:
    names = {str(symbol): str(label) for symbol, label in labels.items()}
    return re.sub(
        r"\b[su]\d+\b",
        lambda match: names.get(match[0], match[0]),
        PythonPrinter().doprint(condition),
    )


def argument_names(program: Any) -> list[str]:
    """Of the positional arguments that it was exported with."""
    count = len(children_of_spec(children_of_spec(program.call_spec.in_spec)[0]))
    return list(program.module_call_graph[0].signature.forward_arg_names or ())[:count]


def children_of_spec(spec: Any) -> list[Any]:
    return list(spec.children() if hasattr(spec, "children") else spec.children_specs)


def registered_dataclass(name: str) -> Any:
    """The class of this name, if its module is imported and torch already takes it apart."""
    module, _, own = name.rpartition(".")
    found = vars(sys.modules[module]).get(own) if module in sys.modules else None
    return (
        found
        if isinstance(found, type) and is_dataclass(found) and found in SUPPORTED_NODES
        else None
    )
