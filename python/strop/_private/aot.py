"""AOTAutograd, and how ops are traced."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from strop._private import compatibility

# Torch's annotations of these are missing or too narrow.
_aot_module: Any = aot_module_simplified
_aot_config: Any = aot_config
_inductor_config: Any = inductor_config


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
    """ATen ops, from the inputs and tangents to the results and the inputs' gradients."""

    graph: fx.GraphModule
    results: list[JointResult]
    varied: list[int]  # The inputs that need gradients.

    @property
    def written(self) -> list[int]:
        return [each.written for each in self.results if each.written is not None]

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
        is_trained = inputs[i].requires_grad and (inputs[i].is_leaf or is_hidden)
        require(not is_trained, "writes to a parameter")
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
    varied = [i for i, x in enumerate(inputs) if getattr(x, "requires_grad", False)]
    joint = Joint(graph, results, varied)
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


_AUTOCAST_CALLS = frozenset(
    [
        "linear",
        "conv1d",
        "conv2d",
        "conv3d",
        "conv_transpose1d",
        "conv_transpose2d",
        "conv_transpose3d",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "scaled_dot_product_attention",
        "add",
        "mul",
    ]
)


def is_autocast(node: fx.Node) -> bool:
    """Whether this is a cast that autocast or autograd made, inside a call that takes no dtype."""
    if node.target is not torch.ops.aten._to_copy.default:
        return False
    if stack := node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack"):
        call = stack[-1][1]
        if isinstance(call, type) and not call.__module__.startswith("torch.nn."):
            return False
        return str(getattr(call, "__name__", call)).lower() in _AUTOCAST_CALLS
    return node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2] in _AUTOCAST_CALLS


def _result_count(graph: fx.GraphModule) -> int:
    results: Any = graph.graph.output_node().args[0]
    return len(results)


def keeping_draws() -> contextlib.AbstractContextManager[Any]:
    """Otherwise FX drops a random draw that nothing uses, and so changes the later ones."""
    patch: contextlib.AbstractContextManager[Any] = _inductor_config.patch(fallback_random=True)
    return patch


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
            and all(
                type(x) in (Tensor, nn.Parameter, FakeTensor)
                for x in inputs
                if isinstance(x, Tensor)
            )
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
        with _aot_config.patch(backward_pass_autocast="off"), keeping_draws():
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


def joint_of(graph: fx.GraphModule, fakes: Sequence[Tensor]) -> Joint:
    """Of a graph from `torch.export`."""

    def refuse(_: fx.GraphModule) -> Any:
        raise NotImplementedError("none of its results needs a gradient")

    with tracing(TracingContext(detect_fake_mode(fakes))):
        joint = functionalise(graph, fakes, refuse)
    assert isinstance(joint, Joint)
    return joint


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
def with_arguments(op: OpOverload, change: Callable[..., Sequence[Any]]) -> Iterator[None]:
    """While tracing, calls of `op` get what `change` makes of their arguments, in any mode."""
    key = torch._C.DispatchKey.PythonTLSSnapshot
    with _patching:
        is_outermost = key not in op.py_kernels
        op.py_kernels.setdefault(key, lambda *args: op._op_dk(key, *change(*args)))
        op._dispatch_cache.clear()
        try:
            yield
        finally:
            if is_outermost:
                del op.py_kernels[key]
                op._dispatch_cache.clear()


@compatibility.or_give_up()
def add_shape_rule(op: OpOverload, rule: Callable[..., Tensor]) -> None:
    """For an op whose own rule is in C++, and so takes no symbolic sizes."""
    op.py_kernels.setdefault(torch._C.DispatchKey.Meta, rule)
    op._dispatch_cache.clear()


# Torch 2.11 has none.
add_shape_rule(
    torch.ops.aten._transformer_encoder_layer_fwd.default, lambda x, *_: x.new_empty(x.shape)
)


@contextlib.contextmanager
def unguarded_convolutions() -> Iterator[None]:
    """Tracing asks which of torch's convolutions would run, only to learn the result's strides.

    The answer depends on thresholds of size, each of which would otherwise cost a capture.
    """
    select = torch._C._select_conv_backend

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["input"]
        shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            return select(*args, **kwargs)

    with _patching, mock.patch.object(torch._C, "_select_conv_backend", unguarded):
        yield
