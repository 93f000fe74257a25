"""What a job is asked to do, by Strop's names or by Fabric's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from strop import _parallel

_OFFLOADING = {"offloads": True}
_KEEPING = {"keep_gathered": True}  # These stages of ZeRO gather parameters once a step.
# Each name's strategy, and the options that it implies.
STRATEGIES: dict[str, tuple[str, dict[str, Any]]] = {
    "shard": ("shard", {}),
    "replicate": ("replicate", {}),
    "single": ("single", {}),
    "auto": ("replicate", {}),
    "single_device": ("single", {}),
    "dp": ("replicate", {}),
    "ddp": ("replicate", {}),
    "ddp_find_unused_parameters_true": ("replicate", {}),
    "ddp_find_unused_parameters_false": ("replicate", {}),
    "ddp_spawn": ("replicate", {"start_method": "spawn"}),
    "ddp_fork": ("replicate", {"start_method": "fork"}),
    "ddp_notebook": ("replicate", {"start_method": "fork"}),
    "fsdp": ("shard", {}),
    "fsdp_cpu_offload": ("shard", _OFFLOADING),
    "deepspeed": ("shard", _KEEPING),
    "deepspeed_stage_1": ("shard", _KEEPING),
    "deepspeed_stage_1_offload": ("shard", _KEEPING | _OFFLOADING),
    "deepspeed_stage_2": ("shard", _KEEPING),
    "deepspeed_stage_2_offload": ("shard", _KEEPING | _OFFLOADING),
    "deepspeed_stage_3": ("shard", {}),
    "deepspeed_stage_3_offload": ("shard", _OFFLOADING),
}
PRECISIONS = {
    "32": "32-true",
    "32-true": "32-true",
    "bf16": "bf16-mixed",
    "bf16-mixed": "bf16-mixed",
    "bf16-true": "bf16-true",
    "16-true": "16-true",
    "64": "64-true",
    "64-true": "64-true",
}
_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
# What Fabric has and Strop lacks, by the start of its name.
_LACKING = {
    ("16",): "Strop does not scale losses, as float16 needs; on CPUs Fabric takes bf16-mixed too",
    ("transformer-engine",): "Strop has no float8",
    ("xla", "single_xla", "single_tpu"): "Strop does not run on XLA",
    ("deepspeed_stage_3_offload_nvme",): "Strop does not offload to disks",
}
# `fabric run` passes its flags on in variables, for the arguments that are left at these values.
_FROM_COMMAND = {"strategy": "shard", "precision": "32", "accelerator": "auto"}


def choice(name: str, value: Any, known: Mapping[str, Any]) -> Any:
    key = str(value).lower()
    if key not in known:
        why = "".join(f": {text}" for start, text in _LACKING.items() if key.startswith(start))
        raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}{why}")
    return known[key]


def _device_type(accelerator: str) -> str:
    # Asking whether CUDA is available would leave forked ranks unable to use it. Counting does not.
    has_any = accelerator != "cpu" and torch.accelerator.device_count() > 0
    found = torch.accelerator.current_accelerator() if has_any else None
    if accelerator in ("cpu", "auto") and found is None:
        return "cpu"
    if found is None or accelerator not in ("auto", "gpu", found.type):
        raise ValueError(f"this machine has no accelerator {accelerator!r}")
    return found.type


def _count_and_indices(devices: Any) -> tuple[int, list[int]]:
    """The count is 0 if it is left open. There are indices only if devices are named."""
    if str(devices) in ("auto", "-1"):
        return 0, []
    if str(devices).isdigit() and int(devices) > 0:
        return int(devices), []
    is_text = isinstance(devices, str) and "," in devices
    listed = devices.replace(",", " ").split() if is_text else devices
    if isinstance(listed, list | tuple) and all(str(each).isdigit() for each in listed):
        indices = [int(each) for each in listed]
        if indices and len(set(indices)) == len(indices):
            return len(indices), indices
    raise ValueError(
        f"devices must be 'auto', a number of ranks or a list of different devices, not {devices!r}"
    )


@dataclass
class Options:
    """`Job`'s arguments. After `settle`, each has Strop's own spelling."""

    strategy: Any
    precision: Any
    accelerator: Any
    devices: Any
    num_nodes: Any
    units: _parallel.Units
    keep_gathered: bool
    init: _parallel.Init | None
    timeout: _parallel.Timeout
    device_mesh: Any
    broadcast_buffers: bool
    # Only Fabric's names and objects ask for the rest.
    indices: list[int] = field(default_factory=list)
    start_method: str | None = None
    offloads: bool = False
    is_hybrid: bool = False
    compute_dtype: torch.dtype | None = None
    unit_policy: Any = None
    checkpointing: dict[str, Any] = field(default_factory=dict)
    cluster: Any = None
    ignores_cluster: bool = False

    def settle(self) -> None:
        """`devices` and `num_nodes` become 0 if they are left to the launcher."""
        self.precision = "32" if self.precision is None else self.precision
        for name, default in _FROM_COMMAND.items() if os.getenv("LT_CLI_USED") == "1" else ():
            if getattr(self, name) in (default, "auto"):
                setattr(self, name, os.getenv(f"LT_{name.upper()}", getattr(self, name)))
        name = str(self.strategy).lower()
        self.strategy, implied = choice("strategy", self.strategy, STRATEGIES)
        vars(self).update(implied)
        self.precision = choice("precision", self.precision, PRECISIONS)
        self.accelerator = _device_type(self.accelerator)
        self.devices, self.indices = _count_and_indices(self.devices)
        if self.num_nodes is not None and not (str(self.num_nodes).isdigit() and self.num_nodes):
            raise ValueError(f"num_nodes must be a positive number, not {self.num_nodes!r}")
        self.num_nodes = int(self.num_nodes or 0)
        _parallel.timeout_seconds(self.timeout)
        if self.strategy == "single" and max(self.devices, self.num_nodes) > 1:
            raise ValueError("the strategy 'single' runs on one device")
        if self.device_mesh is not None and self.strategy != "shard":
            raise ValueError(f"device_mesh is for the strategy 'shard', not {self.strategy!r}")
        if self.accelerator != "cpu" and (self.offloads or name == "dp"):
            lack = "offload to the CPU" if self.offloads else "use several devices in one process"
            raise ValueError(f"Strop cannot {lack}; use the strategy {self.strategy!r} as it is")

    @property
    def local_ranks(self) -> int:
        """How many `launch` starts on a machine."""
        is_one = self.accelerator == "cpu" or self.strategy == "single"
        return self.devices or (1 if is_one else torch.accelerator.device_count())

    @property
    def nodes(self) -> int:
        return self.num_nodes or 1

    @property
    def arithmetic(self) -> _parallel.Precision | None:
        """None for float32, which changes nothing."""
        bits, kind = self.precision.split("-")
        if bits not in _DTYPES:
            return None
        return _parallel.Precision(_DTYPES[bits], kind == "mixed", self.accelerator)
