"""`job.strategy` and `job.accelerator`: names that also answer what programs ask of Fabric's."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from strop._common.nested import mapped
from strop._common.wrappers import unwrap
from strop._job.fabric_objects import precision_plugin

# What a job has under another name, or under the same.
_ON_JOB = {
    "root_device": "device",
    "module_to_device": "to_device",
    "setup_optimizer": "setup_optimizers",
    "module_init_context": "init_module",
    "tensor_init_context": "init_tensor",
    "load_checkpoint": "load",
    "save_checkpoint": "save",
    "clip_gradients_value": "clip_gradients",
    "num_processes": "_local_size",
    **{name: name for name in ("global_rank", "local_rank", "node_rank", "world_size")},
    **{name: name for name in ("is_global_zero", "accelerator", "setup_module")},
    **{name: name for name in ("barrier", "broadcast", "all_gather", "all_reduce")},
}


class Accelerator(str):
    """The type of the job's device."""

    def name(self) -> str:
        return str(self)

    def is_available(self) -> bool:
        return True

    def auto_device_count(self) -> int:
        return 1 if self == "cpu" else torch.accelerator.device_count()


class Strategy(str):
    """It equals "shard", "replicate" or "single"."""

    _job: Any

    def __new__(cls, job: Any) -> "Strategy":
        self = super().__new__(cls, job._options.strategy)
        self._job = job
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __getattr__(self, name: str) -> Any:
        if name not in _ON_JOB:
            raise AttributeError(f"the strategy of a strop.Job has no {name!r}")
        return getattr(self._job, _ON_JOB[name])

    @property
    def num_nodes(self) -> int:
        return int(self.world_size // self.num_processes)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def precision(self) -> Any:
        """Its own `precision` is the name."""
        name = self._job._options.precision
        return precision_plugin(name, str(self.accelerator)) or SimpleNamespace(precision=name)

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._job.backward(tensor, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        return optimizer.step(**kwargs)

    def clip_gradients_norm(
        self, module: nn.Module, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        return self._job.clip_gradients(module, optimizer, None, *args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self.all_reduce(int(bool(decision)), reduce_op="min" if all else "max"))

    def batch_to_device(self, batch: Any, device: torch.device | None = None) -> Any:
        return mapped(batch, lambda x: x.to(device or self.root_device), Tensor)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return unwrap(module).state_dict()

    def load_module_state_dict(
        self, module: nn.Module, state_dict: Mapping[str, Any], strict: bool = True
    ) -> None:
        unwrap(module).load_state_dict(state_dict, strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def teardown(self) -> None:
        """Ranks part when their processes end."""
