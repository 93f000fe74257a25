"""A use of a sharded parameter outside its unit's calls gives one process's result, or an error."""

import copy
import io
import operator

import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.nn import functional

import strop
from ranks import Block, Tied, assert_same_state, batch, next_id_loss, on_ranks, seeded


def refused():
    return pytest.raises(RuntimeError, match=r"strop\.gathered")


def is_refused(use):
    try:
        use()
    except RuntimeError as error:
        return "strop.gathered" in str(error)
    return False


def pair(make=Tied, units=Block, **options):
    return strop.shard(seeded(make), units, **options), seeded(make)


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


def accumulated(model, loss):
    total = torch.zeros(())
    for p in matrices(model):
        total += p.norm(3) ** 2
    total += loss
    return total


def in_place(model, loss):
    loss += 0.1 * torch.linalg.norm(model.embed.weight)
    return loss


PENALTIES = [
    lambda m, loss: loss + m.embed.weight.norm(),
    lambda m, loss: loss + 0.1 * sum(p.square().sum() for p in matrices(m)).sqrt(),
    lambda m, loss: loss * m.blocks[1].down.weight.abs().mean() - m.scale.exp().sum(),
    lambda m, loss: loss + torch.stack([p.norm(1) for p in matrices(m)]).log().mean(),
    lambda m, loss: loss + torch.cat([p.view(-1) for p in matrices(m)]).norm(),
    lambda m, loss: loss + (m.embed.weight - m.embed.weight.mean()).square().mean(),
    lambda m, loss: loss / m.embed.weight.data.norm(),
    lambda m, loss: loss + functional.mse_loss(m.embed.weight, m.embed.weight.detach() * 0.5),
    lambda m, loss: loss + (m.embed.weight / m.embed.weight.norm()).abs().sum(),
    lambda m, loss: loss + loss.detach().square() * m.embed.weight.norm() / 100,
    accumulated,
    in_place,
]


@pytest.mark.parametrize("mesh", [(1, 3), (2, 2)])
def test_sums_and_norms_in_a_loss_are_the_whole_parameters(mesh):
    size = mesh[0] * mesh[1]

    def body(rank):
        for penalised in PENALTIES:
            model, plain = pair(device_mesh=mesh)
            losses = [penalised(plain, next_id_loss(plain, batch(0, k, size))) for k in range(size)]
            loss = penalised(model, next_id_loss(model, batch(0, rank, size)))
            torch.testing.assert_close(loss, losses[rank])
            (sum(losses) / size).backward()
            loss.backward()
            for each in (model, plain):
                torch.optim.SGD(each.parameters(), 0.1).step()
            assert_same_state(model, plain)

        def by_hand(each):
            each.zero_grad()
            next_id_loss(each, batch(1)).backward()
            each.embed.weight.square().sum().backward()
            gradients = [p.grad for p in matrices(each)]
            norm = torch.stack([x.norm() for x in gradients]).norm()
            with torch.no_grad():
                for p in matrices(each):
                    p -= p.grad * (0.5 / norm).clamp(max=1)
                    p.div_(p.norm())
                return next_id_loss(each, batch(1)) + each.embed.weight.abs().sum()

        torch.testing.assert_close(by_hand(model), by_hand(plain))
        assert_same_state(model, plain)

    on_ranks(size, body)


def test_other_uses_are_refused_and_change_nothing():
    def body(rank):
        model, plain = pair()
        weight, bias, x = model.embed.weight, model.blocks[1].up.bias, torch.ones(3, 10)
        with strop.gathered(model):
            average = copy.deepcopy(model)
        uses = [
            lambda: functional.linear(x, weight),
            lambda: functional.embedding(batch(0), weight),
            lambda: functional.normalize(weight, dim=1),
            lambda: weight @ weight.T,
            lambda: weight[3],
            lambda: weight[:2, :],
            lambda: weight.sum(0),
            lambda: weight.view(17, 10),
            lambda: torch.ones(4, 23) + bias,
            lambda: x * model.scale.exp(),
            lambda: x * weight.std(),
            lambda: weight.data[0].zero_(),
            lambda: operator.setitem(weight.data, slice(3), 0),
            lambda: weight.data.view(-1)[:3].zero_(),
            lambda: weight.data.fill_diagonal_(1),
            lambda: weight.data.normal_(),
            lambda: average.embed.weight.data.lerp_(weight, 0.1),
            lambda: torch._foreach_lerp_([x.data for x in matrices(average)], matrices(model), 0.1),
            lambda: model.blocks[0].up.reset_parameters(),
            lambda: model.embed.reset_parameters(),
            lambda: model.apply(lambda m: m is model.head and nn.init.uniform_(m.weight)),
        ]
        for name in ("xavier_uniform_", "kaiming_normal_", "orthogonal_", "eye_", "trunc_normal_"):
            uses += [lambda p=p, name=name: getattr(nn.init, name)(p) for p in matrices(model)]
        for has_gradients in (True, False):
            with torch.set_grad_enabled(has_gradients):
                assert [i for i, use in enumerate(uses) if not is_refused(use)] == []
        with refused():
            weight.norm().backward()
        assert_same_state(model, plain, 0)
        assert_same_state(average, plain, 0)

        sizes = {"hidden_size": 12, "intermediate_size": 8, "max_position_embeddings": 4}
        config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
        bert, whole = pair(lambda: transformers.BertModel(config), None)
        for p in (*bert.parameters(), *whole.parameters()):
            vars(p).pop("_is_hf_initialized", None)
        with refused():
            bert.apply(bert._init_weights)
        with strop.gathered(bert):
            for each in (bert, whole):
                seeded(lambda: each.apply(each._init_weights))  # noqa: B023
        assert_same_state(bert, whole, 0)

    on_ranks(2, body)


