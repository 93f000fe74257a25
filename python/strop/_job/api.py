"""`strop.Job`: Lightning Fabric's methods, without its wrappers."""

import contextlib
import functools
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from strop import _checkpoint, _parallel
from strop._common import random_state
from strop._common.calls import check_module
from strop._common.nested import mapped
from strop._common.paths import PathLike
from strop._common.wrappers import unwrap
from strop._job import fabric_objects
from strop._job.data_loader import Loader
from strop._job.empty_init import parameters_on_meta, warn_of_lost_writes
from strop._job.options import Options
from strop._job.rank import Rank
from strop._job.strategy import Accelerator, Strategy
from strop._native import native
from strop._parallel import Init, parallel_models, parallel_models_in

_SEED = "PL_GLOBAL_SEED"  # Fabric's name, so that its seed_everything serves too.
# Unlike `to`, these leave complex tensors alone.
_CASTS = {torch.bfloat16: "bfloat16", torch.float16: "half", torch.float64: "double"}
_stepping: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # Those that tell callbacks.


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _check_path(path: Any, method: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Job.{method} takes the path first, then the state, as Fabric does")
    if re.match(r"\w+://", str(path)):
        raise ValueError(f"Job.{method} takes the path of a file, not a URL such as {path}")


def _accepted(method: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        parameters = inspect.signature(method).parameters
    except (TypeError, ValueError):
        return kwargs
    takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in kwargs.items() if takes_all or key in parameters}


class Job(Rank):
    """One rank's part in training on several. It changes models in place, and wraps nothing.

    Under torchrun, srun or mpirun it joins the other ranks at once. Otherwise `launch` starts
    `devices` of them on this machine. A rank that waits `timeout` seconds for another raises
    `RankError`. `units`, `keep_gathered`, `init` and `device_mesh` are as for `strop.shard`.
    """

    def __init__(
        self,
        strategy: Any = "shard",
        units: _parallel.Units = None,
        precision: str | int | None = "32",
        *,
        accelerator: Any = "auto",
        devices: int | str | list[int] = "auto",
        num_nodes: int | None = None,
        keep_gathered: bool = False,
        init: Init | None = None,
        timeout: _parallel.Timeout = None,
        device_mesh: _parallel.Mesh = None,
        broadcast_buffers: bool = False,
        plugins: Any = None,
        loggers: Any = None,
        callbacks: Any = None,
    ) -> None:
        options = Options(
            strategy=strategy,
            precision=precision,
            accelerator=accelerator,
            devices=devices,
            num_nodes=num_nodes,
            units=list(units) if isinstance(units, Iterator) else units,
            keep_gathered=bool(keep_gathered),
            init=init,
            timeout=timeout,
            device_mesh=device_mesh,
            broadcast_buffers=broadcast_buffers,
        )
        fabric_objects.read_objects(options, _listed(plugins))
        options.settle()
        self._precision = options.arithmetic
        self._callbacks = _listed(callbacks)
        self.loggers = _listed(loggers)
        super().__init__(options)
        if inspect.isfunction(run := inspect.getattr_static(type(self), "run")):
            vars(self)["run"] = functools.partial(self.launch, run)

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in super().__getstate__().items() if type(x) is not Strategy}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """For a subclass to override. Calling it launches the ranks first."""

    @functools.cached_property
    def strategy(self) -> Strategy:
        return Strategy(self)

    @functools.cached_property
    def accelerator(self) -> Accelerator:
        return Accelerator(self._options.accelerator)

    @property
    def logger(self) -> Any:
        return self.loggers[0]

    # Setting up.

    @property
    def _true_dtype(self) -> torch.dtype | None:
        return (
            None if self._precision is None or self._precision.is_mixed else self._precision.dtype
        )

    @contextlib.contextmanager
    def init_tensor(self) -> Iterator[None]:
        """Makes tensors on the device, and in the dtype of a true precision."""
        with contextlib.ExitStack() as stack:
            if self.device.type != "cpu":
                stack.enter_context(self.device)
            if self._true_dtype is not None:
                stack.enter_context(self.autocast())
            yield

    @contextlib.contextmanager
    def init_module(self, empty_init: bool | None = None) -> Iterator[None]:
        """As `init_tensor`. With `empty_init`, it is `setup` that fills parameters."""
        with self.init_tensor(), parameters_on_meta() if empty_init else contextlib.nullcontext():
            yield

    def sharded_model(self) -> contextlib.AbstractContextManager[None]:
        """Fabric's old name for `init_module`."""
        return self.init_module()

    def setup(
        self,
        module: nn.Module,
        *optimizers: Optimizer,
        scheduler: Any = None,
        move_to_device: bool = True,
        _reapply_compile: bool = True,
    ) -> Any:
        """Returns the very objects that it is given: the module alone, or a tuple of them all."""
        self.setup_module(module, move_to_device)
        if optimizers:
            self.setup_optimizers(*optimizers)
        if vars(plain := unwrap(module)).get("_fabric") is self:
            vars(plain)["_fabric_optimizers"] = list(optimizers)
        self.call("on_after_setup", fabric=self, module=module)
        return (module, *optimizers, *_listed(scheduler)) if optimizers else module

    def setup_module(
        self, module: _parallel.Model, move_to_device: bool = True, _reapply_compile: bool = True
    ) -> _parallel.Model:
        check_module(module, "Job.setup")
        options, group, plain = self._options, self._group, unwrap(module)
        splits, units = options.strategy == "shard", options.units
        if not parallel_models_in(module):  # That is refused below, and must change nothing.
            warn_of_lost_writes(plain)
            if self._true_dtype is not None:
                getattr(module, _CASTS[self._true_dtype])()
            if move_to_device:
                _parallel.move_real_tensors(module, self.device)
            if splits and units is None and options.unit_policy is not None:
                units = fabric_objects.units_by(options.unit_policy, plain)
            if options.checkpointing:
                fabric_objects.checkpoint_activations(plain, options.checkpointing)
        _parallel.set_up_model(
            module,
            group,
            self.device,
            splits=splits,
            units=_parallel.units_among(module, units) if splits else (),
            keep_gathered=options.keep_gathered,
            compute_dtype=options.compute_dtype,
            autocast=self._precision,
            init=options.init,
        )
        if options.broadcast_buffers:
            _parallel.broadcast_buffers(module)
        if fabric_objects.attach(self, plain, self._true_dtype):
            self._callbacks += [] if any(x is plain for x in self._callbacks) else [plain]
        return module

    def setup_optimizers(self, *optimizers: Optimizer) -> Any:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise TypeError(f"expected one optimizer or more, found {optimizers!r}")
        for optimizer in optimizers:
            _parallel.check_optimizer(optimizer)
            is_heard = any(hasattr(each, "on_after_optimizer_step") for each in self._callbacks)
            if is_heard and optimizer not in _stepping:
                optimizer.register_step_post_hook(self._after_step)
                _stepping.add(optimizer)
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.call("on_after_optimizer_step", strategy=self.strategy, optimizer=optimizer)

    def setup_dataloaders(
        self,
        *dataloaders: DataLoader[Any],
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
    ) -> Any:
        """Each rank gets its share of each batch. Put a result in a state to save its place."""
        if not dataloaders or not all(isinstance(each, DataLoader) for each in dataloaders):
            raise TypeError(f"expected one DataLoader or more, found {dataloaders!r}")
        loaders, device = [], self.device if move_to_device else None
        for loader in dataloaders:
            own = loader.generator or getattr(loader.sampler, "generator", None)
            is_seeded = isinstance(own, torch.Generator)
            seed = own.initial_seed() % 2**62 if is_seeded else int(os.environ.get(_SEED, 0))  # type: ignore[union-attr]
            place = (self._group.rank, self._group.size, use_distributed_sampler)
            loaders.append(Loader(loader, *place, self.broadcast(seed), device, self.to_device))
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
        """The precision of a model's calls, for a loss or other code outside them."""
        return contextlib.nullcontext() if self._precision is None else self._precision()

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

    def join(self, *modules: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside, ranks may have unequal numbers of batches: those that run out serve the rest."""
        return _parallel.joining(*modules)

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
        _parallel.accept_sparse_gradients()
        if max_norm is not None:
            return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
        _parallel.clip_values(parameters, clip_val or 0)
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
        _check_path(path, "load_raw")
        _checkpoint.load_on(self._group, obj, path, None, strict)

    # Logging.

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Rank 0 gives its values to each logger's `log_metrics`."""
        plain = mapped(dict(metrics), Tensor.item)
        for logger in self.loggers if self.is_global_zero else ():
            logger.log_metrics(metrics=plain, step=step)

    def call(self, hook_name: str, *args: Any, **kwargs: Any) -> None:
        """Calls this method of each callback that has it, with the keywords that it takes."""
        for callback in self._callbacks:
            if callable(method := getattr(callback, hook_name, None)):
                method(*args, **_accepted(method, kwargs))
