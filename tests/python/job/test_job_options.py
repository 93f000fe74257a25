"""Meshes, joins, buffers, sparse tables and a model's other methods, as a `Job` offers them."""

import pytest
import safetensors.torch
import torch
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import strop
from devices import count_ranks
from ranks import Block, adamw, assert_same_state, batch, next_id_loss, on_ranks, seeded, train


@pytest.mark.usefixtures("device")
def test_a_mesh_trains_as_one_process_and_writes_one_file(tmp_path):
    def body(rank):
        plain = seeded()
        train(plain, adamw(plain), steps=2)
        hybrid = FSDPStrategy(sharding_strategy="HYBRID_SHARD", device_mesh=(2, 1))
        for job, replicas in ((strop.Job(device_mesh=(1, 2)), 1), (strop.Job(hybrid), 2)):
            model = seeded()
            model, optimizer = job.setup(model, adamw(model))
            assert job.all_reduce(model.embed.weight.numel(), reduce_op="sum") == 170 * replicas
            train(model, optimizer, job, steps=2)
            job.save(tmp_path / "file", model)
            strop.load(loaded := seeded(seed=1), tmp_path / "file")
            assert_same_state(loaded, plain)
        with pytest.raises(ValueError, match="device_mesh"):
            strop.Job(device_mesh=(2, 2))

    on_ranks(2, body)


@pytest.mark.usefixtures("device")
def test_bf16_true_resumes_exactly(tmp_path):
    def small():
        return nn.Sequential(nn.Embedding(17, 10), Block(), Block(), nn.Linear(10, 17))

    def body(rank):
        for strategy in ("shard", "replicate"):
            job = strop.Job(strategy, Block, "bf16-true")
            models = [job.setup(seeded(small, seed=k)) for k in range(2)]
            states = [{"model": model, "optimizer": adamw(model)} for model in models]
            train(*states[0].values(), job, steps=1)
            job.save(tmp_path / strategy, states[0])
            job.load(tmp_path / strategy, states[1])
            for state in states:
                train(*state.values(), job, steps=1)
            assert_same_state(*models, 0)
            stored = safetensors.torch.load_file(tmp_path / strategy)
            assert {x.dtype for x in stored.values() if x.ndim} == {torch.bfloat16}

    on_ranks(count_ranks(2), body)


@pytest.mark.usefixtures("device")
def test_ranks_with_unequal_batches_sparse_tables_and_shared_buffers():
    def body(rank):
        plain = seeded()
        optimizer = adamw(plain)
        for present in (2, 1):
            (
                sum(next_id_loss(plain, batch(10 * k + 2 - present)) for k in range(present)) / 2
            ).backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        for strategy in ("shard", "replicate"):
            job, model = strop.Job(strategy, Block), seeded()
            model, optimizer = job.setup(model, adamw(model))
            own = DataLoader([batch(10 * rank + k) for k in range(2 - rank)], None)
            loader = job.setup_dataloaders(own, use_distributed_sampler=False)
            with job.join(model):
                for ids in loader:
                    job.backward(next_id_loss(model, ids))
                    job.clip_gradients(model, optimizer, max_norm=0.5)
                    optimizer.step()
                    optimizer.zero_grad()
            assert_same_state(model, plain)

        job = strop.Job("replicate")
        plain, table = (seeded(lambda: nn.Embedding(17, 4, sparse=True)) for _ in range(2))
        table, optimizer = job.setup(table, torch.optim.SparseAdam(table.parameters()))
        job.backward(table(batch(0, rank, 2)).square().mean())
        plain(batch(0)).square().mean().backward()
        norm = job.clip_gradients(table, optimizer, max_norm=100)
        torch.testing.assert_close(norm, plain.weight.grad.to_dense().norm())
        job.clip_gradients(table, optimizer, clip_val=100)
        optimizer.step()
        torch.optim.SparseAdam(plain.parameters()).step()
        assert_same_state(table, plain)

        for job, is_shared in (
            (strop.Job("replicate"), False),
            (strop.Job("shard", broadcast_buffers=True), True),
            (strop.Job(DDPStrategy()), True),
        ):
            norm = job.setup(nn.BatchNorm1d(3))
            job.backward(norm(torch.randn(4, 3, device=job.device) + rank).sum())
            norm.eval()(torch.ones(1, 3, device=job.device))
            assert torch.equal(*job.all_gather(norm.running_mean)) == is_shared

    on_ranks(2, body)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.gain = Block(), nn.Parameter(torch.ones(10))

    def encode(self, x):
        return self.block(x * self.gain) @ self.block.up.weight.t()


def test_another_method_runs_in_the_jobs_precision(device):
    def body(rank):
        x = seeded(lambda: torch.randn(3, 10))
        with torch.autocast(device.type, torch.bfloat16):
            mixed = seeded(Encoder).encode(x)
        true = seeded(Encoder).bfloat16().encode(x.bfloat16())
        for precision, expected in (("bf16-mixed", mixed), ("bf16-true", true)):
            for strategy in ("shard", "replicate", "single"):
                model = strop.Job(strategy, Block, precision).setup(seeded(Encoder))
                model.mark_forward_method("encode")
                result = model.encode(x)
                assert result.dtype == torch.float32 and torch.equal(result, expected.float())
                result.sum().backward()

    on_ranks(count_ranks(2), body)
