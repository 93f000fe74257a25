"""The contestants, each in the model's type and with the best settings we know for it.

A peer's libraries are imported inside its function, so a missing one fails only that peer.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

from bench.harness.job import Autocast, Call, Contestant, Inputs, Setup, cast, in_float32


def eager(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    return [partial(model, *inputs)] * setup.callers


def inductor(model: nn.Module, inputs: Inputs, setup: Setup, mode: str | None = None) -> list[Call]:
    from torch._inductor import config

    # Dynamo reads this too, before the backend sees any `options`, so it has to be global.
    config.freezing = not model.training
    if not shutil.which("openssl"):  # Inductor hashes its precompiled headers with it.
        config.cpp_cache_precompile_headers = False
    return [partial(torch.compile(model, dynamic=False, mode=mode), *inputs)] * setup.callers


def inductor_with_graphs(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    """It replays CUDA graphs. On the CPU it is plain Inductor."""

    def step(call: Call) -> object:
        torch.compiler.cudagraph_mark_step_begin()  # The last call's results may be overwritten.
        return call()

    return [partial(step, call) for call in inductor(model, inputs, setup, "reduce-overhead")]


def require_cuda_graphs(model: nn.Module) -> None:
    from torch._dynamo.utils import counters

    if any(p.is_cuda for p in model.parameters()) and counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError("Inductor ran without CUDA graphs")


def inductor_autotuned(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    """Inductor at its fastest. A contestant of its own, as it takes twice as long to compile."""
    from torch._inductor import config

    config.max_autotune = config.cpp_wrapper = True
    return inductor(model, inputs, setup)


def static_runtime(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    # torch 2.16 no longer exports these two from `torch.jit`.
    from torch.jit._freeze import freeze
    from torch.jit._trace import trace

    frozen = freeze(trace(model, inputs, check_trace=False))
    # An instance owns its intermediate buffers, so callers cannot share one.
    instances = [torch._C._jit_to_static_module(frozen._c) for _ in range(setup.callers)]
    return [partial(instance, *inputs) for instance in instances]


def onnx_runtime(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = setup.threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, inputs, path, external_data=False)
        runtime = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {arg.name: x.numpy() for arg, x in zip(runtime.get_inputs(), inputs, strict=True)}
    names = [output.name for output in runtime.get_outputs()]
    return [partial(runtime.run, names, feed)] * setup.callers


class _Float32Outside(nn.Module):
    """NumPy, through which OpenVINO is called, has no bfloat16."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*cast(inputs, next(self.parameters()).dtype)).float()


def openvino(model: nn.Module, inputs: Inputs, setup: Setup, widens: bool = True) -> list[Call]:
    """Its usual way to half precision is a model in fp32, with a hint."""
    import openvino as ov

    dtype = (
        torch.bfloat16
        if isinstance(model, Autocast)
        else next(model.parameters(), torch.zeros(())).dtype
    )
    hint, ability = {torch.bfloat16: ("bf16", "BF16"), torch.float16: ("f16", "FP16")}.get(
        dtype, ("f32", "FP32")
    )
    # Asked for a type that the processor lacks, it would silently take another.
    if ability not in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        hint = "f32"
    if not widens:
        model, inputs = _Float32Outside(model), cast(inputs, torch.float32)
    elif dtype != torch.float32:
        model, inputs = in_float32(model, inputs)
    program = torch.export.export(model, inputs)
    converted = ov.convert_model(program, input=[x.shape for x in inputs])  # Static shapes.
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": hint,  # The default is bf16 where the CPU has it.
        # Requests queue unless each has a stream. The thread count is the total over the streams,
        # whereas the other contestants also compute on every calling thread.
        "NUM_STREAMS": setup.callers,
        "INFERENCE_NUM_THREADS": max(setup.threads, setup.callers),
    }
    compiled = ov.Core().compile_model(converted, "CPU", config)
    arrays = [x.numpy() for x in inputs]

    def call(request: ov.InferRequest) -> tuple[object, ...]:
        return request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()

    return [partial(call, compiled.create_infer_request()) for _ in range(setup.callers)]


def strop_engine(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    import strop

    torch.set_float32_matmul_precision(setup.matmul_precision)
    return [partial(strop.compile(model), *inputs)] * setup.callers


def strop_opened(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    import strop

    torch.set_float32_matmul_precision(setup.matmul_precision)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        strop.export(model, inputs, path, dynamic_shapes=(None,) * len(inputs))
        return [partial(strop.open(path), *inputs)] * setup.callers


def require_engine_calls(model: nn.Module) -> None:
    import strop

    report = strop.explain(model)
    if report.engine_calls == 0:
        raise RuntimeError(f"no call ran on the engine; {report.eager_calls} ran eagerly")


STROP, OPENED, HALF_WEIGHTS = "strop", "strop-open", "openvino-half-weights"
CUDA_GRAPHS = "inductor-reduce-overhead"
ON_CUDA = ("eager", "inductor", CUDA_GRAPHS, STROP)
_OPENVINO = ("openvino", "openvino.frontend.pytorch.fx_decoder")

CONTESTANTS: dict[str, Contestant] = {
    contestant.name: contestant
    for contestant in (
        Contestant("eager", eager),
        Contestant("inductor", inductor, ("torch._inductor.compile_fx",)),
        Contestant("inductor-autotuned", inductor_autotuned, ("torch._inductor.compile_fx",)),
        Contestant(
            CUDA_GRAPHS,
            inductor_with_graphs,
            ("torch._inductor.compile_fx",),
            verify=require_cuda_graphs,
        ),
        Contestant("static-runtime", static_runtime),
        Contestant(
            "onnxruntime",
            onnx_runtime,
            ("onnxruntime", "onnxscript", "torch.onnx._internal.exporter._compat"),
        ),
        Contestant("openvino", openvino, _OPENVINO),
        # With the weights in half precision, which it may then keep so in memory.
        Contestant(HALF_WEIGHTS, partial(openvino, widens=False), _OPENVINO),
        Contestant(STROP, strop_engine, ("strop",), verify=require_engine_calls),
        Contestant(OPENED, strop_opened, ("strop",)),
    )
}
