"""`strop.Job`: Lightning Fabric's methods, without its wrappers."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from strop import _checkpoint, _parallel, _private
from strop._common import random_state
from strop._common.calls import check_module
from strop._common.nested import mapped
from strop._common.paths import PathLike
from strop._job.data_loader import Loader
from strop._native import native
from strop._parallel import Init, parallel_models, parallel_models_in

_STRATEGIES = {name: name for name in ("single", "replicate", "shard")} | {
    "auto": "replicate",
    "ddp": "replicate",
    "fsdp": "shard",
}
_PRECISIONS = {"32": False, "32-true": False, "bf16-mixed": True}
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.sum(0) / len(x),
    "avg": lambda x: x.sum(0) / len(x),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "product": lambda x: x.prod(0),
}
_SEED = "PL_GLOBAL_SEED"  # Fabric's name, so that its seed_everything serves too.


def _choice(name: str, value: Any, known: Mapping[str, Any]) -> Any:
    if str(value) not in known:
        raise ValueError(f"{name} must be one of {', '.join(known)}, not {value!r}")
    return known[str(value)]


def _device_type(accelerator: str) -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    if accelerator == "cpu" or (accelerator == "auto" and found is None):
        return "cpu"
    if found is None or accelerator not in ("auto", "gpu", found.type):
        raise ValueError(f"this machine has no accelerator {accelerator!r}")
    return found.type


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _parameter_on_meta(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
    """Only one that its module has just made, and can fill again."""
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    if _private.parameters_of(module).get(name) is not None or _private.shares_memory(parameter):
        return None
    if _private.own_initialiser(module) is None:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


class Job:
    """One rank's part in training on several. It changes models in place, and wraps nothing.

    Under torchrun it joins the other ranks at once. Otherwise `launch` starts `devices` of them on
    this machine. A rank that waits `timeout` seconds for another raises `RankError`.
    `units`, `keep_gathered` and `init` are as for `strop.shard`.
    """

    def __init__(
        self,
        strategy: str = "shard",
        units: _parallel.Units = None,
        precision: str | int = "32",
        *,
        accelerator: str = "auto",
        devices: int | str = "auto",
        num_nodes: int = 1,
        keep_gathered: bool = False,
        init: Init | None = None,
        timeout: _parallel.Timeout = None,
        loggers: Any = None,
        callbacks: Any = None,
    ) -> None:
        self._strategy: str = _choice("strategy", strategy, _STRATEGIES)
        self._is_mixed: bool = _choice("precision", precision, _PRECISIONS)
        self._units = list(units) if isinstance(units, Iterator) else units
        self._keep_gathered, self._init = keep_gathered, init
        self._timeout, self._callbacks = timeout, _listed(callbacks)
        self.loggers = _listed(loggers)
        self._device_type = _device_type(accelerator)
        _parallel.timeout_seconds(timeout)
        if devices in ("auto", -1):
            is_one = self._device_type == "cpu" or self._strategy == "single"
            self._devices = 1 if is_one else torch.accelerator.device_count()
        elif str(devices).isdigit() and int(devices) > 0:
            self._devices = int(devices)
        else:
            raise ValueError(f"devices must be 'auto' or a number of ranks, not {devices!r}")
        self._joined: native.Group | None = None
        if self._strategy == "single":
            if self._devices * num_nodes > 1:
                raise ValueError("the strategy 'single' runs on one device")
            self._joined = native.Group()
        elif _parallel.ranks_are_started():
            self._join()
        elif num_nodes > 1:
            raise ValueError("launch starts ranks on one machine only; for several, use torchrun")
        elif self._devices == 1:
            self._joined = native.Group()

    def _join(self) -> None:
        if self._device_type != "cpu":
            torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        self._joined = _parallel.join_group(None, self.device, self._timeout)

    @property
    def _group(self) -> native.Group:
        if self._joined is None:
            raise RuntimeError(f"call launch() first, to start the {self._devices} ranks")
        return self._joined

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Starts the other ranks, unless they run already, and calls `function(job, ...)`."""
        if function is not None and not callable(function):
            raise TypeError(f"launch takes a function, not {function!r}")
        if self._joined is None:
            if not _parallel.ranks_are_started():
                _parallel.launch_ranks(self._devices, _parallel.timeout_seconds(self._timeout))
            self._join()
        return None if function is None else function(self, *args, **kwargs)

    @property
    def global_rank(self) -> int:
        return 0 if self._joined is None else self._joined.rank

    @property
    def world_size(self) -> int:
        return self._devices if self._joined is None else self._joined.size

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.global_rank)) if self.world_size > 1 else 0

    @property
    def node_rank(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0)) if self.world_size > 1 else 0

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def device(self) -> torch.device:
        if self._device_type == "cpu":
            return torch.device("cpu")
        return torch.device(self._device_type, torch.accelerator.current_device_index())

    @property
    def logger(self) -> Any:
        return self.loggers[0]

    # Setting up.

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """Builds modules on the device. With `empty_init`, it is `setup` that fills parameters."""
        with contextlib.ExitStack() as stack:
            if self._device_type != "cpu":
                stack.enter_context(self.device)
            if empty_init:
                register: Any = nn.modules.module.register_module_parameter_registration_hook
                stack.enter_context(register(_parameter_on_meta))
            yield

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
    ) -> Any:
        """Returns the very objects that it is given: the module alone, or a tuple of them all."""
        self.setup_module(module, move_to_device)
        if not optimizers:
            return module
        self.setup_optimizers(*optimizers)
        return (module, *optimizers, *_listed(scheduler))

    def setup_module(self, module: _parallel.Model, move_to_device: bool = True) -> _parallel.Model:
        check_module(module, "Job.setup")
        for tensor in (*module.parameters(), *module.buffers()) if move_to_device else ():
            if not tensor.is_meta and tensor.device != self.device:
                tensor.data = tensor.data.to(self.device)
        splits = self._strategy == "shard"
        _parallel.set_up_model(
            module,
            self._group,
            self.device,
            splits=splits,
            units=_parallel.units_among(module, self._units) if splits else (),
            keep_gathered=self._keep_gathered,
            autocast=_parallel.Precision(torch.bfloat16, True, self._device_type)
            if self._is_mixed
            else None,
            init=self._init,
        )
        return module

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise TypeError(f"expected one optimizer or more, found {optimizers!r}")
        for optimizer in optimizers:
            _parallel.check_optimizer(optimizer)
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
    ) -> Any:
        """Each rank gets its share of each batch. Put a result in a state to save its place."""
        if not dataloaders or not all(isinstance(each, DataLoader) for each in dataloaders):
            raise TypeError(f"expected one DataLoader or more, found {dataloaders!r}")
        loaders, move = [], self.to_device if move_to_device else lambda batch: batch
        for loader in dataloaders:
            own = loader.generator or getattr(loader.sampler, "generator", None)
            is_seeded = isinstance(own, torch.Generator)
            seed = own.initial_seed() % 2**62 if is_seeded else int(os.environ.get(_SEED, 0))  # type: ignore[union-attr]
            place = (self._group.rank, self._group.size, use_distributed_sampler)
            loaders.append(Loader(loader, *place, self.broadcast(seed), move))
        return loaders[0] if len(loaders) == 1 else loaders

    def to_device(self, obj: Any) -> Any:
        return mapped(obj, lambda x: x.to(self.device), Tensor | nn.Module)

    @staticmethod
    def seed_everything(
        seed: int | None = None, workers: bool | None = None, verbose: bool = True
    ) -> int:
        """Seeds torch, Python, numpy and the shuffling. Workers always get seeds of their own."""
        value = int(os.environ.get(_SEED, 0) if seed is None else seed)
        if not 0 <= value < 2**32:
            raise ValueError(f"a seed must be from 0 to {2**32 - 1}, not {value}")
        with contextlib.suppress(ImportError):
            import numpy  # noqa: F401
        os.environ[_SEED] = str(value)
        random_state.seed(value)
        return value

    # Training.

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self._is_mixed:
            return contextlib.nullcontext()
        return torch.autocast(self._device_type, torch.bfloat16)

    def backward(
        self, tensor: Tensor, *args: Any, model: nn.Module | None = None, **kwargs: Any
    ) -> None:
        for parallel in parallel_models:  # The loss may come from something that no unit returned.
            if parallel.shards is not None:
                parallel.shards.watch_loss(tensor)
        try:
            tensor.backward(*args, **kwargs)
        except RuntimeError:  # Autograd keeps an error's text, and not its type.
            if self._joined is not None and (failure := self._joined.failure()):
                raise native.RankError(failure) from None
            raise

    @contextlib.contextmanager
    def no_backward_sync(self, module: nn.Module, enabled: bool = True) -> Iterator[None]:
        """Backward passes inside keep their gradients on this rank, for a later one to send."""
        check_module(module, "Job.no_backward_sync")
        if not (found := parallel_models_in(module)):
            raise TypeError("no_backward_sync needs a model that has been through setup")
        with contextlib.ExitStack() as stack:
            for parallel in found:
                if enabled and parallel.engine is not None:
                    stack.callback(setattr, parallel.engine, "sends", parallel.engine.sends)
                    parallel.engine.sends = False
            yield

    def clip_gradients(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor | None:
        """Clips the optimizer's gradients. With `max_norm`, returns their norm over all ranks."""
        if (clip_val is None) == (max_norm is None):
            raise ValueError("clip_gradients takes either clip_val or max_norm")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if max_norm is not None:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
        nn.utils.clip_grad_value_(parameters, clip_val or 0)
        return None

    # Checkpoints.

    def save(
        self,
        path: PathLike,
        state: Any,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """All ranks write one file, as `strop.save` would, with their random state in it."""
        _check_path(path, "save")
        filters = dict(filter or {})
        if strangers := [key for key, f in filters.items() if key not in state or not callable(f)]:
            raise ValueError(f"filter must map keys of the state to functions, unlike {strangers}")
        with _parallel.together(self._group, "saving a checkpoint"):
            if self.is_global_zero:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
        metadata = {native.RANDOM_KEY: random_state.describe(self._group)}
        _checkpoint.save_on(self._group, state, path, metadata, filters)

    def load(
        self,
        path: PathLike,
        state: Any = None,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Loads in place, as `strop.load` does, and returns the entries that were not asked for."""
        _check_path(path, "load")
        state = {} if state is None else state
        return _checkpoint.load_on(self._group, state, path, None, strict, wants_rest=True)[1]

    def load_raw(
        self,
        path: PathLike,
        obj: nn.Module | Optimizer,
        strict: bool = True,
        *,
        weights_only: bool | None = None,
    ) -> None:
        _checkpoint.load_on(self._group, obj, path, None, strict)

    # Talking.

    def barrier(self, name: str | None = None) -> None:
        self._group.meet("barrier()" if name is None else f"barrier({name!r})")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Of anything that can be pickled."""
        if not 0 <= src < self._group.size:
            raise ValueError(f"src must be a rank from 0 to {self._group.size - 1}, not {src}")
        if self._group.size == 1:
            return obj
        with _parallel.together(self._group, "broadcast()"):
            data = pickle.dumps(obj) if self.global_rank == src else b""
        data = self._group.broadcast_bytes("broadcast()", data, src)
        return obj if self.global_rank == src else pickle.loads(data)

    def _gathered(self, what: str, value: Any, group: Any) -> Tensor:
        tensor = torch.as_tensor(value, device=None if isinstance(value, Tensor) else self.device)
        if group is None:
            return self._group.gather_tensors(what, tensor)
        rows = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(rows, tensor.detach().contiguous(), group)
        return torch.stack(rows)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stacks each tensor or number of all ranks. As in Fabric, one rank adds no dimension."""

        def gather(value: Any) -> Tensor:
            if self._group.size == 1:
                return torch.as_tensor(value)
            if not (sync_grads and isinstance(value, Tensor) and value.requires_grad):
                return self._gathered("all_gather()", value, group)
            rank = self.global_rank if group is None else dist.get_rank(group)
            rows: Tensor = _Gather.apply(
                value, lambda x: self._gathered("all_gather()", x, group), rank
            )
            return rows

        return mapped(data, gather, _NUMBERS)

    def all_reduce(self, data: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Of each tensor or number; in place, but for the mean of integers."""
        name = "sum" if reduce_op is None else getattr(reduce_op, "name", reduce_op)
        reduce = _choice("reduce_op", str(name).lower(), _REDUCTIONS)

        def combine(value: Any) -> Tensor:
            result: Tensor = reduce(self._gathered("all_reduce()", value, group))
            if (
                not isinstance(value, Tensor)
                or result.is_floating_point() > value.is_floating_point()
            ):
                return result
            value.data.copy_(result)
            return value

        return mapped(data, combine, _NUMBERS)

    @contextlib.contextmanager
    def rank_zero_first(self, local: bool = False) -> Iterator[None]:
        """The others wait for rank 0, or for each machine's first, however long it takes."""
        group = self._group
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, group, "timeout", group.timeout)
            if (self.local_rank if local else self.global_rank) == 0:
                with _parallel.together(group, "rank_zero_first()"):
                    yield
                    group.timeout = float("inf")
                return
            group.timeout = float("inf")
            with _parallel.together(group, "rank_zero_first()"):
                pass
        yield

    def print(self, *args: Any, **kwargs: Any) -> None:
        """On each machine's first rank."""
        if self.local_rank == 0:
            print(*args, **kwargs)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Rank 0 gives its values to each logger's `log_metrics`."""
        plain = mapped(dict(metrics), Tensor.item)
        for logger in self.loggers if self.is_global_zero else ():
            logger.log_metrics(metrics=plain, step=step)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Calls this method of each callback that has it."""
        for callback in self._callbacks:
            if callable(method := getattr(callback, hook_name, None)):
                method(*args, **kwargs)


_NUMBERS = Tensor | bool | int | float


class _Gather(torch.autograd.Function):
    """A rank's row gets the sum of all ranks' gradients for it."""

    @staticmethod
    def forward(context: Any, own: Tensor, gather: Callable[[Tensor], Tensor], rank: int) -> Tensor:
        context.gather, context.rank = gather, rank
        return gather(own)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return context.gather(gradients[0])[:, context.rank].sum(0), None, None


def _check_path(path: Any, method: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Job.{method} takes the path first, then the state, as Fabric does")
