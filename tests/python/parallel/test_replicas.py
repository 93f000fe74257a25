"""What replicated models do as under DDP: sparse gradients, and buffers."""

import copy

import torch
from torch import nn

import strop
from ranks import assert_same_state, on_ranks, seeded


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50_000, 4, sparse=True, padding_idx=0)
        self.bags = nn.EmbeddingBag(30, 4, sparse=True, dtype=torch.float64)
        self.never = nn.Embedding(30, 4, sparse=True)
        self.bare = nn.Parameter(torch.randn(30, 4))
        self.tied = nn.Embedding(30, 4, sparse=True)  # Its gradient is dense in the end.
        self.top = nn.Linear(4, 4)

    def forward(self, ids, has_bags):
        x = self.words(ids) + nn.functional.embedding(ids, self.bare, sparse=True) + self.tied(ids)
        x = x.sum(1) + (self.bags(ids).float() if has_bags else 0)
        return (self.top(x) @ self.tied.weight.T).square().mean()


def loss_of(model, step, rank):
    ids = torch.randint(30, (3, 2), generator=torch.Generator().manual_seed(10 * step + rank))
    return model(ids, (step + rank) % 4 == 0)


def optimizers_of(model):
    tables = [model.words.weight, model.bags.weight, model.never.weight, model.bare]
    return [
        torch.optim.SparseAdam(tables, 0.1, eps=1e-2),
        torch.optim.Adam([model.tied.weight, *model.top.parameters()], 0.1, eps=1e-2),
    ]


def test_sparse_gradients_stay_sparse():
    def body(rank):
        job, plain = strop.Job("replicate"), seeded(Tables)
        model, *optimizers = job.setup(model := seeded(Tables), *optimizers_of(model))
        optimizers += optimizers_of(plain)
        before = sum(job._group.sent_bytes())
        for step in range(4):
            for part in (
                2 * step,
                2 * step + 1,
            ):
                with job.no_backward_sync(model, part % 4 == 0):
                    job.backward(loss_of(model, part, rank))
                sum(loss_of(plain, part, k) / 3 for k in range(3)).backward()
            for found, wanted in zip(model.parameters(), plain.parameters(), strict=True):
                assert getattr(found.grad, "layout", None) == getattr(wanted.grad, "layout", None)
            grads = [p.grad for p in plain.parameters() if p.grad is not None]
            norm = torch.cat([x.to_dense().flatten() for x in grads]).norm()
            # One gradient in float64 makes the norm so, but it is summed from float32.
            ours = nn.utils.clip_grad_norm_(model.parameters(), 1)
            assert ours.dtype == norm.dtype
            torch.testing.assert_close(ours.float(), norm.float())
            for gradient in grads:
                gradient.mul_((1 / (norm + 1e-6)).clamp(max=1))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step != 1)
        assert sum(job._group.sent_bytes()) - before < model.words.weight.nbytes / 10
        assert_same_state(model, plain)

        job.backward(loss_of(model, 0, rank))
        expected = model.words.weight.grad.to_dense().clamp(-0.01, 0.01)
        job.clip_gradients(model, optimizers[0], clip_val=0.01)
        assert model.words.weight.grad.is_sparse
        assert model.words.weight.grad.to_dense().equal(expected)

        # An optimizer that takes only dense gradients gets those.
        dense = copy.deepcopy(model)
        dense.words.weight.grad = expected
        for each in (model, dense):
            torch.optim.AdamW([each.words.weight]).step()
        assert model.words.weight.equal(dense.words.weight)

    on_ranks(3, body)


def test_buffers_are_broadcast_as_under_ddp():
    def make():
        return nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Linear(5, 1))

    def body(rank):
        for strategy in ("replicate", "shard"):
            job = strop.Job(strategy, nn.Linear, broadcast_buffers=True)
            model, ddp = job.setup(seeded(make)), nn.parallel.DistributedDataParallel(seeded(make))
            torch.manual_seed(rank)
            for step, x in enumerate(torch.randn(6, 4, 3)):
                holding = (job.no_backward_sync(model), ddp.no_sync())
                results = []
                for each, held in zip((model, ddp), holding, strict=True):
                    each.train(step < 4)
                    with held if step == 1 else torch.set_grad_enabled(step < 4):
                        results.append(each(x))
                        if step < 4:
                            results[-1].square().sum().backward()
                torch.testing.assert_close(*results)
                torch.testing.assert_close(list(model.buffers()), list(ddp.buffers()))
            means = job.all_gather(model[1].running_mean)
            assert means[0].equal(means[1])
            (model.train()(x) + model(x)).sum().backward()  # Batch norm has saved its buffers.

            with job.join(model):  # The first rank that still has batches is the source.
                for _ in range(3 * rank):
                    model(x).sum().backward()
            assert model[1].num_batches_tracked == 4 + 2 + 3

        own = strop.Job("replicate").setup(seeded(make))
        own(x).sum().backward()
        own(x)
        assert not torch.equal(*job.all_gather(own[1].running_mean))

    on_ranks(2, body)
