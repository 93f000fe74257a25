"""What a worker process is asked to do: one workload, on one contestant, with one setup.

These are pickled, so their callables are classes, module-level functions or partials, not lambdas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Inputs = tuple[Any, ...]  # The model's positional arguments.
Call = Callable[[], Any]  # Runs the model once on those arguments and returns its output.


def training_step(model: nn.Module, call: Call) -> torch.Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        model.zero_grad()
        loss: torch.Tensor = call().square().mean()
        loss.backward()
        return loss.detach()


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    contestants: tuple[str, ...] | None = None  # The only ones that apply; None means all.
    strop_model: Callable[[], nn.Module] | None = None  # If it is written with Strop's own ops.
    trains: bool = False  # A call is a forward and a backward pass, and its output is the loss.

    def admits(self, contestant: str) -> bool:
        return self.contestants is None or contestant in self.contestants

    def build(self, for_strop: bool = False) -> tuple[nn.Module, Inputs]:
        """The model and its inputs, identical in every process."""
        torch.manual_seed(0)
        model = ((for_strop and self.strop_model) or self.model)().train(self.trains)
        torch.manual_seed(1)
        return model, self.inputs()


@dataclass(frozen=True)
class Setup:
    threads: int  # The intra-op thread count that every contestant is given.
    callers: int = 1  # Python threads that call the model at once.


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
