"""Hybrid sharding: slices within a replica, and copies of them across replicas."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import strop
import versions
from ranks import Block, adamw, assert_same_state, batch, next_id_loss, on_ranks, seeded, train


def test_every_shape_of_mesh_trains_and_saves_as_one_process_does(tmp_path):
    shapes = [(1, 6), (2, 3), (3, 2), (6, 1)]

    def body(rank):
        plain = seeded()
        optimizer = adamw(plain)
        norms = train(plain, optimizer, steps=2)
        if rank == 0:
            strop.save({"model": plain, "optimizer": optimizer}, tmp_path / "plain")
        train(plain, optimizer, steps=1)
        for shape, other in zip(shapes, shapes[1:] + shapes[:1], strict=True):
            job, path = strop.Job("shard", Block, device_mesh=shape), tmp_path / f"{shape[0]}"
            model = job.setup(seeded(seed=rank))
            optimizer = adamw(model)
            # One gradient in float64 makes the norm so, but it is summed from float32.
            torch.testing.assert_close(train(model, optimizer, job, steps=2).float(), norms.float())
            own = torch.cat([p.detach().flatten().double() for p in model.parameters()])
            sums = job.all_gather(own.sum()).view(shape)
            assert sums.eq(sums[0]).all(), "replicas must have the very same bits"
            assert job.all_reduce(len(own), reduce_op="sum") == shape[0] * sum(
                p.numel() for p in plain.parameters()
            )
            job.save(path, {"model": model, "optimizer": optimizer})

            job = strop.Job("shard", Block, device_mesh=other)
            model = job.setup(seeded(seed=9))
            job.load(path, {"model": model, "optimizer": (optimizer := adamw(model))})
            train(model, optimizer, job, steps=1)
            assert_same_state(model, plain)
            with strop.gathered(model), torch.no_grad():
                torch.testing.assert_close(model.embed.weight, plain.embed.weight)
                model.embed.weight.fill_(rank + 1)
            assert model.state_dict()["embed.weight"].eq(1).all()

    on_ranks(6, body)
    for replicas, _ in shapes:
        saved = load_file(tmp_path / str(replicas))
        torch.testing.assert_close(saved, load_file(tmp_path / "plain"))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.common, self.rare = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, takes_rare):
        common, rare = self.common(x), self.rare(x)
        return (common + rare if takes_rare else common).square().mean()


def test_what_crosses_replicas():
    def body(rank):
        # A gradient that a whole replica lacks, on a mesh of torch's.
        plain, x = seeded(Branches), torch.randn(4, 3, 64)
        model = strop.shard(
            seeded(Branches), nn.Linear, device_mesh=init_device_mesh("cpu", (2, 2))
        )
        model(x[rank], rank == 3).backward()
        sum(plain(x[k], k == 3) / 4 for k in range(4)).backward()
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 1).step()
        assert_same_state(model, plain)

        # Only a slice's gradient leaves the replica, and in bfloat16 if that is what is gathered.
        def make():
            return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))

        for dtype in (torch.float32, torch.bfloat16):
            model = strop.shard(seeded(make), nn.Linear, compute_dtype=dtype, device_mesh=(2, 2))
            group, plain = strop._parallel.parallel_models_in(model)[0].group, seeded(make)
            x, before = torch.randn(4, 8, 512), torch.tensor(group.sent_bytes())
            model(x[rank]).square().mean().backward()
            sent = (torch.tensor(group.sent_bytes()) - before) / (
                4 * 512 * 512 * dtype.itemsize / 2
            )
            assert sent[[rank ^ 1, rank ^ 2, rank ^ 3]].tolist() == pytest.approx(
                [3, 1, 0], abs=0.01
            )
            plain(x).square().mean().backward()
            expected = plain[0].weight.grad.view(2, -1)[rank % 2]
            assert (
                torch.tensor(model[0].weight.grad.tolist()) - expected
            ).norm() < 0.02 * expected.norm()
            rows = group.gather_tensors("the test", model[0].weight.grad)
            assert rows[:2].equal(rows[2:])

        with pytest.raises(ValueError, match=r"\(3, 2\) does not make 4"):
            strop.shard(seeded(), device_mesh=(3, 2))
        with pytest.raises(TypeError, match="replicas, shards"):
            strop.shard(seeded(), device_mesh=4)
        with pytest.raises(strop.RankError, match="mesh of 2 x 2 where rank 3 has a mesh of 4 x 1"):
            strop.shard(seeded(), device_mesh=(4, 1) if rank == 3 else (2, 2))

        # NCCL starts up in a group's first call, which must leave out no rank.
        for strategy in ("shard", "replicate"):
            with torch.profiler.profile(record_shapes=True) as profile:
                model = strop.Job(strategy).setup(seeded())
            calls = [x for x in profile.profiler.kineto_results.events() if "gloo:" in x.name()]
            with_floats = [x for x in calls if "float" in x.dtypes()]
            assert min(with_floats, key=lambda x: x.start_ns()).name() == "gloo:all_reduce"
            next_id_loss(model, batch(0)).backward()

    on_ranks(4, body)


def test_large_units_on_full_cores_and_gradients_that_are_kept():
    def make():
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(3)))

    def body(rank):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        model, plain = strop.shard(seeded(make), nn.Linear, device_mesh=(2, 2)), seeded(make)
        group = strop._parallel.parallel_models_in(model)[0].group
        tasks = Path("/proc/self/task").iterdir()
        loops = [int(x.name) for x in tasks if (x / "comm").read_text() == "gloo_tcp_loop\n"]
        if versions.is_from(2, 16):  # Before, the thread has no name to be found by.
            assert {os.sched_getscheduler(x) for x in loops} == {os.SCHED_BATCH}
        sent = []
        model[0].register_forward_hook(lambda *_: sent.append(group.sent_bytes()[rank ^ 1]))
        kept, addresses = [], []
        for step, x in enumerate(torch.randn(4, 4, 2, 1024)):
            before = group.sent_bytes()[rank ^ 1]
            model(x[rank]).square().mean().backward()
            assert sent[-1] - before < 1.1 * plain[0].weight.nbytes / 2, "nothing is prefetched"
            plain(x).square().mean().backward()
            addresses.append(model[0].weight.grad.data_ptr())
            if step == 1:
                kept = [model[0].weight.grad, model[0].weight.grad.tolist()]
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), 0.1).step()
                each.zero_grad()
        assert addresses[0] == addresses[1] != addresses[2]
        assert kept[0].tolist() == kept[1]
        assert_same_state(model, plain)

    on_ranks(4, body)
