"""Reads Fabric's strategies, accelerators and plugins as options, without importing Lightning.

Whatever would make Fabric compute something else is either honoured or refused.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from strop._job.options import Options

# These tune DDP's and FSDP's machinery, or ask for what Strop always does.
_IDLE = {
    *("find_unused_parameters", "static_graph", "gradient_as_bucket_view", "bucket_cap_mb"),
    *("use_orig_params", "limit_all_gathers", "forward_prefetch", "backward_prefetch"),
    *("sync_module_states", "check_reduction", "skip_all_reduce_unused_params"),
}
_PRECISIONS = ("Precision", "HalfPrecision", "DoublePrecision", "MixedPrecision", "FSDPPrecision")
_ACCELERATORS = {"CPUAccelerator": "cpu", "CUDAAccelerator": "cuda", "MPSAccelerator": "mps"}
_DETECTED = ("SLURMEnvironment", "TorchElasticEnvironment", "LSFEnvironment")


def _fabric_class(value: Any) -> str:
    """Empty for a subclass, whose methods Strop would not call."""
    is_own = type(value).__module__.startswith(("lightning.fabric.", "lightning_fabric."))
    return type(value).__name__ if is_own else ""


def _read_plugin(options: Options, plugin: Any) -> None:
    name = _fabric_class(plugin)
    if name in _PRECISIONS:
        if str(options.precision) not in ("32", "None", plugin.precision):
            raise ValueError(f"precision={options.precision!r} contradicts the {name} plugin")
        options.precision = plugin.precision
    elif name == "LightningEnvironment":
        options.ignores_cluster = True
    elif hasattr(type(plugin), "creates_processes_externally"):
        options.cluster = None if name in _DETECTED else plugin
    elif name != "TorchCheckpointIO":
        raise ValueError(
            f"the plugin {type(plugin).__name__} is not supported: a Job takes cluster "
            f"environments, and Fabric's own {', '.join(_PRECISIONS)}"
        )


def _read_fsdp(options: Options, strategy: Any) -> dict[str, Any]:
    rest = dict(strategy._fsdp_kwargs)
    kind = strategy.sharding_strategy.name
    options.strategy = "replicate" if kind == "NO_SHARD" else "shard"
    options.keep_gathered |= kind in ("SHARD_GRAD_OP", "_HYBRID_SHARD_ZERO2")
    options.is_hybrid = "HYBRID" in kind
    options.offloads = strategy.cpu_offload.offload_params
    options.checkpointing = strategy._activation_checkpointing_kwargs
    options.unit_policy = rest.pop("auto_wrap_policy", None)
    options.init = rest.pop("param_init_fn", None) or options.init
    options.device_mesh = rest.pop("device_mesh", options.device_mesh)
    dtype = getattr(strategy.mixed_precision, "param_dtype", None)
    if dtype == torch.bfloat16 and options.strategy == "shard":
        options.compute_dtype = dtype
    elif dtype not in (None, torch.float32):
        rest["mixed_precision"] = dtype
    return rest


def _read_strategy(options: Options, strategy: Any) -> None:
    name, rest = _fabric_class(strategy), {}
    if name == "FSDPStrategy":
        rest = _read_fsdp(options, strategy)
    elif name == "DDPStrategy":
        options.strategy, rest = "replicate", dict(strategy._ddp_kwargs)
        options.broadcast_buffers = rest.pop("broadcast_buffers", True)
        options.start_method = None if strategy._start_method == "popen" else strategy._start_method
    elif name == "DataParallelStrategy":
        options.strategy = "dp"
    elif name == "SingleDeviceStrategy":
        options.strategy = "single"
    else:
        raise ValueError(
            "strategy must be a name, or Fabric's own DDPStrategy, FSDPStrategy or "
            f"SingleDeviceStrategy, not this {type(strategy).__name__}"
        )
    if (backend := getattr(strategy, "process_group_backend", None)) not in (None, "gloo", "nccl"):
        rest["process_group_backend"] = backend
    if odd := [f"{key}={x!r}" for key, x in rest.items() if key not in _IDLE and x is not None]:
        raise ValueError(f"Strop has nothing for {name}'s {', '.join(odd)}")
    if options.timeout is None:
        options.timeout = getattr(strategy, "_timeout", None)
    options.accelerator = strategy._accelerator or options.accelerator
    is_single = options.strategy == "single"
    if devices := [strategy.root_device] if is_single else strategy.parallel_devices:
        indices = [device.index for device in devices]
        options.accelerator = devices[0].type
        options.devices = len(devices) if None in indices else indices
    for attribute in ("_precision", "_checkpoint_io", "cluster_environment"):
        if (plugin := getattr(strategy, attribute, None)) is not None:
            _read_plugin(options, plugin)


def read_objects(options: Options, plugins: Iterable[Any]) -> None:
    """Leaves only names and numbers in `options`' strategy, accelerator and precision."""
    for plugin in plugins:
        _read_plugin(options, plugin)
    if not isinstance(options.strategy, str):
        _read_strategy(options, options.strategy)
    if not isinstance(options.accelerator, str):
        options.accelerator = _ACCELERATORS.get(
            _fabric_class(options.accelerator), options.accelerator
        )


