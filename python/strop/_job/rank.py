"""The part of `strop.Job` that knows no model: starting ranks, their places, and their talk."""

import contextlib
import functools
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from strop import _parallel
from strop._common.nested import mapped
from strop._job import fabric_objects
from strop._job.options import Options, choice
from strop._native import native

_NUMBERS = Tensor | bool | int | float
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.sum(0) / len(x),
    "avg": lambda x: x.sum(0) / len(x),
    "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0),
    "product": lambda x: x.prod(0),
}


class _Gather(torch.autograd.Function):
    """A rank's row gets the sum of all ranks' gradients for it."""

    @staticmethod
    def forward(context: Any, own: Tensor, gather: Callable[[Tensor], Tensor], rank: int) -> Tensor:
        context.gather, context.rank = gather, rank
        return gather(own)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return context.gather(gradients[0])[:, context.rank].sum(0), None, None


class Rank:
    _index = 0  # Of its device.

    def __init__(self, options: Options) -> None:
        self._options = options
        self._joined: native.Group | None = None
        self._index = options.indices[0] if options.indices else 0
        if options.strategy != "single" and not _parallel.has_rank():
            os.environ.update(fabric_objects.cluster_variables(options))
        if options.strategy == "single" or self._is_started() or self.world_size == 1:
            self._join()
        else:
            try:
                native.local_variables(0, options.local_ranks, options.nodes, "")
            except native.Failure as error:
                raise ValueError(str(error)) from None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rank":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_joined": None}

    def _is_started(self) -> bool:
        if self._options.ignores_cluster or self._options.cluster is not None:
            return dist.is_initialized() or _parallel.has_rank()
        return _parallel.ranks_are_started()

    def _join(self) -> None:
        options = self._options
        is_started = options.strategy != "single" and self._is_started()
        if options.accelerator != "cpu" and (is_started or options.indices):
            local = int(os.environ.get("LOCAL_RANK", 0)) if is_started else 0
            # A launcher may show each task only its own device.
            indices = options.indices or range(torch.accelerator.device_count())
            if local >= len(indices) > 1:
                raise ValueError(f"this machine has more ranks than its {len(indices)} devices")
            torch.accelerator.set_device_index(indices[local if len(indices) > 1 else 0])
        if options.accelerator != "cpu":  # Each thread has a current device of its own.
            self._index = torch.accelerator.current_device_index()
        self._joined = (
            _parallel.join_group(None, self.device, options.timeout)
            if is_started
            else native.Group()
        )
        if is_started:
            fabric_objects.tell_rank(self.global_rank)
        if is_started or not (options.strategy == "single" or options.ignores_cluster):
            size = self._joined.size
            if mismatch := native.launch_mismatch(size, options.devices, options.num_nodes):
                warnings.warn(mismatch, stacklevel=4)
        mesh = options.device_mesh
        if mesh is None and options.is_hybrid:
            mesh = (self.world_size // self._local_size, self._local_size)
        _parallel.set_mesh(self._joined, mesh)

    def _validate_launched(self) -> native.Group:
        """By the name that Fabric's utilities call."""
        if self._joined is None:
            raise RuntimeError(f"call launch() first, to start the {self.world_size} ranks")
        return self._joined

    @property
    def _group(self) -> native.Group:
        return self._validate_launched()

    def launch(self, function: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Starts the other ranks, unless they run already, and calls `function(job, ...)`.

        In a notebook, and with Fabric's strategies that fork or spawn, all ranks are new processes
        that run only `function`. This one waits for them, and returns the first one's result.
        """
        if function is not None and not callable(function):
            raise TypeError(f"launch takes a function, not {function!r}")
        options = self._options
        if self._joined is None:
            if not self._is_started() and self.world_size > 1:
                method = options.start_method or ("fork" if _parallel.is_interactive() else None)
                if method is not None and function is not None:
                    each = functools.partial(Rank.launch, self, function, *args, **kwargs)
                    return _parallel.run_on_ranks(each, options.local_ranks, options.nodes, method)
                timeout = _parallel.timeout_seconds(options.timeout)
                _parallel.launch_ranks(options.local_ranks, timeout, options.nodes)
            self._join()
        return None if function is None else function(self, *args, **kwargs)

    # Where.

    @property
    def global_rank(self) -> int:
        if self._joined is None:
            return self.node_rank * self._options.local_ranks
        return self._joined.rank

    @property
    def world_size(self) -> int:
        options = self._options
        return options.local_ranks * options.nodes if self._joined is None else self._joined.size

    @property
    def local_rank(self) -> int:
        if self._joined is None or self.world_size == 1:
            return 0
        return int(os.environ.get("LOCAL_RANK", self.global_rank))

    @property
    def node_rank(self) -> int:
        if self.world_size == 1 or (self._joined is None and self._options.nodes == 1):
            return 0
        return int(os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK", 0)))

    @property
    def _local_size(self) -> int:
        even = max(self.world_size // self._options.nodes, 1)
        is_told = self._joined is not None and self.world_size > 1
        return int(os.environ.get("LOCAL_WORLD_SIZE", even)) if is_told else even

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def device(self) -> torch.device:
        if self._options.accelerator == "cpu":
            return torch.device("cpu")
        return torch.device(self._options.accelerator, self._index)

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

    def _as_tensor(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else torch.as_tensor(value, device=self.device)

    def _gathered(self, what: str, value: Any, group: Any) -> Tensor:
        tensor = self._as_tensor(value)
        if group is None:
            return self._group.gather_tensors(what, tensor)
        rows = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(rows, tensor.detach().contiguous(), group)
        return torch.stack(rows)

    def all_gather(self, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Stacks each tensor or number of all ranks. As in Fabric, one rank adds no dimension."""

        def gather(value: Any) -> Tensor:
            if self._group.size == 1:
                return self._as_tensor(value)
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
        reduce = choice("reduce_op", str(name).lower(), _REDUCTIONS)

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
