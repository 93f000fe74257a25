"""Deals a data loader's samples out to the ranks, in an order that their number does not change."""

import copy
import itertools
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

from strop._common import random_state
from strop._native import native

_AT_A_TIME = 4096  # From a sampler that may never end.


class _Deal:
    """What the real loader takes its indices from. Workers read ahead in it."""

    def __init__(self) -> None:
        self.indices: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.indices)


class _Share:
    """This rank's part of a sampler, in the epoch that was last begun or set.

    What it does not have itself is the whole sampler's.
    """

    _loader: "Loader"
    _whole: Any
    num_replicas: int

    def __init__(self, loader: "Loader", whole: Any) -> None:
        count = loader._at.takers()
        place = {"num_replicas": count, "rank": loader._at.rank % count}
        vars(self).update(place, _loader=loader, _whole=whole)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._whole, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    @property
    def epoch(self) -> int:
        return self._loader._shown

    def set_epoch(self, epoch: int) -> None:
        self._loader._at.set_epoch(epoch)
        self._loader._shown = epoch
        getattr(self._whole, "set_epoch", int)(epoch)


class _Samples(_Share):
    """As a `DistributedSampler`: with the padding, and with what `drop_last` will drop."""

    def __iter__(self) -> Iterator[Any]:
        loader = self._loader
        if loader._deal is None:
            yield from self._whole
        elif loader._is_batched:
            yield from itertools.chain.from_iterable(loader.batch_sampler)
        else:
            for items in loader._steps(loader._order(self.epoch), loader._one_by_one(), 0):
                yield from items

    def __len__(self) -> int:
        loader = self._loader
        if loader._is_batched and loader._deal is not None:
            len(loader._source)  # It may never end.
            return sum(map(len, loader.batch_sampler))
        return loader._one_by_one().steps(len(loader._source))

    @property
    def dataset(self) -> Any:
        return self._loader.dataset

    @property
    def num_samples(self) -> int:
        return len(self)

    @property
    def total_size(self) -> int:
        return len(self) * self.num_replicas


class _Batches(_Share):
    def __iter__(self) -> Iterator[Any]:
        yield from self._loader._indices(self._loader._order(self.epoch), 0)

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def sampler(self) -> Any:
        return self._loader.sampler


def _drawn(source: Any, generator: Any, seed: int) -> Iterator[Any]:
    """A sampler's items, drawn with a random state of their own."""
    own = generator if isinstance(generator, torch.Generator) else torch.Generator()
    most = None if isinstance(source, Sized) else _AT_A_TIME
    items = None
    for turn in itertools.count():
        state = own.get_state()
        with random_state.forked():
            random_state.seed(seed ^ turn << 20)
            own.manual_seed(seed ^ turn << 20)
            items = iter(source) if items is None else items
            some = list(itertools.islice(items, most))
        own.set_state(state)
        yield from some
        if len(some) != most:
            return


class Loader:
    """Iterates as its `DataLoader` does, and has its attributes. Its state is its position."""

    def __init__(
        self,
        loader: DataLoader[Any],
        rank: int,
        size: int,
        deals: bool,
        seed: int,
        device: torch.device | None,
        move: Callable[[Any], Any],
    ) -> None:
        self._given = loader
        self.device, self._move = device, move  # None if batches stay where they are.
        self._loader = copy.copy(loader)
        # Starting an epoch draws a seed for the workers, which a resumed run would do once more.
        self._loader.generator = torch.Generator()
        batches = loader.batch_sampler
        is_plain = type(batches) is BatchSampler
        self._source: Any = batches.sampler if is_plain else batches  # type: ignore[union-attr]
        self._source = loader.sampler if batches is None else self._source
        self._batch: int | None = batches.batch_size if is_plain else None  # type: ignore[union-attr]
        self._is_batched = batches is not None and not is_plain  # Its source gives whole batches.
        self._inner = getattr(self._source, "sampler", self._source)
        self._deal = None if isinstance(loader.dataset, IterableDataset) else _Deal()
        self._deals = deals and not isinstance(self._inner, DistributedSampler | _Share)
        if self._deal is not None:  # DataLoader guards its attributes.
            vars(self._loader)["sampler" if batches is None else "batch_sampler"] = self._deal
        self._at = native.LoaderPosition(
            rank=rank,
            size=size,
            is_shared=self._deals and self._deal is not None,
            batch=1 if self._deal is None else self._batch or 1,
            drops_last=is_plain and batches.drop_last,  # type: ignore[union-attr]
            seed=seed,
        )
        self._shown = 0  # The epoch that the samplers describe.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)

    def __len__(self) -> int:
        return len(self._given) if self._deal is None else self._at.steps(len(self._source))

    @property
    def sampler(self) -> Any:
        given = self._given.sampler
        return given if isinstance(given, DistributedSampler) else _Samples(self, given)

    @property
    def batch_sampler(self) -> Any:
        given = self._given.batch_sampler
        return given if given is None or self._deal is None else _Batches(self, given)

    def _one_by_one(self) -> native.LoaderPosition:
        at = self._at
        return native.LoaderPosition(
            rank=at.rank, size=at.takers(), is_shared=True, batch=1, drops_last=False, seed=0
        )

    def _order(self, epoch: int) -> Iterator[Any]:
        source, seed = self._source, self._at.seed + epoch
        for sampler in {id(x): x for x in (source, self._inner)}.values():
            getattr(sampler, "set_epoch", int)(epoch)
        if not self._deals:
            seed += self._at.rank << 32
        generator = getattr(self._inner, "generator", None)
        if type(source) is RandomSampler and generator is None and not source.replacement:
            count = len(source.data_source)
            if len(source) == count:  # As DistributedSampler shuffles.
                seeded = torch.Generator().manual_seed(seed)
                return iter(torch.randperm(count, generator=seeded).tolist())
        return _drawn(source, generator, seed)

    @staticmethod
    def _steps(order: Iterator[Any], at: native.LoaderPosition, start: int) -> Iterator[list[Any]]:
        """This rank's items in each step."""
        first = list(itertools.islice(order, at.takers()))
        rest = itertools.islice(itertools.chain(first, order), start, None)
        while items := list(itertools.islice(rest, at.step_items())):
            if places := at.own_places(len(items)):
                items += itertools.islice(itertools.cycle(first), at.takers())
                yield [items[i] for i in places]

    def _indices(self, order: Iterator[Any], start: int) -> Iterator[Any]:
        for items in self._steps(order, self._at, start):
            yield items[0] if self._batch is None else items

    def __iter__(self) -> Iterator[Any]:
        at = self._at
        at.begin_epoch()
        self._shown = at.epoch
        generator: Any = self._loader.generator
        generator.manual_seed(hash((at.seed, at.epoch, at.rank)) % 2**63)
        if self._deal is None:
            return self._counted(itertools.islice(self._loader, at.position, None))
        self._deal.indices = self._indices(self._order(at.epoch), at.position)
        return self._counted(iter(self._loader))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._at.advance()
            yield batch if self.device is None else self._move(batch)
        self._at.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """`ranks` is 0 if the position holds for any number of them."""
        at = self._at
        return {"seed": at.seed, "epoch": at.epoch, "position": at.position, "ranks": at.ranks()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            self._at.resume(state["seed"], state["epoch"], state["position"], state["ranks"])
        except native.Failure as error:
            raise ValueError(str(error)) from None
        self._shown = self._at.epoch
