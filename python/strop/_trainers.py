"""What `strop.lightning` and `strop.transformers` have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed as dist
from torch import nn

from strop import _parallel


def is_on_meta(model: nn.Module) -> bool:
    return any(x.is_meta for x in (*model.parameters(), *model.buffers()))


class Sharding:
    """The options of `strop.shard`, kept until a trainer has its model and its ranks."""

    def __init__(self, units: _parallel.Units, **options: Any) -> None:
        self._units = list(units) if isinstance(units, Iterator) else units
        self._options = options

    def apply(self, model: nn.Module, ranks: int, device: torch.device) -> None:
        """A model that is sharded already, by an earlier run or by its user, stays as it is."""
        if found := _parallel.parallel_models_in(model):
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and not any(id(parameter) in x.numbers for x in found):
                    raise ValueError(
                        f"a part of the model is sharded and '{name}' is not, so the ranks would "
                        "each train their own; leave the sharding to the trainer"
                    )
        else:
            _parallel.move_real_tensors(model, device)
            _parallel.shard(model, self._units, device=device, **self._options)
        joined = dist.get_world_size() if dist.is_initialized() else 1
        if joined != ranks:
            raise ValueError(
                f"the trainer divides its data among {ranks} ranks, but {joined} were started"
            )
        if ranks > 1 and any(each.engine is None for each in found):
            raise ValueError(
                "the model was set up before the ranks were started, so they would each train "
                "their own; leave the sharding to the trainer"
            )
