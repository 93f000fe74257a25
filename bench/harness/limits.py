"""How near a call comes to what the machine can do."""

import math
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from bench.harness.job import Workload, in_float32, training_step


@dataclass(frozen=True)
class Amounts:
    """For a machine, in a second; for a workload, in a call."""

    flops: float
    bytes: float


def of_machine(threads: int, architecture: str = "native") -> Amounts:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.cpp")
        flags = ["-std=c++20", "-O2", f"-march={architecture}", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["c++", *flags, source, "-o", program], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return Amounts(*map(float, subprocess.check_output([program], env=environment).split()))


def _attention_flops(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(q[:3]) * k[2] * (q[3] + v[3]))


def _recurrent_flops(x: Any, for_input: Any, for_state: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(x[:2]) * (math.prod(for_input) + math.prod(for_state)))


def of_workload(workload: Workload) -> Amounts:
    """The products that eager computes, and the parameters that are not tables."""
    model, inputs = workload.build()
    layers = (each for each in model.modules() if not isinstance(each, nn.Embedding))
    size = sum(p.nbytes for p in {p for layer in layers for p in layer.parameters(recurse=False)})
    if workload.dtype != "fp32":  # Eager may take minutes in half precision.
        model, inputs = in_float32(model, inputs)
    uncounted = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        torch.ops.aten.mkldnn_rnn_layer: _recurrent_flops,
        torch.ops.aten.mkldnn_rnn_layer_backward: lambda *x, **_: 2 * _recurrent_flops(*x),
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        training_step(model, lambda: model(*inputs)) if workload.trains else model(*inputs)
    return Amounts(counter.get_total_flops(), size)
