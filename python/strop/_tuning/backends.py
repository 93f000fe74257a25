"""The backends that `strop.tune` chooses among, and the interface for adding one."""

import abc
import copy
import functools
import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from strop import _private
from strop._tuning.process_bound import in_this_process, leaked_by_children

Call = Callable[..., Sequence[Tensor]]


class Backend(abc.ABC):
    """Runs the graphs that are captured from a part of a model.

    Capture, guards and fallback stay with Strop, so the model stays the same model: what is built
    is only called while its weights and assumptions hold, and the engine runs every other call.
    """

    name: str

    @abc.abstractmethod
    def build(self, module: nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any) -> Call:
        """Returns something to call in place of `module`, from any thread.

        `module` takes tensors, returns a tuple of new tensors, changes nothing, and has its own
        copy of the weights. `dynamic_shapes`, as `torch.export` takes it, has the sizes that vary.
        """


_registered: dict[str, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Makes it known by its name, to `strop.tune` and to `strop.load`."""
    if not isinstance(backend, Backend) or not isinstance(getattr(backend, "name", None), str):
        raise TypeError(f"expected an instance of strop.Backend that has a name, not {backend!r}")
    if backend.name in OWN or (backend.name in PEERS and backend is not PEERS[backend.name]):
        raise ValueError(f"the name '{backend.name}' is taken")
    _registered[backend.name] = backend


class _Inductor(Backend):
    name = "inductor"

    def build(self, module: nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any) -> Call:
        example = copy.deepcopy(example)
        for x, dims in zip(example, dynamic_shapes[0], strict=True):
            _private.mark_varying(x, list(dims))
        freezes = not reads_in_place(self, module.state_dict().values())
        return _private.frozen_by_inductor(module, example, freezes)


def reads_in_place(backend: Backend, weights: Iterable[Tensor]) -> bool:
    """Whether it gets the weights themselves, and so simply uses a changed one.

    Only the CPU's memory can be watched. Elsewhere, a copy would have to be compared in every call.
    """
    return isinstance(backend, _Inductor) and not all(x.is_cpu for x in weights)


def _zero_masked_rows(attention: fx.Node, mask: fx.Node) -> None:
    """A query that may see no key gets zeros in eager, and NaN or a mean in other runtimes."""
    aten: Any = torch.ops.aten

    def add(op: Any, *args: Any) -> fx.Node:
        node = attention.graph.call_function(op, args)
        node.meta = attention.meta | {"val": op(*fx.map_arg(args, lambda x: x.meta["val"]))}
        return node

    with attention.graph.inserting_before(attention):
        plain = attention.graph.node_copy(attention)
        if mask.meta["val"].is_floating_point():
            mask = add(aten.ne.Scalar, mask, -torch.inf)
        is_blind = add(aten.logical_not.default, add(aten.any.dim, mask, -1, True))
        zeroed = add(aten.masked_fill.Scalar, plain, is_blind, 0.0)
    # A copy keeps the strides, on which later views rely.
    attention.target, attention.args, attention.kwargs = aten.copy.default, (plain, zeroed), {}


def _exported(module: nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any) -> Any:
    program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    op = torch.ops.aten.scaled_dot_product_attention.default
    for node in program.graph.find_nodes(op="call_function", target=op):
        mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
        if isinstance(mask, fx.Node):
            _zero_masked_rows(node, mask)
    program.graph_module.recompile()
    return program


class _OnnxRuntime(Backend):
    name = "onnxruntime"

    def build(self, module: nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any) -> Call:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnx
        import onnxruntime

        try:
            program = torch.onnx.export(_exported(module, example, dynamic_shapes), verbose=False)
        except torch.onnx.OnnxExporterError as error:  # Its message is only advice.
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise RuntimeError(f"it has no form in ONNX: {cause}") from error
        assert program is not None
        onnx.save(program.model_proto, file := io.BytesIO())
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        # Its threads would otherwise go on spinning while torch's work.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]

        def call(*inputs: Tensor) -> list[Tensor]:
            feed = {name: x.clone().numpy() for name, x in zip(names, inputs, strict=True)}
            return [torch.from_numpy(result) for result in session.run(None, feed)]

        return in_this_process(call)


@functools.cache
def _openvino_core() -> Any:
    """One for good. With AMX, each sets up a stack for signals, and if they end in another order
    than the reverse of their making, the next signal finds a freed stack and kills the process.
    """
    import openvino

    return leaked_by_children(openvino.Core())


class _OpenVino(Backend):
    name = "openvino"

    def build(self, module: nn.Module, example: tuple[Tensor, ...], dynamic_shapes: Any) -> Call:
        os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
        import openvino

        program = _exported(module, example, dynamic_shapes)
        shapes = [
            [-1 if d in dims else n for d, n in enumerate(x.shape)]
            for x, dims in zip(example, dynamic_shapes[0], strict=True)
        ]
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        converted = openvino.convert_model(
            program, input=[openvino.PartialShape(each) for each in shapes]
        )
        compiled = _openvino_core().compile_model(converted, "CPU", settings)
        idle: list[Any] = []

        def call(*inputs: Tensor) -> list[Tensor]:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled.create_infer_request()
            results = request.infer(
                [x.clone().numpy() for x in inputs], share_inputs=True
            ).to_tuple()
            idle.append(request)
            return [torch.from_numpy(result) for result in results]

        return in_this_process(call)


OWN = ("eager", "strop", "strop-bf16", "strop-int8", "strop-int4")
# By how long they take to build.
PEERS: dict[str, Backend] = {each.name: each for each in (_OpenVino(), _OnnxRuntime(), _Inductor())}


def backend_named(name: str) -> Backend | None:
    return _registered.get(name) or PEERS.get(name)
