"""`lightning.Trainer(strategy=strop.lightning.Strategy())` shards the model across its ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning import pytorch as pl
from torch import nn

from strop import _parallel, _trainers
from strop._job import Job

__all__ = ["Strategy"]

# Lightning's callbacks go by name, since not all its versions have them all.
_REFUSED_CALLBACKS = {
    "StochasticWeightAveraging": "use WeightAveraging",
    "ModelPruning": "prune before training, or inside strop.gathered",
}
_HOOKS_ON_WHOLE_PARAMETERS = {
    "ModelSummary": ["on_fit_start"],
    "WeightAveraging": [
        "on_train_batch_end",
        "on_train_epoch_end",
        "on_train_end",
        "on_validation_epoch_start",
        "on_validation_epoch_end",
    ],
}


def _entries_for(callback: object, table: Mapping[str, Any]) -> list[Any]:
    return [x for name, x in table.items() if isinstance(callback, getattr(pl.callbacks, name, ()))]


def _gathering(hook: Callable[..., object]) -> Callable[..., None]:
    def call(trainer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _parallel.gathered(model):
            hook(trainer, model, *args, **kwargs)

    return call


class Strategy(pl.strategies.DDPStrategy):
    """Starts ranks and divides data as `DDPStrategy` does, and shards the model in place.

    The arguments up to `device_mesh` are those of `strop.shard`, and the rest `DDPStrategy`'s.
    Checkpoints are Lightning's ordinary ones, with whole tensors.
    """

    strategy_name = "strop"

    def __init__(
        self,
        units: _parallel.Units = None,
        *,
        keep_gathered: bool = False,
        compute_dtype: torch.dtype | None = None,
        init: _parallel.Init | None = None,
        device_mesh: _parallel.Mesh = None,
        broadcast_buffers: bool = False,
        timeout: _parallel.Timeout = None,
        start_method: str = "popen",
        process_group_backend: str | None = None,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
    ) -> None:
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
            timeout=timedelta(seconds=_parallel.timeout_seconds(timeout)),
            start_method=start_method,
        )
        self._sharding = _trainers.Sharding(
            units,
            keep_gathered=keep_gathered,
            compute_dtype=compute_dtype,
            init=init,
            device_mesh=device_mesh,
            timeout=timeout,
        )
        self._broadcasts_buffers = broadcast_buffers
        self._engines: list[Any] = []
        self._was_on_meta = False
        self._wrapped_hooks: list[tuple[object, str]] = []
        self._evaluation = contextlib.ExitStack()

    # Setting up.

    def _is_alone(self) -> bool:
        return bool(self.world_size == self.num_nodes * self.num_processes == 1)

    def _configure_launcher(self) -> None:
        if not self._is_alone():  # So one device works in a notebook.
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if not self._is_alone():
            super().setup_distributed()

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        on_meta = Job("single", accelerator="cpu").init_module(True) if empty_init else None
        with super().tensor_init_context(False), on_meta or contextlib.nullcontext():
            yield

    def connect(self, model: nn.Module) -> None:
        super().connect(model)
        self._was_on_meta = False

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Lightning asks before `setup` and after it. What is loaded into `meta` is lost."""
        return self._was_on_meta or _trainers.is_on_meta(self.lightning_module)

    def setup(self, trainer: Any) -> None:
        model, is_fitting = self.lightning_module, trainer.state.fn == "fit"
        if is_fitting and not self._is_alone():
            self._adapt_callbacks(trainer.callbacks)
        self.accelerator.setup(trainer)
        self._was_on_meta = _trainers.is_on_meta(model)
        if self._layer_sync and not _parallel.parallel_models_in(model):
            self._layer_sync.apply(model)  # For good: a sharded model's layers cannot be swapped.
        self.precision_plugin.convert_module(model)
        self._sharding.apply(model, self.world_size, self.root_device)
        self.model_to_device()
        if self._broadcasts_buffers:
            _parallel.broadcast_buffers(model)
            self._engines = [x.engine for x in _parallel.parallel_models_in(model) if x.engine]
        if is_fitting:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                _parallel.check_optimizer(optimizer)
        self.setup_precision_plugin()

    def _adapt_callbacks(self, callbacks: list[object]) -> None:
        for callback in callbacks:
            for advice in _entries_for(callback, _REFUSED_CALLBACKS):
                raise ValueError(f"{type(callback).__name__} needs whole parameters; {advice}")
            for names in _entries_for(callback, _HOOKS_ON_WHOLE_PARAMETERS):
                for name in names:
                    setattr(callback, name, _gathering(getattr(callback, name)))
                    self._wrapped_hooks.append((callback, name))

    def teardown(self) -> None:
        """The model stays sharded, and so on its device."""
        while self._wrapped_hooks:
            delattr(*self._wrapped_hooks.pop())
        self._engines = []
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Training and evaluating.

    def _share_buffers(self) -> None:
        """A call of the model would, but a step need not make one."""
        for engine in self._engines:
            engine.share_buffers()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        return super().training_step(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """DDP's rounds a mean of integers down, such as the count that divides a logged sum."""
        is_integer = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64
        if is_integer and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return super().reduce(tensor, group, reduce_op)

    def _start_evaluation(self, batches: float | list[float]) -> None:
        """Ranks that do not call the model equally often must each have all of it."""
        self._share_buffers()
        counts = batches if isinstance(batches, list) else [batches]
        for parallel in _parallel.parallel_models_in(self.lightning_module)[:1]:
            told = parallel.group.gather_texts("the start of an evaluation", str(counts))
            if len(set(told)) > 1 or math.inf in counts:
                self._evaluation.enter_context(_parallel.gathered(self.lightning_module))

    def on_validation_start(self) -> None:
        trainer = self.lightning_module.trainer
        is_check = trainer.sanity_checking
        self._start_evaluation(
            trainer.num_sanity_val_batches if is_check else trainer.num_val_batches
        )

    def on_test_start(self) -> None:
        self._start_evaluation(self.lightning_module.trainer.num_test_batches)

    def on_predict_start(self) -> None:
        self._start_evaluation(self.lightning_module.trainer.num_predict_batches)

    def on_validation_end(self) -> None:
        self._evaluation.close()

    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, exception: BaseException) -> None:
        self._evaluation.__exit__(type(exception), exception, exception.__traceback__)

    # Checkpoints.

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        if isinstance(optimizer, pl.core.optimizer.LightningOptimizer):
            optimizer = optimizer.optimizer
        return _parallel.whole_optimizer_state(optimizer, keep=self.is_global_zero)
