"""Optimizers of sharded parameters: their state dicts, and Muon."""

import copy
import io

import pytest
import torch
from torch import nn

import strop
from ranks import Block, adamw, assert_same_state, batch, next_id_loss, on_ranks, seeded
from strop import _parallel


def step(model, *optimizers, number=0):
    """Every rank has the whole batch."""
    model.zero_grad()
    next_id_loss(model, batch(number)).backward()
    for optimizer in optimizers:
        optimizer.step()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same_optimizer_state(found, expected):
    assert found.keys() == expected.keys() and found["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(found["state"], expected["state"])


def test_a_rank_loads_its_own_state_and_no_others():
    def body(rank):
        job = strop.Job()
        model = job.setup(seeded(lambda: nn.Linear(8, 8, bias=False)))
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.load_state_dict(job.broadcast(optimizer.state_dict()))  # It has no state yet.
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        own = through_a_file(optimizer.state_dict())
        theirs = [job.broadcast(own, k) for k in range(2)][1 - rank]
        with pytest.raises(ValueError, match=r"another rank's.*strop\.gathered"):
            optimizer.load_state_dict(theirs)
        with pytest.raises(ValueError, match="another rank's"):
            torch.optim.AdamW(nn.Linear(8, 8, bias=False).parameters()).load_state_dict(own)
        torch.testing.assert_close(optimizer.state_dict()["state"], own["state"])

        as_released = {key: copy.deepcopy(own[key]) for key in ("state", "param_groups")}
        for state in (own, as_released):
            fresh = torch.optim.AdamW(model.parameters())
            fresh.load_state_dict(state)
            assert_same_optimizer_state(fresh.state_dict(), own)
        as_released["state"][0]["exp_avg"] = torch.zeros(1, 22)
        with pytest.raises(ValueError, match="neither the whole's"):
            optimizer.load_state_dict(as_released)

    on_ranks(2, body)


def test_the_whole_state_is_one_process_and_loads_on_any_ranks(tmp_path):
    def pair():
        model, plain = strop.shard(seeded(), Block), seeded()
        return model, adamw(model), plain, adamw(plain)

    def save(rank):
        model, optimizer, plain, oracle = pair()
        step(model, optimizer)
        step(plain, oracle)
        with strop.gathered(model):
            assert_same_optimizer_state(optimizer.state_dict(), oracle.state_dict())
        assert_same_optimizer_state(_parallel.whole_optimizer_state(optimizer), oracle.state_dict())
        with strop.gathered(model):
            if rank == 0:
                torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "whole.pt")
        step(model, optimizer, number=1)
        step(plain, oracle, number=1)
        assert_same_state(model, plain)

    def resume(rank):
        model, optimizer, plain, oracle = pair()
        step(plain, oracle)
        weights, state = torch.load(tmp_path / "whole.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert_same_optimizer_state(state, oracle.state_dict())
        oracle.load_state_dict(copy.deepcopy(state))
        step(model, optimizer, number=1)
        step(plain, oracle, number=1)
        assert_same_state(model, plain)

    on_ranks(2, save)
    on_ranks(3, resume)


def test_muon_steps_and_resumes_as_one_process(tmp_path):
    def optimizers(model, **options):
        matrices = [p for p in model.parameters() if p.ndim == 2]
        others = [p for p in model.parameters() if p.ndim != 2]
        return torch.optim.Muon(matrices, lr=0.02, **options), torch.optim.SGD(others, lr=0.1)

    def both_step(model, ours, plain, theirs, number):
        """With the same gradients, since the orthogonalisation rounds to bf16."""
        step(plain, number=number)
        for p, q in zip(model.parameters(), plain.parameters(), strict=True):
            p.grad = None if q.grad is None else torch.empty_like(p).copy_(q.grad)
        for optimizer in (*ours, *theirs):
            optimizer.step(lambda: None)
        assert_same_state(model, plain, 1e-6)

    def save(rank):
        for options in ({"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, {}):
            model, plain = strop.shard(seeded(), Block), seeded()
            ours, theirs = optimizers(model, **options), optimizers(plain, **options)
            for number in range(3):
                both_step(model, ours, plain, theirs, number)
        strop.save({"model": model, "optimizers": list(ours)}, tmp_path / "a")
        with strop.gathered(model):
            assert_same_optimizer_state(ours[0].state_dict(), theirs[0].state_dict())

    def resume(rank):
        model, plain = strop.shard(seeded(seed=1), Block, device_mesh=(2, 2)), seeded(seed=2)
        ours, theirs = optimizers(model), optimizers(plain)
        for each, own in ((model, ours), (plain, theirs)):
            strop.load({"model": each, "optimizers": list(own)}, tmp_path / "a")
        assert len(theirs[0].state) == 6
        both_step(model, ours, plain, theirs, 3)
        with strop.gathered(model):
            assert_same_optimizer_state(ours[0].state_dict(), theirs[0].state_dict())
        step(model, *ours)
        step(plain, *theirs)
        assert_same_state(model, plain, 1e-3)

    on_ranks(3, save)
    on_ranks(4, resume)
