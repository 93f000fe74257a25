"""Trains on CPU ranks, against DDP, FSDP2 and Fabric: `python -m bench.sharding`.

Each contestant has processes of its own, with one thread each, and they take turns. A time is the
slowest rank's, and a ratio is the median over the rounds. Memory is the largest peak of a rank,
above what its imports took, from building the model to the last step. The sharded models are built
on `meta`. A save is of the model and the optimizer, and ends when the data is on the disk. Traffic
is the kernel's count of what crosses the loopback device in a step, over the number of ranks.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import strop
from bench.harness.runner import memory
from bench.harness.sheet import Sheet
from bench.workloads import encoder_85m


def on_meta() -> nn.Module:
    with torch.device("meta"):
        return encoder_85m()


def fsdp2() -> nn.Module:
    model, mesh = on_meta(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    for module in model.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", int))()
    return model


def two_replicas() -> nn.Module:
    return strop.shard(on_meta(), device_mesh=(2, dist.get_world_size() // 2))


CONTESTANTS: dict[str, Callable[[], nn.Module]] = {
    "DDP": lambda: nn.parallel.DistributedDataParallel(encoder_85m()),
    "FSDP2": fsdp2,
    "strop.shard": lambda: strop.shard(on_meta()),
    "strop.shard and compile": lambda: strop.compile(strop.shard(on_meta())),
    "Job, replicate": lambda: strop.Job("replicate").setup(encoder_85m()),
    "strop.shard, two replicas": two_replicas,
}
DEFAULT = list(CONTESTANTS)[:4]
SAVERS = ("FSDP2", "strop.shard")


SPARSE = ("Fabric's DDP", "strop.Job")
Tasks = dict[str, Callable[[], None]]


def encoder_tasks(name: str, rank: int, folder: Path) -> Tasks:
    model = CONTESTANTS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    generator = torch.Generator().manual_seed(rank)

    def step() -> None:
        x, y = torch.randn(2, 2, 64, 768, generator=generator)
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    def save() -> None:
        if name == "FSDP2":
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            checkpoint.save(state, checkpoint_id=folder / "saved")
        else:
            strop.save({"model": model, "optimizer": optimizer}, folder / "saved")

    def check() -> None:
        assert "compile" not in name or not strop.explain(model).eager_calls

    return {"step": step, "save": save, "check": check}


def sparse_tasks(name: str, rank: int, _folder: Path) -> Tasks:
    """A table of 500,000 rows of 64, and 256 bags of 20 ids for each rank, with SparseAdam."""
    job: Any = strop.Job("ddp")
    if name != "strop.Job":
        from lightning.fabric import Fabric

        size = dist.get_world_size()
        os.environ.update(LOCAL_RANK=str(rank))  # So it takes the ranks for started.
        job = Fabric(accelerator="cpu", strategy="ddp", devices=size)
        job.launch()
    table, top = nn.EmbeddingBag(500_000, 64, sparse=True), nn.Linear(64, 1)
    model, *optimizers = job.setup(
        nn.Sequential(table, top),
        torch.optim.SparseAdam(table.parameters()),
        torch.optim.Adam(top.parameters()),
    )
    generator = torch.Generator().manual_seed(rank)

    def step() -> None:
        job.backward(model(torch.randint(500_000, (256, 20), generator=generator)).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return {"step": step, "check": lambda: None}


def serve(name: str, rank: int, size: int, folder: Path, orders: Connection) -> None:
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    imports = memory("VmRSS")
    torch.manual_seed(0)
    tasks = (sparse_tasks if name in SPARSE else encoder_tasks)(name, rank, folder)
    while order := orders.recv():
        if order == "peak":
            tasks["check"]()
            orders.send(memory("VmHWM") - imports)
            continue
        dist.barrier()
        start = time.perf_counter()
        tasks[order]()
        orders.send(time.perf_counter() - start)
    dist.destroy_process_group()


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


class Ranks:
    def __init__(self, name: str, size: int, folder: Path) -> None:
        folder.mkdir()
        context = multiprocessing.get_context("spawn")
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (name, rank, size, folder, theirs)
            self._processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)

    def ask(self, order: str) -> float:
        for pipe in self._pipes:
            pipe.send(order)
        return max(pipe.recv() for pipe in self._pipes)

    def traffic(self) -> float:
        """In MiB. Other programs can only add to it."""
        counts = []
        for _ in range(2):
            before = loopback_bytes()
            self.ask("step")
            counts.append(loopback_bytes() - before)
        return min(counts) / len(self._pipes) / 2**20

    def stop(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        for process in self._processes:
            process.join()


@contextmanager
def started(names: Iterable[str], size: int, place: str) -> Iterator[dict[str, Ranks]]:
    with tempfile.TemporaryDirectory(dir=place) as folder:
        teams = {name: Ranks(name, size, Path(folder, str(i))) for i, name in enumerate(names)}
        yield teams
        for team in teams.values():
            team.stop()


def race(teams: dict[str, Ranks], order: str, warm_up: int, rounds: int) -> dict[str, list[float]]:
    turns = [[team.ask(order) for team in teams.values()] for _ in range(warm_up + rounds)]
    return {name: [turn[i] for turn in turns[warm_up:]] for i, name in enumerate(teams)}


def speed(times: dict[str, list[float]], name: str, peer: str) -> str:
    if peer not in times:
        return ""
    ratios = [b / a for a, b in zip(times[name], times[peer], strict=True)]
    return f"{statistics.median(ratios):.2f}x"


def race_encoders(sheet: Sheet, teams: dict[str, Ranks]) -> None:
    steps = race(teams, "step", 2, sheet.options.rounds)
    columns = ["Step (s)", "Against DDP", "Against FSDP2", "Peak (MiB)", "Sent in a step (MiB)"]
    rows = [
        [
            name,
            f"{statistics.median(times):.2f}",
            speed(steps, name, "DDP"),
            speed(steps, name, "FSDP2"),
            f"{teams[name].ask('peak') / 2**20:.0f}",
            f"{teams[name].traffic():.0f}",
        ]
        for name, times in steps.items()
    ]
    sheet.add(["Sharded training", *columns], rows)
    if savers := {name: teams[name] for name in SAVERS if name in teams}:
        saves = race(savers, "save", 1, min(sheet.options.rounds, 5))
        rows = [
            [name, f"{statistics.median(times):.2f}", speed(saves, name, "FSDP2")]
            for name, times in saves.items()
        ]
        sheet.add(["Sharded saving", "Seconds", "Against torch.distributed.checkpoint"], rows)


def race_tables(sheet: Sheet, teams: dict[str, Ranks]) -> None:
    steps = race(teams, "step", 5, 20 * sheet.options.rounds)
    rows = [
        [
            name,
            f"{statistics.median(times) * 1e3:.1f}",
            speed(steps, name, SPARSE[0]),
            f"{teams[name].traffic():.1f}",
        ]
        for name, times in steps.items()
    ]
    sheet.add(["A sparse table", "Step (ms)", "Against Fabric's DDP", "Sent in a step (MiB)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.sharding", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*CONTESTANTS, *SPARSE], default=[*DEFAULT, *SPARSE]
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to save to")
    sheet = Sheet(parser, ["lightning"])
    args = sheet.options
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for known, run in ((CONTESTANTS, race_encoders), (SPARSE, race_tables)):
        if names := [name for name in args.only if name in known]:
            with started(names, args.ranks, args.folder) as teams:
                run(sheet, teams)


if __name__ == "__main__":
    main()