def test_weights_that_are_tied_after_set_up():
    def make():
        return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))

    def body(rank):
        (model, plain), x = pair(make, nn.Linear), torch.ones(4)
        untied = model[1].weight
        model[1].weight = model[0].weight
        with refused():
            model(x)
        model[1].weight = untied
        with strop.gathered(model):
            for each in (model, plain):
                each[1].weight = each[0].weight
        for each in (model, plain):
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_same_state(model, plain)

    on_ranks(2, body)


class Peeking(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(4, 4), nn.Linear(4, 4), use

    def forward(self, x):
        return self.use(self.second(x), self.first.weight)


@pytest.mark.parametrize("compiled", [lambda model: model, strop.compile])
def test_a_unit_that_reads_anothers_weight(compiled):
    def body(rank):
        x = torch.ones(2, 4)
        model, plain = pair(lambda: Peeking(lambda x, w: x / w.norm()), nn.Linear)
        with torch.no_grad():
            torch.testing.assert_close(compiled(model)(x), plain(x))
        for each in (model, plain):
            each(x).sum().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        assert_same_state(model, plain)
        with refused():
            compiled(pair(lambda: Peeking(functional.linear), nn.Linear)[0])(x)

    on_ranks(2, body)


def test_slices_are_read_on_purpose_by_one_rank_and_written_element_by_element():
    def body(rank):
        model, plain = pair(lambda: nn.Linear(8, 8, bias=False), None)
        p, own = model.weight, plain.weight.view(2, 1, 32)[rank]
        if rank == 1:
            assert type(p) is nn.Parameter and (p.shape, p.numel()) == ((1, 32), 32)
            for read in (torch.norm, torch.mean, torch.std, torch.max, torch.clone, torch.flatten):
                torch.testing.assert_close(read(p), read(own))
            assert float(sum(x.norm() ** 2 for x in [p.data] * 2)) == pytest.approx(
                2 * own.square().sum().item()
            )
            assert p.tolist() == own.tolist() and repr(p.data) == repr(own.data)
            assert torch.equal(p.flatten()[3:6], own[0, 3:6])
            assert torch.equal(p[p > 0], own[own > 0])
            assert (p.detach().numpy() == own.detach().numpy()).all()
            torch.save(p, file := io.BytesIO())
            assert torch.equal(torch.load(io.BytesIO(file.getvalue())), own)

        rows = [torch.empty(1, 32) for _ in range(2)]
        dist.all_gather(rows, p.detach())
        assert torch.equal(torch.cat(rows).view(8, 8), plain.weight)
        for reduce in (dist.all_reduce, lambda x: strop.Job().all_reduce(x, reduce_op="sum")):
            reduce(square := p.detach().square().sum())
            torch.testing.assert_close(
                torch.ones(2) * square, plain.weight.square().sum().expand(2)
            )

        mask, teacher = torch.eye(8), pair(lambda: nn.Linear(8, 8, bias=False), None)
        for student, average in zip((model, plain), teacher, strict=True):
            with torch.no_grad():
                weight = student.weight
                weight.add_(seeded(lambda: torch.randn_like(weight))).mul_(1 - mask)  # noqa: B023
                weight[weight.abs() < 0.3] = 0.25
                weight.data[:] = weight * 2
                average.weight[:] = mask
                average.weight.lerp_(weight, 0.1)
        assert_same_state(model, plain, 0)
        assert_same_state(*teacher)

        # These two lie differently among the ranks.
        twins, _ = pair(
            lambda: nn.ParameterList([torch.ones(2), torch.ones(4), torch.ones(2)]), None
        )
        with refused():
            twins[0].data.copy_(twins[2])

    on_ranks(2, body)


class Average:
    def __init__(self, model):
        self.values = [p.detach().clone() for p in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = copy.deepcopy(state["values"])


def test_averages_of_slices_are_saved_whole(tmp_path):
    def state_of(model):
        halves = {name: p.detach() * 0.5 for name, p in model.named_parameters()}
        return {"model": model, "halves": halves, "average": Average(model)}

    def body(rank):
        strop.save(state_of(pair()[0]), tmp_path / "a")
        state = state_of(strop.shard(seeded(seed=1)))
        strop.load(state, tmp_path / "a")
        strop.save(state, tmp_path / "b")
        with refused():
            state["model"].load_state_dict(state["halves"], strict=False)

    on_ranks(2, body)
    found, expected = state_of(seeded(seed=2)), state_of(seeded())
    strop.load(found, tmp_path / "b")
    torch.testing.assert_close(found["halves"], expected["halves"])
    torch.testing.assert_close(found["average"].values, expected["average"].values)


def test_the_guard_is_on_in_a_closure_and_after_a_step_that_fails():
    def body(rank):
        model, _ = pair()
        optimizer = torch.optim.SGD(model.parameters())
        with refused():
            optimizer.step(lambda: model.embed.weight.T)
        with refused():
            model.embed.weight.t()
        next_id_loss(model, batch(0)).backward()
        optimizer.param_groups[0]["lr"] = None
        with pytest.raises(TypeError):
            optimizer.step()
        model(batch(0))
        with refused():
            model.embed.weight.t()

    on_ranks(2, body)


def test_an_overflow_in_one_slice_skips_every_ranks_step():
    def body(rank):
        (model, plain), scaler = pair(), torch.amp.GradScaler("cpu")
        for overflows in (True, False):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer.zero_grad()
            scaler.scale(next_id_loss(model, batch(0))).backward()
            if overflows and rank == 1:
                model.blocks[1].down.bias.grad.fill_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
        next_id_loss(plain, batch(0)).backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert_same_state(model, plain)
        assert scaler.get_scale() == 2**15

    on_ranks(2, body)
