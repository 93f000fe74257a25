"""What a worker process is asked to do: one workload, on one contestant, with one setup.

These are pickled, so their callables are classes, module-level functions or partials, not lambdas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

Inputs = tuple[Any, ...]  # The model's positional arguments.
Call = Callable[[], Any]  # Runs the model once on those arguments and returns its output.


def training_step(model: nn.Module, call: Call) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        model.zero_grad()
        loss: torch.Tensor = call().float().square().mean()
        loss.backward()
        return loss.detach()


DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "autocast": torch.float32,
}


class Autocast(nn.Module):
    def __init__(self, model: nn.Module, device: str = "cpu") -> None:
        super().__init__()
        self.model, self.device = model, device

    def forward(self, *inputs: Any) -> Any:
        with torch.autocast(self.device, torch.bfloat16):
            return self.model(*inputs)


def cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def in_float32(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, Inputs]:
    """The same weights and inputs, with no further rounding. It changes the model."""
    return (model.model if isinstance(model, Autocast) else model).float(), cast(
        inputs, torch.float32
    )


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    contestants: tuple[str, ...] | None = None  # The only ones that apply; None means all.
    strop_model: Callable[[], nn.Module] | None = None  # If it is written with Strop's own ops.
    trains: bool = False  # A call is a forward and a backward pass, and its output is the loss.
    dtype: str = "fp32"  # A key of DTYPES; "autocast" is to bf16.

    def admits(self, contestant: str) -> bool:
        return self.contestants is None or contestant in self.contestants

    def build(self, for_strop: bool = False, device: str = "cpu") -> tuple[nn.Module, Inputs]:
        """The model and its inputs, identical in every process and on every device."""
        torch.manual_seed(0)
        model = ((for_strop and self.strop_model) or self.model)().train(self.trains)
        torch.manual_seed(1)
        inputs = self.inputs()
        if device != "cpu":
            model = model.to(device)
            inputs = tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
        if self.dtype == "fp32":
            return model, inputs
        if self.dtype == "autocast":
            return Autocast(model, device).train(self.trains), inputs
        return model.to(DTYPES[self.dtype]), cast(inputs, DTYPES[self.dtype])


@dataclass(frozen=True)
class Setup:
    threads: int  # The intra-op thread count that every contestant is given.
    callers: int = 1  # Python threads that call the model at once.
    matmul_precision: str = "highest"  # For Strop alone: its peers keep to float32.
    avx2: bool = False  # Every contestant is held to it, or left out.
    device: str = "cpu"


@dataclass(frozen=True)
class Contestant:
    name: str
    # Converts the eager model and returns one call for each caller.
    prepare: Callable[[nn.Module, Inputs, Setup], list[Call]]
    # Modules imported before the clock for the first result starts.
    imports: tuple[str, ...] = ()
    # Given the model after the first calls; raises if they did not run the way they should have.
    verify: Callable[[nn.Module], None] | None = None


@dataclass(frozen=True)
class Job:
    workload: Workload
    contestant: Contestant
    setup: Setup
