"""`Job.join`: what a rank that has run out of batches does to Python's objects for the others."""

import contextlib
import gc
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from strop import _private
from strop._common.calls import check_module
from strop._native import native
from strop._parallel.data_parallel import DataParallel, parallel_models_in
from strop._parallel.process_group import together
from strop._parallel.sparse_gradients import accept_sparse_gradients

Kind = TypeVar("Kind")
_END = "the end of join()"


def _instances(kind: type[Kind]) -> list[Kind]:
    """Nothing else leads from a model to its optimizers, or from those to their schedulers."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def _options_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{k: x for k, x in group.items() if k != "params"} for group in optimizer.param_groups]


def _set_options(optimizer: Optimizer, options: list[dict[str, Any]]) -> None:
    for group, given in zip(optimizer.param_groups, options, strict=True):
        group.update(given)


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """In an order that does not depend on how far they have come."""
    found = [x for x in _instances(LRScheduler) if getattr(x, "optimizer", None) is optimizer]
    inner = {id(x) for outer in found for x in _private.inner_schedulers(outer)}

    def settings(scheduler: LRScheduler) -> str:
        plain = (x for x in vars(scheduler).items() if isinstance(x[1], int | float | str))
        fixed = [(key, x) for key, x in plain if key != "last_epoch" and not key.startswith("_")]
        return f"{type(scheduler).__name__}{fixed}"

    return sorted((x for x in found if id(x) not in inner), key=settings)


class _Loop:
    def __init__(self, models: list[DataParallel]) -> None:
        self._group = models[0].group
        self._parameters = [p for model in models for p in model.parameters]
        self._numbers = {id(p): number for number, p in enumerate(self._parameters)}
        self._sliced = {id(p) for model in models if model.shards for p in model.parameters}
        self._optimizers: dict[str, Optimizer] = {}  # Those that have stepped on this rank.
        self._depth = 0  # What an order is already being given or obeyed for needs no other.
        self.join = native.Join([model.engine for model in models if model.engine])

    def _name_of(self, optimizer: Optimizer) -> str:
        numbers = [self._numbers.get(id(p)) for p in _parameters_of(optimizer)]
        return json.dumps([type(optimizer).__name__, numbers])

    def _optimizer(self, name: str) -> Optimizer:
        if name not in self._optimizers:
            gc.collect()
            found = [each for each in _instances(Optimizer) if self._name_of(each) == name]
            if len(found) != 1:
                raise RuntimeError(
                    f"a rank that had no batch has {len(found)} optimizers like the "
                    f"{json.loads(name)[0]} that stepped inside join(), and needs exactly one"
                )
            self._optimizers[name] = found[0]
        return self._optimizers[name]

    @staticmethod
    def _packed(value: Any) -> bytes:
        torch.save(value, data := io.BytesIO())
        return data.getvalue()

    def _unpacked(self, data: bytes) -> Any:
        """It comes from another rank of this job, and so from another device."""

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self._parameters[0].device)

        return torch.load(io.BytesIO(data), place, weights_only=False)

    # On a rank that has batches.

    def _order(self, *order: Any) -> None:
        self.join.order(self._packed(order))

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        held = {id(p) for p in _parameters_of(optimizer)}
        if self._depth == 0 and not held.isdisjoint(self._numbers):
            self._optimizers[self._name_of(optimizer)] = optimizer
        if self._depth == 0 and not held.isdisjoint(self._sliced):
            if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is not None:
                with torch.enable_grad():  # Its backward pass comes before the order.
                    loss = closure()
                args, kwargs = args[:1], kwargs | {"closure": lambda: loss}
            self._order("step", self._name_of(optimizer), _options_of(optimizer))
        self._depth += not held.isdisjoint(self._sliced)
        return args, kwargs

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(id(p) in self._sliced for p in _parameters_of(optimizer)):
            self._depth -= 1
            if self._depth == 0:
                self.join.note_order_done()

    def clipping(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def ordering(*args: Any, **kwargs: Any) -> Any:
            given: Tensor | Iterable[Tensor]
            given = (
                args[0] if args else kwargs.pop("tensors" if "tensors" in kwargs else "parameters")
            )
            tensors = [given] if isinstance(given, Tensor) else list(given)
            places = {
                id(x): (number, x is not p)
                for number, p in enumerate(self._parameters)
                if id(p) in self._sliced
                for x in (p, p.grad)
            }
            slices = [places[id(x)] for x in tensors if id(x) in places]
            if self._depth > 0 or not slices:
                return function(tensors, *args[1:], **kwargs)
            # Such options as `error_if_nonfinite` are for the caller, who may catch the error.
            limits = {k: x for k, x in kwargs.items() if k != "error_if_nonfinite"}
            self._order(name, slices, args[1 : 2 if name == "get_total_norm" else None], limits)
            with self._obeying():
                return function(tensors, *args[1:], **kwargs)

        return torch.compiler.disable(ordering)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _obeying(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        self.join.note_order_done()

    # On a rank that has run out.

    def stand_in(self) -> None:
        while (order := self.join.stand_in()) is not None:
            name, target, *rest = self._unpacked(order)
            with self._obeying():
                if name == "step":
                    optimizer = self._optimizer(target)
                    _set_options(optimizer, rest[0])
                    optimizer.step()
                    continue
                parameters = [(self._parameters[number], is_grad) for number, is_grad in target]
                tensors = [p.grad if is_grad else p for p, is_grad in parameters]
                getattr(nn.utils, name)(tensors, *rest[0], **rest[1])

    def catch_up(self, last: int) -> None:
        """Takes what the optimizers and their schedulers have become on that rank."""

        def take(value: Any) -> Any:
            data = self._packed(value) if self._group.rank == last else b""
            data = self._group.broadcast_bytes(_END, data, last)
            return value if self._group.rank == last else self._unpacked(data)

        for name in take(list(self._optimizers)):
            with together(self._group, _END):
                optimizer = self._optimizer(name)
            for p in _parameters_of(optimizer):
                is_whole = id(p) in self._numbers and id(p) not in self._sliced
                if is_whole and (state := take(optimizer.state.get(p))) is not None:
                    optimizer.state[p] = state
            schedulers = _schedulers_of(optimizer)
            states = take([(type(x).__name__, x.state_dict()) for x in schedulers])
            for scheduler in schedulers if self._group.rank != last else ():
                kinds = [kind for kind, _ in states]
                if (kind := type(scheduler).__name__) in kinds:
                    scheduler.load_state_dict(states.pop(kinds.index(kind))[1])
            _set_options(optimizer, take(_options_of(optimizer)))


@contextlib.contextmanager
def joining(*modules: nn.Module) -> Iterator[None]:
    """Lets the ranks make unequal numbers of steps, or of calls, with these models."""
    if not modules:
        raise TypeError("join needs the models that its loop uses")
    found: list[DataParallel] = []
    for module in modules:
        check_module(module, "Job.join")
        if not (own := parallel_models_in(module)):
            raise TypeError("join needs a model that has been through setup")
        found += [each for each in own if each not in found]
    if not (models := [each for each in found if each.engine and each.group.size > 1]):
        yield
        return
    for model in models:
        model.check()  # A rank may never call it.
    accept_sparse_gradients()  # It must not wrap the wrappers, which go again.
    loop = _Loop(models)
    with (
        contextlib.closing(loop.join),
        _private.wrapping_clipping(loop.clipping),
        _private.first_step_hook(torch.compiler.disable(loop.before_step)),
        register_optimizer_step_post_hook(torch.compiler.disable(loop.after_step)),
    ):
        yield
        loop.stand_in()
        if (last := loop.join.finish()) is not None:
            loop.catch_up(last)
