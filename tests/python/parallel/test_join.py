"""Ranks with unequal numbers of batches. One that has run out counts as a gradient of zero."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.checkpoint import checkpoint

import strop
from ranks import Block, Tied, adamw, assert_same_state, batch, next_id_loss, on_ranks, seeded

JOBS = [("replicate", {}), ("shard", {}), ("shard", {"device_mesh": (2, 2)})]


class Repeating(Tied):
    def forward(self, ids):
        x = self.embed(ids)
        for number, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=number == 1)
        return self.head(x)


def run_epoch(style, model, optimizer, scheduler, backward, count):
    for step in range(count):
        if style == "accumulating":
            backward(step, step % 2 == 0)
            if step % 2 == 0:
                continue
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
        elif style == "clearing first":
            optimizer.zero_grad(set_to_none=False)
            backward(step, False)
            nn.utils.clip_grad_value_(model.parameters(), 0.02)
            optimizer.step()
        elif style == "closure":
            optimizer.step(lambda step=step: (model.zero_grad(), backward(step, False)))
        else:
            backward(step, False)
            continue
        scheduler.step()


def trained(style, make, epochs, job=None):
    model = job.setup(seeded(make)) if job else seeded(make)
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    for counts in epochs:

        def backward(step, holds_back, counts=counts):
            ranks = [job.global_rank] if job else [k for k in range(4) if step < counts[k]]
            with job.no_backward_sync(model, holds_back) if job else contextlib.nullcontext():
                losses = [next_id_loss(model, batch(4 * step + k)) for k in ranks]
                (sum(losses) / (1 if job else 4)).backward()

        with job.join(model) if job else contextlib.nullcontext():
            count = counts[job.global_rank] if job else max(counts)
            run_epoch(style, model, optimizer, scheduler, backward, count)
        if style == "one step":
            optimizer.step()
            optimizer.zero_grad()
    return model, scheduler.get_last_lr()


def test_training_matches_one_process():
    def body(_rank):
        epochs = [(1, 4, 0, 3), (1, 1, 1, 1), (2, 1, 1, 0)]
        for style in ("accumulating", "clearing first", "closure", "one step"):
            make = Repeating if style == "closure" else Tied
            plain, rates = trained(style, make, epochs)
            for strategy, options in JOBS:
                job = strop.Job(strategy, Block, timeout=60, **options)
                model, own_rates = trained(style, make, epochs, job)
                assert own_rates == rates
                assert_same_state(model, plain)

    on_ranks(4, body)


def test_evaluation_several_models_and_refusals():
    def body(rank):
        plain = seeded()
        for strategy in ("replicate", "shard"):
            job = strop.Job(strategy, Block, timeout=60)
            model = job.setup(seeded())
            for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
                with mode(), job.join(model):
                    for number in range(3 * rank):
                        torch.testing.assert_close(model(batch(number)), plain(batch(number)))

            # Two models in one backward pass, one of them with a sparse table.
            def make():
                return nn.Sequential(nn.Embedding(17, 10, sparse=True), Block())

            both, expected = seeded(make), seeded(make)
            parts = [strop.Job("replicate").setup(both[0]), job.setup(both[1])]
            with job.join(*parts):
                optimizer = torch.optim.SGD(both.parameters(), 0.1, momentum=0.5)
                for number in range(1 + 2 * rank):
                    job.backward(both(batch(number)).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
            optimizer = torch.optim.SGD(expected.parameters(), 0.1, momentum=0.5)
            for number, share in enumerate([1, 0.5, 0.5]):
                (share * expected(batch(number)).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert_same_state(both, expected)

        def refused(change):
            with job.join(model := job.setup(seeded())):
                for number in range(1 + rank):
                    model.zero_grad()
                    job.backward(next_id_loss(model, batch(number)))
                    change(model)

        def scale(model):
            for p in model.blocks[1].parameters():
                p.grad.data.mul_(0.5)

        def step_by_hand(model):
            for p in model.blocks[1].parameters():
                p.data.sub_(p.grad)

        with pytest.raises(RuntimeError, match=r"changed the gradient of 'blocks\.1.*inside join"):
            refused(scale)
        with pytest.raises(RuntimeError, match=r"changed 'blocks\.1.*inside join"):
            refused(step_by_hand)
        with pytest.raises(TypeError, match="setup"), job.join(plain):
            pass
        with pytest.raises(
            strop.RankError, match=r"rank 1 is at all_reduce.*rank 0 .* end of join"
        ):
            refused(lambda _: job.all_reduce(1.0))

    on_ranks(2, body)


def test_muon_schedulers_and_gradients_that_are_left_over():
    def matrices():
        return nn.Sequential(nn.Embedding(17, 6), nn.Linear(6, 9, bias=False))

    def table():
        return nn.Sequential(nn.EmbeddingBag(17, 4, sparse=True), nn.Linear(4, 1))

    def run(model, kind, ranks_in, count, block):
        optimizer = kind(
            model.parameters() if kind is torch.optim.Muon else [model[0].weight], 0.05
        )
        parts = [LinearLR(optimizer, 0.5, total_iters=2), CosineAnnealingLR(optimizer, 9)]
        scheduler = SequentialLR(optimizer, parts, [2])
        with block:
            for step in range(count):
                model.zero_grad()
                sum(
                    model(batch(4 * step + k)).square().mean() * w for k, w in ranks_in(step)
                ).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
        return optimizer, scheduler

    def body(rank):
        def active(step):
            return [(k, 0.25) for k in range(step + 1, 4)]

        for (strategy, options), make, kind in (
            (JOBS[2], matrices, torch.optim.Muon),
            (JOBS[0], table, torch.optim.SparseAdam),
        ):
            job, plain = strop.Job(strategy, nn.Linear, timeout=60, **options), seeded(make)
            model = job.setup(seeded(make))
            found = run(model, kind, lambda _: [(rank, 1)], rank, job.join(model))
            wanted = run(plain, kind, active, 3, contextlib.nullcontext())
            for optimizer, scheduler in (found, wanted):  # With the last step's clipped gradients.
                optimizer.step()
                scheduler.step()
            assert found[1].get_last_lr() == wanted[1].get_last_lr()
            # Muon orthogonalises in bfloat16.
            assert_same_state(model, plain, 3e-3 if kind is torch.optim.Muon else 1e-5)

    on_ranks(4, body)
