"""`strop.transformers.Trainer` is Transformers' `Trainer`, with the model sharded across ranks."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from strop import _parallel, _trainers
from strop._common import buffers, random_state
from strop._common.nested import mapped

__all__ = ["Trainer"]


def _whole_count(parameter: nn.Parameter) -> int:
    part = _parallel.slice_of(parameter)
    return parameter.numel() if part is None else math.prod(part.whole)


class Trainer(transformers.Trainer):
    """Takes the arguments of `transformers.Trainer`, and by keyword those of `strop.shard`.

    It shards the model in place, when it first trains or evaluates. Every rank must call `train`,
    `evaluate`, `predict` and `save_model`. Checkpoints are the ordinary ones, with whole tensors.
    """

    gather_function: Callable[..., Any]

    def __init__(
        self,
        *args: Any,
        units: _parallel.Units = None,
        keep_gathered: bool = False,
        compute_dtype: torch.dtype | None = None,
        init: _parallel.Init | None = None,
        device_mesh: _parallel.Mesh = None,
        **kwargs: Any,
    ) -> None:
        self._sharding = _trainers.Sharding(
            units,
            keep_gathered=keep_gathered,
            compute_dtype=compute_dtype,
            init=init,
            device_mesh=device_mesh,
        )
        self._uses_count: dict[bool, bool] = {}  # By whether the model is training.
        super().__init__(*args, **kwargs)
        self._check_arguments()

    # Setting up.

    def _check_arguments(self) -> None:
        args, model = self.args, self.model
        rivals = {
            "fsdp": args.fsdp or self.is_fsdp_enabled,
            "deepspeed": self.is_deepspeed_enabled,
            "parallelism_config": getattr(args, "parallelism_config", None),
            "a model that was loaded onto several devices": self.is_model_parallel
            or getattr(model, "is_distributed_loading_by_transformers", False),
            "DistributedDataParallel": isinstance(model, nn.parallel.DistributedDataParallel),
            "DataParallel, which one process uses for several GPUs (use torchrun)": args.n_gpu > 1,
        }
        for name, is_on in rivals.items():
            if is_on:
                raise ValueError(f"this Trainer shards the model itself, so it cannot use {name}")
        if args.world_size == 1:
            if args.device.type == "cpu" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise ValueError(
                    "several ranks were started, but on CPUs Transformers joins them only with "
                    "use_cpu=True in TrainingArguments"
                )
            return
        if getattr(model, "hf_quantizer", None) is not None:
            raise ValueError("a model with quantized weights cannot be sharded")
        if args.optim in ("lomo", "adalomo"):
            raise ValueError("LOMO steps during backward, which a sharded model does not allow")
        for name, dtype in (("bf16_full_eval", torch.bfloat16), ("fp16_full_eval", torch.float16)):
            if getattr(args, name) and any(p.dtype != dtype for p in model.parameters()):
                raise ValueError(
                    f"{name} would cast the model after it is sharded; cast it beforehand, or use "
                    "bf16=True alone"
                )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not _trainers.is_on_meta(model):  # Sharding gives that one its place and its values.
            super()._move_model_to_device(model, device)

    def _shard(self) -> None:
        self._sharding.apply(self.model, self.args.world_size, self.args.device)
        if self.args.ddp_broadcast_buffers:
            _parallel.broadcast_buffers(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model = functools.partial(self._prepare_model, prepare)

    def _prepare_model(
        self,
        prepare: Callable[..., nn.Module],
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> nn.Module:
        """Accelerate adds autocast and compilation. For evaluation it adds no DDP."""
        if model is self.model:
            self._shard()
            evaluation_mode = True
        return prepare(model, device_placement=device_placement, evaluation_mode=evaluation_mode)

    # The loss.

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Transformers expects the loss to be divided by the count of all ranks' labels, and so
        multiplies it by the number of ranks. BERT's and many others accept the count and ignore it.
        """
        compute, count = super().compute_loss, num_items_in_batch
        is_multiplied = (
            count is not None
            and self.args.world_size > 1
            and self.args.average_tokens_across_devices
            and compute.__func__ is transformers.Trainer.compute_loss
        )
        if is_multiplied and self._ignores_count(compute, model, inputs, count):
            count = None
        return compute(model, inputs, return_outputs=return_outputs, num_items_in_batch=count)

    def _ignores_count(
        self, compute: Callable[..., Tensor], model: nn.Module, inputs: Any, count: Any
    ) -> bool:
        """Tries two counts on the first batch whose loss is finite and not zero."""

        def loss_for(items: Any) -> Tensor:
            with random_state.forked(), buffers.preserved(self.model):
                loss = compute(model, mapped(dict(inputs), Tensor.clone), num_items_in_batch=items)
            return loss.detach().sum()

        if model.training not in self._uses_count:
            first, second = loss_for(count), loss_for(2 * count + 1)
            tells = first.isfinite() & (first != 0)
            differs = tells & ~first.isclose(second, rtol=1e-5, atol=0)
            votes = self.accelerator.gather(torch.stack([tells, differs]).int()[None]).sum(0)
            if not votes[0]:
                return False
            self._uses_count[model.training] = bool(votes[1])
        return not self._uses_count[model.training]

    # Counting.

    def get_num_trainable_parameters(self) -> int:
        return sum(_whole_count(p) for p in self.model.parameters() if p.requires_grad)

    def floating_point_ops(self, inputs: Any) -> int:
        """Six for each token and each weight outside the embeddings, as Transformers counts."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if tokens is None or not hasattr(self.model, "num_parameters"):
            return 0
        tables = {id(x.weight) for x in self.model.modules() if isinstance(x, nn.Embedding)}
        weights = sum(_whole_count(p) for p in self.model.parameters() if id(p) not in tables)
        return 6 * int(tokens.numel()) * weights

    # Evaluating.

    def _rows_per_sample(self) -> int:
        asked, name = getattr(self, "_gen_kwargs", {}), "num_return_sequences"
        config = asked.get("generation_config") or getattr(self.model, "generation_config", None)
        return asked.get(name) or getattr(config, name, None) or 1

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._shard()
        if self.gather_function == self.accelerator.gather and self._rows_per_sample() == 1:
            # That of `Seq2SeqTrainer` keeps the repeats that pad the last batch.
            self.gather_function = self.accelerator.gather_for_metrics
        generates = getattr(self.args, "predict_with_generate", False)
        # Otherwise each unit would be gathered for every token.
        with _parallel.gathered(self.model) if generates else contextlib.nullcontext():
            return super().evaluation_loop(*args, **kwargs)

    # Checkpoints.

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with _parallel.gathered(self.model):
            super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = _parallel.whole_optimizer_state(self.optimizer, keep=self.args.should_save)
        if self.args.should_save:
            torch.save(state, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if _trainers.is_on_meta(self.model):  # What was loaded into it would be lost.
            self._shard()
        with _parallel.gathered(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _parallel.gathered(self.model):
            super()._load_best_model()
