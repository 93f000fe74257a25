"""`strop.Job`, against one plain process that sees the whole batch."""

import itertools
import os
import random
from pathlib import Path

import lightning
import pytest
import safetensors.torch
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import strop
from devices import count_ranks, current
from ranks import (
    Block,
    Tied,
    adamw,
    assert_same_state,
    batch,
    next_id_loss,
    on_ranks,
    seeded,
    train,
)


def small():
    return nn.Sequential(nn.Embedding(17, 10), Block(), Block(), nn.Linear(10, 17))


def torch_compile(model):
    return torch.compile(model, backend="strop")


def unchanged(model):
    return model


def compile_children(model):
    for child in model[1:3]:
        strop.compile(child)
    return model


def compile_in_place(model):
    model.compile(backend="strop")
    return model


ORDERS = [
    (strop.compile, unchanged),
    (unchanged, strop.compile),
    (torch_compile, unchanged),
    (unchanged, torch_compile),
]


def check_job(job, make, before=unchanged, after=unchanged, path=None):
    plain, model = seeded(make), before(seeded(make, seed=job.global_rank))
    expected = train(plain, adamw(plain))
    model, optimizer = job.setup(model, adamw(model))
    assert {p.device for p in model.parameters()} == {job.device} == {current()}
    model = after(model)
    torch.testing.assert_close(
        train(model, optimizer, job), expected, check_dtype=False, atol=1e-5, rtol=1e-5
    )
    assert_same_state(strop.unwrap(model), plain)
    if path is not None:
        job.save(path, {"model": model, "optimizer": optimizer})
        job.load(path, {"model": model, "optimizer": optimizer})
        loaded = seeded(make, seed=9)
        strop.load(loaded, path)
        assert_same_state(loaded, plain)
    return model


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.usefixtures("device")
def test_each_strategy_and_each_order_of_compile_trains_as_one_process(size, tmp_path):
    def body(rank):
        for strategy in ("shard", "replicate", "single"):
            job = strop.Job(strategy, Block)
            path = tmp_path / f"{strategy}{rank - job.global_rank}"
            check_job(job, Tied, path=path)
            more = [(compile_children, unchanged), (compile_in_place, unchanged)]
            for before, after in ORDERS + more * (size == 2 and strategy == "shard"):
                if not {before, after} & {strop.compile, compile_children}:
                    torch.compiler.reset()  # Its counters are those of the first instance.
                model = check_job(job, small, before, after, path)
                report = strop.explain(model)
                assert report.engine_calls >= 6, (strategy, before, after, report)
                assert report.eager_calls == 0, (strategy, before, after, report)

    on_ranks(count_ranks(size) if size == 2 else size, body)  # With one GPU: NCCL, then gloo.