def cluster_variables(options: Options) -> dict[str, str]:
    """What Fabric's cluster environment says, in torchrun's variables."""
    if (cluster := options.cluster) is None:  # Its default lets a script start each process.
        is_sized = os.getenv("WORLD_SIZE") == str(options.local_ranks * options.nodes)
        if not (is_sized and "LOCAL_RANK" in os.environ and "MASTER_PORT" in os.environ):
            return {}
        first = int(os.getenv("NODE_RANK", "0")) * options.local_ranks
        return {"RANK": str(first + int(os.environ["LOCAL_RANK"]))}
    said = {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": cluster.main_port}
    if cluster.creates_processes_externally:
        said |= {"RANK": cluster.global_rank(), "WORLD_SIZE": cluster.world_size()}
        said |= {"LOCAL_RANK": cluster.local_rank(), "GROUP_RANK": cluster.node_rank()}
    else:
        said["NODE_RANK"] = cluster.node_rank()
    return {name: str(value) for name, value in said.items()}


def checkpoint_activations(model: nn.Module, choice: Mapping[str, Any]) -> None:
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping

    if not any(isinstance(each, wrapping.CheckpointWrapper) for each in model.modules()):
        wrapping.apply_activation_checkpointing(model, **choice)


def units_by(policy: Any, model: nn.Module) -> list[nn.Module]:
    """The modules that FSDP would wrap. Torch walks a policy only in order to wrap something."""
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping

    units: list[nn.Module] = []

    def note(module: nn.Module, **_: Any) -> nn.Module:
        if type(module).forward is not nn.Module.forward:
            units.append(module)
        return module

    wrapping.apply_activation_checkpointing(model, note, auto_wrap_policy=policy)
    return units


def tell_rank(rank: int) -> None:
    """Lightning's loggers write only on the rank that was 0 when they were imported."""
    for package in ("lightning.fabric", "lightning_fabric"):
        if (module := sys.modules.get(f"{package}.utilities.rank_zero")) is not None:
            module.rank_zero_only.rank = rank


def precision_plugin(name: str, device_type: str) -> Any:
    """Fabric's own, which its utilities insist on. None if the program has not imported Fabric."""
    known = sys.modules.get("lightning.fabric.plugins", sys.modules.get("lightning_fabric.plugins"))
    if known is None:
        return None
    if name.endswith("mixed"):
        return known.MixedPrecision(name, device_type)
    whole = {"32-true": known.Precision, "64-true": known.DoublePrecision}
    return whole[name]() if name in whole else known.HalfPrecision(name)


def attach(job: Any, module: nn.Module, dtype: torch.dtype | None) -> bool:
    """Lets a `LightningModule` log and call backward through the job. Says whether this is one."""
    if (own := vars(module)).get("_fabric", job) is job or own.get("_trainer") is not None:
        return False
    own["_fabric"] = job
    own["_device"] = next((p.device for p in module.parameters()), job.device)
    own["_dtype"] = dtype or own["_dtype"]
    return True
