"""Runs a function on several real processes. They are forked, which saves importing torch again.

Autograd does not work in the child of a process that has used it. So they come from a nursery,
which is forked before any test has run. CUDA works in no child of a process that has so much as
looked for a GPU, as an import may, so ranks on GPUs are spawned.
"""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
from torch import distributed as dist
from torch import nn

import devices


def _serve(pickled, device, rank, size, folder, joins):
    try:
        devices.choose(device)
        if device == "cuda":
            index = rank % torch.cuda.device_count()
            os.environ.update(LOCAL_RANK=str(index), NCCL_SOCKET_IFNAME="lo")
            torch.cuda.set_device(index)
        torch.set_num_threads(1)
        torch.set_grad_enabled(True)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if joins:
            store, limit = dist.FileStore(f"{folder}/store", size), timedelta(seconds=120)
            backend = "nccl" if device == "cuda" and devices.count_ranks(size) == size else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        with devices.in_use():
            outcome = (pickle.loads(pickled)(rank), None)
    except BaseException:
        outcome = (None, traceback.format_exc())
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


_pipes = []


def start_nursery():
    ours, theirs = multiprocessing.Pipe()
    _pipes.append(ours)
    if os.fork() == 0:
        ours.close()
        try:
            while True:
                theirs.send(_run("fork", *theirs.recv()))
        finally:
            os._exit(0)
    theirs.close()


def on_ranks(size, function, dying=(), joins=True):
    """Returns what `function(rank)` gives on each rank. Ranks that must share GPUs use gloo."""
    work = (size, cloudpickle.dumps(function), dying, joins)
    if devices.is_native():
        _pipes[0].send(work)
        results, errors = _pipes[0].recv()
    else:
        results, errors = _run("spawn", *work)
        devices.note_use_by_ranks()
    assert not errors, "\n".join(errors)
    return results


def _run(method, size, pickled, dying, joins):
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context(method).Process
        ranks = [
            start(target=_serve, args=(pickled, devices.name, k, size, folder, joins))
            for k in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(200)
        finally:
            for rank in ranks:
                rank.kill()
        results, errors = [None] * size, []
        for k, rank in enumerate(ranks):
            if Path(folder, str(k)).exists():
                results[k], error = pickle.loads(Path(folder, str(k)).read_bytes())
                errors += [f"rank {k}: {error}"] if error else []
            elif k not in dying:
                errors.append(f"rank {k} ended with {rank.exitcode}")
        return results, errors


class Block(nn.Module):
    def __init__(self, width=10):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 23),
            nn.Linear(23, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Tied(nn.Module):
    """A language model with tied, frozen, unused, scalar and float64 parameters."""

    def __init__(self, blocks=3):
        super().__init__()
        self.embed = nn.Embedding(17, 10)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(10, 17, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[-1].up.weight = self.blocks[0].up.weight
        self.blocks[0].down.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(5))
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.shift = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x * self.scale + self.shift.float())


def seeded(make=Tied, seed=0):
    torch.manual_seed(seed)
    return make() if devices.is_native() else make().to(devices.current())


def adamw(model):
    parameters = list(model.parameters())
    return torch.optim.AdamW(
        [
            {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.3},
            {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.01},
        ],
        lr=0.01,
        eps=1e-3,  # So that the scale of the gradients matters.
    )


def batch(number, rank=0, size=1):
    ids = torch.randint(17, (6, 5), generator=torch.Generator().manual_seed(number))
    return ids[rank::size].to(devices.current())


def next_id_loss(model, ids):
    return nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])


def train(model, optimizer, job=None, steps=3, loss=next_id_loss):
    """With accumulation and clipping; in plain torch if there is no job. Gives the norms."""
    place, norms = (job.global_rank, job.world_size) if job else (0, 1), []
    for step in range(steps):
        for part in range(2):
            with job.no_backward_sync(model, part == 0) if job else contextlib.nullcontext():
                value = loss(model, batch(2 * step + part, *place)) / 2
                job.backward(value) if job else value.backward()
        if job:
            norms.append(job.clip_gradients(model, optimizer, max_norm=0.5))
        else:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(norms)


def assert_same_state(model, expected, tolerance=1e-5):
    found, wanted = model.state_dict(), expected.state_dict()
    assert list(found) == list(wanted)
    torch.testing.assert_close(dict(found), dict(wanted), atol=tolerance, rtol=tolerance)
