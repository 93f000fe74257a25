"""Deals a data loader's samples out to the ranks, in an order that their number does not change."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
)

from strop import _random

_AT_A_TIME = 4096  # From a sampler that may never end.


class _Deal:
    """What the real loader takes its indices from. Workers read ahead in it."""

    def __init__(self) -> None:
        self.indices: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class _Sampler:
    """Stands where Fabric has a `DistributedSampler`."""

    def __init__(self, given: Any, set_epoch: Callable[[int], None]) -> None:
        self._given, self.set_epoch = given, set_epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_given"), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._given

    def __len__(self) -> int:
        return len(self._given)


def _drawn(source: Any, generator: Any, seed: int) -> Iterator[Any]:
    """A sampler's items, drawn with a random state of their own."""
    own = generator if isinstance(generator, torch.Generator) else torch.Generator()
    most = None if isinstance(source, Sized) else _AT_A_TIME
    items = None
    for turn in itertools.count():
        state = own.get_state()
        with _random.forked():
            _random.seed(seed ^ turn << 20)
            own.manual_seed(seed ^ turn << 20)
            items = iter(source) if items is None else items
            some = list(itertools.islice(items, most))
        own.set_state(state)
        yield from some
        if len(some) != most:
            return


class Loader:
    """Iterates as its `DataLoader` does, and has its attributes. Its state is its place.

    Of an epoch's order, rank r takes every `size`th item from the rth on. So the ranks together
    have always taken a prefix of it, from which any number of ranks can go on.
    """

    def __init__(
        self, loader: DataLoader[Any], rank: int, size: int, deals: bool, seed: int, move: Any
    ) -> None:
        self._given, self._rank, self._size, self._seed = loader, rank, size, seed
        self._move: Callable[[Any], Any] = move
        self._epoch = self._position = 0
        self._has_begun = False
        self._loader = copy.copy(loader)
        # Starting an epoch draws a seed for the workers, which a resumed run would do once more.
        self._loader.generator = torch.Generator()
        batches = loader.batch_sampler
        is_plain = type(batches) is BatchSampler
        self._source: Any = batches.sampler if is_plain else batches  # type: ignore[union-attr]
        self._source = loader.sampler if batches is None else self._source
        self._batch: int | None = batches.batch_size if is_plain else None  # type: ignore[union-attr]
        self._drops: bool = is_plain and batches.drop_last  # type: ignore[union-attr]
        self._inner = getattr(self._source, "sampler", self._source)
        self._deal = None if isinstance(loader.dataset, IterableDataset) else _Deal()
        self._deals = deals and not isinstance(self._inner, DistributedSampler)
        if self._deal is not None:  # DataLoader guards its attributes.
            vars(self._loader)["sampler" if batches is None else "batch_sampler"] = self._deal

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)

    @property
    def _takers(self) -> int:
        return self._size if self._deals and self._deal is not None else 1

    def __len__(self) -> int:
        if self._deal is None:
            return len(self._given)
        steps = len(self._source) / (self._takers * (self._batch or 1))
        return math.floor(steps) if self._drops else math.ceil(steps)

    @property
    def sampler(self) -> Any:
        given = self._given.sampler
        return given if hasattr(given, "set_epoch") else _Sampler(given, self._set_epoch)

    def _set_epoch(self, epoch: int) -> None:
        if self._has_begun or epoch != self._epoch:  # Otherwise a loaded place stands.
            self._epoch, self._position, self._has_begun = epoch, 0, False

    def _order(self) -> Iterator[Any]:
        source, seed = self._source, self._seed + self._epoch
        for sampler in {id(x): x for x in (source, self._inner)}.values():
            getattr(sampler, "set_epoch", int)(self._epoch)
        if not self._deals:
            seed += self._rank << 32
        generator = getattr(self._inner, "generator", None)
        if type(source) is RandomSampler and generator is None and not source.replacement:
            count = len(source.data_source)
            if len(source) == count:  # As DistributedSampler shuffles.
                seeded = torch.Generator().manual_seed(seed)
                return iter(torch.randperm(count, generator=seeded).tolist())
        return _drawn(source, generator, seed)

    def _indices(self, order: Iterator[Any], position: int) -> Iterator[Any]:
        takers = self._takers
        step = takers * (self._batch or 1)
        first = list(itertools.islice(order, takers))
        rest = itertools.islice(itertools.chain(first, order), position, None)
        while items := list(itertools.islice(rest, step)):
            if self._drops and len(items) < step:
                return
            items += itertools.islice(itertools.cycle(first), -len(items) % takers)  # As many each.
            own = items[self._rank % takers :: takers]
            yield own[0] if self._batch is None else own

    def __iter__(self) -> Iterator[Any]:
        if self._has_begun:
            self._epoch, self._position = self._epoch + 1, 0
        self._has_begun = True
        generator: Any = self._loader.generator
        generator.manual_seed(hash((self._seed, self._epoch, self._rank)) % 2**63)
        if self._deal is None:
            return self._counted(itertools.islice(self._loader, self._position, None), 1)
        self._deal.indices = self._indices(self._order(), self._position)
        return self._counted(iter(self._loader), self._takers * (self._batch or 1))

    def _counted(self, batches: Iterator[Any], step: int) -> Iterator[Any]:
        for batch in batches:
            self._position += step
            yield self._move(batch)
        self._epoch, self._position, self._has_begun = self._epoch + 1, 0, False

    def state_dict(self) -> dict[str, Any]:
        """`ranks` is 0 if the place holds for any number of them."""
        is_shared = self._deals and self._deal is not None
        return {
            "seed": self._seed,
            "epoch": self._epoch,
            "position": self._position,
            "ranks": 0 if is_shared else self._size,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["position"] and state["ranks"] != self.state_dict()["ranks"]:
            raise ValueError(
                "a loader that splits its own data can go on in the middle of an epoch only on as "
                "many ranks as it was saved on"
            )
        self._seed, self._epoch, self._position = state["seed"], state["epoch"], state["position"]
        self._has_begun = False