def test_compile_works_with_fabric_ddp_and_fsdp2():
    def with_fabric(model):
        os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()))
        os.environ.update(WORLD_SIZE="2", TORCHELASTIC_RUN_ID="0", GROUP_RANK="0")
        fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
        fabric.launch()
        return fabric.setup(model)

    def with_fsdp2(model):
        for module in (model[1], model[2], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        return model

    def body(rank):
        plain = seeded(small)
        optimizer = adamw(plain)
        for step in range(2):
            next_id_loss(plain, batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        for wrap in (nn.parallel.DistributedDataParallel, with_fsdp2, with_fabric):
            for first, second in ((strop.compile, wrap), (wrap, strop.compile)):
                model = second(first(seeded(small)))
                optimizer = adamw(model)
                for step in range(2):
                    next_id_loss(model, batch(step, rank, 2)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                    torch.testing.assert_close(getattr(ours, "full_tensor", ours.detach)(), theirs)
                report = strop.explain(model)
                assert (report.engine_calls, report.eager_calls) == (2, 0), (first, second, report)

    on_ranks(2, body)


def test_bf16_mixed_is_autocast(device):
    size = count_ranks(2)

    def body(rank):
        for strategy in ("shard", "replicate"):
            job, plain = strop.Job(strategy, Block, "bf16-mixed"), seeded(small)
            model = job.setup(seeded(small))
            for k in range(size):
                with torch.autocast(device.type, torch.bfloat16):
                    expected = plain(batch(0, k, size)).float()
                (expected.square().mean() / size).backward()
                if k == rank:
                    result = model(batch(0, k, size))
                    assert torch.equal(result, expected)
            job.backward(result.square().mean())
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), lr=1).step()
            assert_same_state(model, plain)

    on_ranks(size, body)


def bytes_written():
    """By this process, to sockets too, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().split()[3])


def test_no_backward_sync_sends_no_gradients():
    def make():
        return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))

    def body(rank):
        half = 4 * 256 * 256 * 4 // 2
        for strategy in ("shard", "replicate"):
            job = strop.Job(strategy, nn.Linear, keep_gathered=True)
            model, sent = job.setup(make()), []
            optimizer = torch.optim.SGD(model.parameters())
            for holds in (True, False):
                with job.no_backward_sync(model, enabled=holds):
                    loss = model(torch.randn(3, 256)).sum()
                    before = bytes_written()
                    job.backward(loss)
                    sent.append(bytes_written() - before)
                if holds and strategy == "shard":
                    with pytest.raises(RuntimeError, match="held back"):
                        optimizer.step()
            assert sent[0] < 1000 and sent[1] >= half, sent
            for to_none in (True, False):  # What was held back can be thrown away.
                with job.no_backward_sync(model):
                    job.backward(model(torch.randn(3, 256)).sum())
                optimizer.zero_grad(to_none)
                job.backward(model(torch.zeros(3, 256)).sum())
                assert not any(p.grad.any() for p in model.parameters())

    on_ranks(2, body)


@pytest.mark.usefixtures("device")
def test_replicas_with_gradients_that_are_sparse_late_or_on_one_rank():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rare = nn.Embedding(17, 2100, sparse=True), nn.Linear(2100, 1)
            self.shared = nn.Linear(2100, 2100, bias=False)  # It fills a bucket.

        def forward(self, ids, rank):
            x = self.embed(ids)
            for _ in range(2):
                x = torch.utils.checkpoint.checkpoint(self.shared, x, use_reentrant=True)
            return (self.rare(x) if rank == 1 else x).square().mean()

    def body(rank):
        plain, model = seeded(Model), strop.Job("replicate").setup(seeded(Model))
        model(batch(rank)[0], rank).backward()
        (sum(plain(batch(k)[0], k) for k in range(2)) / 2).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())
        assert model.embed.weight.grad.is_sparse

    on_ranks(2, body)


def run(job, path, stop):
    """Resumes if it can. Every rank draws the same noise, so that their number does not matter."""
    job.seed_everything(3)
    with job.init_module(empty_init=True):
        model = Tied()
    model, optimizer = job.setup(model, adamw(model))
    data = torch.cat([batch(k) for k in range(4)]).cpu()  # The loader moves its batches.
    loader = job.setup_dataloaders(DataLoader(data, 6 // job.world_size, shuffle=True))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "data": loader,
        "step": 0,
    }
    if path.exists():
        assert job.load(path, state) == {"note": "kept"}
    while state["step"] < stop:
        for ids in loader:
            job.backward(next_id_loss(model, ids) * (torch.rand(()) + random.random()))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            state["step"] += 1
            if state["step"] == stop:
                break
    job.save(path, state | {"note": "kept"})


@pytest.mark.usefixtures("device")
def test_a_run_saved_on_two_ranks_resumes_on_three_and_on_one(tmp_path):
    def resume(size, strategy, name, stop):
        on_ranks(size, lambda _: run(strop.Job(strategy, Block), tmp_path / name, stop))
        return safetensors.torch.load_file(tmp_path / name)

    unbroken = resume(1, "single", "unbroken", 10)
    resume(2, "shard", "half", 6)
    for size, strategy in ((3, "shard"), (1, "single"), (2, "replicate")):
        (tmp_path / "copy").write_bytes((tmp_path / "half").read_bytes())
        torch.testing.assert_close(resume(size, strategy, "copy", 10), unbroken)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "half", "unbroken"]


class Fused(nn.Linear):
    """Its file has the transposed weight."""

    def _save_to_state_dict(self, state, prefix, keep_vars):
        state[f"{prefix}transposed"] = self.weight.detach().t().clone()

    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state.pop(f"{prefix}transposed").t()
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.usefixtures("device")
def test_ranks_write_the_file_that_one_process_would(tmp_path, is_shared):
    def make():  # Slices end inside checksummed blocks, and one takes several messages.
        return nn.Sequential(nn.Linear(2900, 2500), nn.BatchNorm1d(7), Fused(9, 40, bias=False))

    def body(rank):
        path = tmp_path / str(0 if is_shared else rank) / "file"
        path.parent.mkdir(exist_ok=True)
        model = strop.shard(seeded(make), nn.Linear)
        before = bytes_written()
        strop.save(model, path)
        assert bytes_written() - before > 9e6
        assert path.exists() == (is_shared or rank == 0)
        other = strop.shard(seeded(make, seed=1), ())
        strop.load(other, path)
        assert_same_state(other, seeded(make), 0)

    on_ranks(3, body)
    strop.save(seeded(make), tmp_path / "plain")
    assert (tmp_path / "0/file").read_bytes() == (tmp_path / "plain").read_bytes()


@pytest.mark.usefixtures("device")
def test_a_file_that_one_rank_refuses_changes_no_rank(tmp_path):
    def make():
        return nn.Linear(1000, 1000, bias=False)

    strop.save(seeded(make, seed=1), tmp_path / "file")
    with (tmp_path / "file").open("r+b") as file:
        file.seek(-5, os.SEEK_END)
        file.write(b"wrong")

    def body(rank):
        job = strop.Job()
        model = job.setup(seeded(make))
        with pytest.raises(strop.LoadError, match="damaged"):
            job.load(tmp_path / "file", {"model": model})
        with pytest.raises(FileNotFoundError):
            job.load(tmp_path / "absent", {"model": model})
        with pytest.raises(Exception, match="cannot be saved without pickle"):
            odd = object() if rank == job.world_size - 1 else 0
            job.save(tmp_path / "file", {"model": model, "odd": odd})
        assert_same_state(model, seeded(make), 0)
        kept = {"model": lambda key, _: "blocks.1" in key}
        job.save(tmp_path / "part", {"model": job.setup(Tied())}, filter=kept)
        assert len(job.load(tmp_path / "part")["model"]) == 6

    on_ranks(count_ranks(2), body)


def test_loaders_deal_out_one_order():
    def body(rank):
        job, data = strop.Job(), list(range(11))
        job.seed_everything(5 + rank)
        loader = job.setup_dataloaders(DataLoader(data, 2, shuffle=True))
        sampler = DistributedSampler(data, seed=5)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            assert torch.cat(list(loader)).tolist() == list(sampler)
        assert (len(loader), loader.batch_size, loader.dataset) == (3, 2, data)
        weighted = WeightedRandomSampler([1] * 11, 11, replacement=False)
        for options, count in (
            ({"batch_size": 2, "drop_last": True}, 8),
            ({"batch_size": None, "sampler": weighted}, 11),
            ({"batch_sampler": [[0, 1], [2, 3], [4, 5], [6, 7]]}, 8),
            ({"batch_size": 3, "sampler": DistributedSampler(data)}, 11),
        ):
            loader = job.setup_dataloaders(DataLoader(data, **options))
            items = [torch.as_tensor(each).flatten() for each in loader]
            assert len(items) == len(loader)
            assert len(job.all_gather(torch.cat(items)).unique()) == count
        next(iter(loader))
        alone = strop.Job("single").setup_dataloaders(DataLoader(data))
        with pytest.raises(ValueError, match="as many ranks"):
            alone.load_state_dict(loader.state_dict())

    on_ranks(2, body)


@pytest.mark.usefixtures("device")
def test_ranks_talk(tmp_path):
    class Logger(list):
        def log_metrics(self, metrics, step):
            self.append((metrics, step))

    def body(rank):
        job = strop.Job(loggers=[Logger()])
        assert (job.global_rank, job.world_size) == (rank, 3)
        assert job.broadcast({"from": rank}, src=2) == {"from": 2}
        x = torch.tensor([rank, 1.0], device=job.device)
        means = job.all_reduce({"x": x, "n": rank**2})
        assert means | {"n": means["n"].item()} == {"x": x, "n": pytest.approx(5 / 3)}
        assert x.tolist() == [1, 1]
        assert job.all_reduce(rank, reduce_op=dist.ReduceOp.MAX) == 2
        x = torch.tensor(float(rank), device=job.device, requires_grad=True)
        rows = job.all_gather([x], sync_grads=True)[0]
        (rows * torch.arange(3, device=job.device)).sum().backward()
        assert (rows.tolist(), x.grad) == ([0, 1, 2], 3 * rank)
        with job.rank_zero_first():
            assert (tmp_path / "made").exists() == (rank > 0)
            (tmp_path / "made").touch()
        job.log("loss", torch.tensor(2.0), 7)
        assert job.logger == ([] if rank else [({"loss": 2.0}, 7)])

    on_ranks(3, body)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "zero"}, "strategy must be one of"),
        ({"precision": "16-mixed"}, "precision must be one of"),
        ({"devices": 0}, "devices must be"),
        ({"num_nodes": 2}, "use torchrun"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        strop.Job(**options)


def test_a_job_s_units_are_for_all_its_models():
    job = strop.Job("shard", units={Block, nn.Conv1d})
    for model in (nn.Sequential(Block()), nn.Sequential(nn.Conv1d(2, 2, 1))):
        assert strop.parameter_names(job.setup(model)[0])


def test_a_loader_takes_an_epoch_and_an_endless_sampler():
    job, data = strop.Job("single"), list(range(20))
    loader = job.setup_dataloaders(DataLoader(data, 20, shuffle=True))
    orders = []
    for epoch in (3, 4, 3):
        loader.sampler.set_epoch(epoch)
        orders += [x.tolist() for x in loader]
    assert orders[0] == orders[2] != orders[1]
    endless = job.setup_dataloaders(DataLoader(data, 3000, sampler=itertools.cycle(data)))
    assert torch.cat(list(itertools.islice(endless, 3))).tolist() == data * 450
