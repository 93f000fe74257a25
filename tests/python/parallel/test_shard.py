"""`strop.shard` without a job, against one plain process that sees the whole batch."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import strop
from ranks import Block, Tied, adamw, assert_same_state, batch, next_id_loss, on_ranks, seeded


def check_training(rank, size, make, loss=next_id_loss, tolerance=1e-5, optimizer=adamw, **options):
    """The oracle takes the mean of the ranks' losses."""
    plain, model = seeded(make), seeded(make, seed=rank)
    optimizers = optimizer(plain), optimizer(model)
    parameters = list(model.parameters())
    assert strop.shard(model, **options) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    for step in range(3):
        (sum(loss(plain, batch(step, k, size)) for k in range(size)) / size).backward()
        loss(model, batch(step, rank, size)).backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert_same_state(model, plain, tolerance)
    return model, plain


@pytest.mark.parametrize("size", [2, 3])
def test_every_way_to_choose_units_trains_as_one_process(size):
    def body(rank):
        for i, units in enumerate((None, Block, [Block, nn.Linear, nn.Embedding], 400)):
            keep = (i + size) % 2 == 0
            model, plain = check_training(rank, size, Tied, units=units, keep_gathered=keep)
        counts = torch.tensor([p.numel() for p in model.parameters()])
        dist.all_reduce(counts)
        assert counts.tolist() == [p.numel() for p in plain.parameters()]

    on_ranks(size, body)


class Checkpointed(Tied):
    def __init__(self, reentrant, span):
        super().__init__(4)
        self.reentrant, self.span = reentrant, span

    def forward(self, ids):
        x = self.embed(ids)
        for i in range(0, 4, self.span):
            part = nn.Sequential(*self.blocks[i : i + self.span])
            x = checkpoint(part, x, use_reentrant=self.reentrant)
        return self.head(x)


class Moody(Block):
    """Ranks take different branches, and a loss leaves by a side door, after the result."""

    def forward(self, x):
        y = x if x.sum() > 0 else super().forward(x)
        self.extra = self.up(y).square().mean()
        return y


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 10))

    def forward(self, length):
        return self.table[:length]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(17, 10, sparse=True), Positions()
        self.blocks, self.twice = nn.Sequential(Moody(), Moody()), Block()
        self.rnn, self.head = nn.GRU(10, 10, batch_first=True), nn.Linear(10, 17)
        self.attention = nn.TransformerEncoderLayer(10, 2, 12, 0.0, batch_first=True)

    def forward(self, ids):
        x = self.blocks(self.positions(ids.shape[1]) + self.embed(ids))
        x = self.attention(self.rnn(self.twice(self.twice(x)))[0])
        return self.head(x).relu_()


def test_unusual_graphs():
    def extras(model, ids):
        return next_id_loss(model, ids) + sum(block.extra for block in model.blocks)

    def two_calls(model, ids):
        first = next_id_loss(model, ids)
        with torch.no_grad():
            model(ids)
        model(ids)  # Its graph is dropped.
        return first + next_id_loss(model, ids.flip(1))

    def penalised(model, ids):
        x = (ids[:, :, None] + torch.arange(10.0)).sin().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    def with_decay(model, ids):
        return next_id_loss(model, ids) + model.head.weight.square().sum()

    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.01)

    def body(rank):
        for reentrant in (False, True):
            for span in (1, 2):
                check_training(rank, 2, lambda: Checkpointed(reentrant, span), units=Block)  # noqa: B023
        check_training(rank, 2, Odd, extras, optimizer=sgd, units=[Block, Positions, nn.GRU])
        check_training(rank, 2, Tied, two_calls, units=Block)
        check_training(rank, 2, lambda: nn.Sequential(Block(), Block()), penalised, units=Block)
        check_training(rank, 2, Tied, with_decay, units=Block)

    on_ranks(2, body)


def test_a_backward_that_fails_or_goes_unseen_does_no_harm():
    def body(rank):
        model = strop.shard(seeded(), Block)
        shapes = [p.shape for p in model.parameters()]
        hook = model.blocks[1].up.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            next_id_loss(model, batch(0)).backward()
        with pytest.raises(IndexError):
            model(torch.tensor([[99]]))
        assert [p.shape for p in model.parameters()] == shapes
        hook.remove()
        model.zero_grad()
        fired, plain = [], seeded()
        model.scale.register_post_accumulate_grad_hook(lambda p: fired.append(p.grad.shape))
        loss = next_id_loss(model, batch(0))
        loss.backward(retain_graph=True)
        loss.backward()
        (2 * next_id_loss(plain, batch(0))).backward()
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 1, 3) for each in (model, plain)]
        torch.testing.assert_close(*norms)
        assert fired == [model.scale.shape] * 2

        odd = strop.shard(seeded(Odd), Block)
        odd(batch(0))
        with pytest.raises(RuntimeError, match="is at version"):
            odd.blocks[0].extra.backward()
        odd.zero_grad()
        plain = seeded(Odd)
        for each in (odd, plain):
            strop.Job().backward(each(batch(0)).sum() * 0 + each.blocks[0].extra)
            each(batch(0))
            strop.Job().backward(each.blocks[0].extra)
        norms = [nn.utils.clip_grad_norm_(each.blocks.parameters(), 1) for each in (odd, plain)]
        torch.testing.assert_close(*norms)

    on_ranks(2, body)


def gpt2():
    sizes = {"vocab_size": 17, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    rest = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id"], 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rest, eos_token_id=None))


def test_a_hugging_face_model_with_lora_and_checkpointing(tmp_path):
    block = type(gpt2().transformer.h[0])

    def adapted():
        model = gpt2()
        model.gradient_checkpointing_enable()
        options = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(model, options)

    def loss(model, ids):
        return model(input_ids=ids, labels=ids).loss

    def body(rank):
        check_training(rank, 2, adapted, loss, units=block)
        model, plain = check_training(rank, 2, gpt2, loss, units=[block, nn.Embedding])
        with strop.gathered(model):
            if rank == 0:
                answers = [each.generate(batch(0), max_new_tokens=4) for each in (model, plain)]
                assert torch.equal(*answers)
                model.save_pretrained(tmp_path)
        with torch.device("meta"):
            empty = gpt2()
        strop.shard(empty, transformers.pytorch_utils.Conv1D)
        spread = empty.state_dict()["transformer.h.1.mlp.c_proj.weight"].std()
        assert spread == pytest.approx(0.02 / 2, rel=0.2)  # Its parent scales it by depth.
        strop.load(empty, tmp_path)
        assert_same_state(empty, plain)

    on_ranks(2, body)


def test_bf16_for_compute_and_traffic():
    def make():
        return nn.Sequential(Block(), nn.BatchNorm1d(4), Block())

    def body(rank):
        model, plain = strop.shard(seeded(make), Block, compute_dtype=torch.bfloat16), seeded(make)
        seen, x = [], torch.randn(6, 4, 10)
        model[2].up.register_forward_hook(lambda m, _, y: seen.append((m.weight.dtype, y.dtype)))
        result = model(x)
        assert seen == [(torch.bfloat16, torch.bfloat16)]
        torch.testing.assert_close(result, plain(x), atol=0.06, rtol=0.02)
        for each in (model, plain):
            each(x).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=1).step()
        assert_same_state(model, plain, 0.01)

    on_ranks(2, body)
    on_ranks(1, body)


def test_parameter_names():
    model = Tied(2)
    model.blocks[1].twin = model.blocks[1].norm
    model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
    strop.shard(model, [Block, model.blocks[0].down])
    assert strop.parameter_names(model) == [
        ("unused", "unused", ""),
        ("scale", "scale", ""),
        ("shift", "shift", ""),
        ("embed.weight", "weight", "embed"),
        ("blocks.0.up.weight", "weight", "blocks.0.up"),
        ("blocks.1.up.weight", "weight", "blocks.1.up"),
        ("head.weight", "weight", "head"),
    ]
    assert [fqn for fqn, _, _ in strop.parameter_names(model.blocks[0])] == [
        "blocks.0.norm.weight",
        "blocks.0.norm.bias",
        "blocks.0.up.bias",
    ]
    assert strop.parameter_names(model.blocks[0].down)[0] == ("blocks.0.down.weight", "weight", "")
    assert strop.parameter_names(model.blocks[1])[-3:] == [
        ("blocks.1.down.bias", "bias", "down"),
        ("blocks.1.twin.weight", "weight", "twin"),
        ("blocks.1.twin.bias", "bias", "twin"),
    ]
    with pytest.raises(ValueError, match="not a unit"):
        strop.parameter_names(model.head)


def test_default_units_are_the_layers_of_a_stack():
    def layers(count):
        return nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(count)))

    model = nn.Sequential(nn.Linear(4, 512), layers(3), nn.TransformerEncoderLayer(512, 2, 8))
    strop.shard(model)
    assert [fqn for fqn, _, _ in strop.parameter_names(model)] == ["0.weight", "0.bias"]
    assert len(strop.parameter_names(model[1][2][0])) == 2
    assert len(strop.parameter_names(model[2])) == 12


@pytest.mark.parametrize(
    ("units", "error", "message"),
    [
        (nn.Conv2d, ValueError, "no such Conv2d"),
        ([Block()], ValueError, "no such Block"),
        (nn.ModuleList, ValueError, "never called"),
        ("blocks", TypeError, "units must be"),
        (0, ValueError, "at least one"),
    ],
)
def test_bad_units_are_refused(units, error, message):
    model = Tied()
    with pytest.raises(error, match=message):
        strop.shard(model, units)
    strop.shard(model, model.blocks)
    with pytest.raises(ValueError, match="already"):
        strop.shard(model)


def test_a_model_on_meta_gets_its_values_a_unit_at_a_time(tmp_path):
    def make():
        layers = (nn.TransformerEncoderLayer(10, 2, 12, batch_first=True) for _ in range(3))
        return nn.Sequential(nn.Embedding(17, 10), *layers, nn.BatchNorm1d(5), nn.Linear(10, 17))

    def body(rank):
        with torch.device("meta"):
            model, watched, bare = make(), make(), Tied()
        optimizer = adamw(model)
        torch.manual_seed(0)
        assert_same_state(strop.shard(model, nn.TransformerEncoderLayer), seeded(make), 0)
        model(batch(0)).square().sum().backward()
        optimizer.step()
        assert len(optimizer.state) == len(list(model.parameters()))

        held = []

        def init(module):
            held.append(sum(not p.is_meta for p in watched.parameters()))
            for tensor in module.parameters(recurse=False):
                tensor.fill_(2)
            for tensor in module.buffers(recurse=False):
                tensor.fill_(1)

        strop.shard(watched, nn.TransformerEncoderLayer, init=init)
        assert max(held) == 12
        assert all((p == 2).all() for p in watched.parameters())

        strop.shard(bare, Block)
        with pytest.raises(RuntimeError, match="neither initialised nor loaded: unused, scale"):
            bare(batch(0))
        if rank == 0:
            torch.save(seeded().state_dict(), tmp_path / "plain.pt")
        strop.load(bare, tmp_path / "plain.pt")
        torch.testing.assert_close(bare(batch(0)), seeded()(batch(0)))

    on_ranks(2, body)


def test_whole_parameters_for_surgery_and_copies():
    def body(rank):
        model, plain = strop.shard(seeded(), Block), seeded()
        state = model.state_dict()
        assert state["head.weight"] is state["embed.weight"]
        assert_same_state(model.blocks[1].up, plain.blocks[1].up, 0)
        for make_copy in (copy.deepcopy, pickle.dumps):
            with pytest.raises(RuntimeError, match="only a slice"):
                make_copy(model)
        with strop.gathered(model):
            copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
            with pytest.raises(RuntimeError, match="cannot train"):
                model(batch(0)).sum().backward()
        for each in copies:
            assert vars(each).keys() == vars(plain).keys()
            assert torch.equal(each(batch(0)), plain(batch(0)))

        with strop.gathered(model.blocks[1]), torch.no_grad():
            assert model.head.weight.shape != plain.head.weight.shape
            if rank == 0:
                model.blocks[1].down.weight[:, 3] = 7
        with pytest.raises(KeyError), strop.gathered(model):
            model.embed.weight.data.zero_()
            raise KeyError
        plain.blocks[1].down.weight.data[:, 3] = 7
        assert_same_state(model, plain, 0)

        plain = seeded(seed=5)
        model.load_state_dict(plain.state_dict(), assign=True)
        for p, q in zip(model.parameters(), plain.parameters(), strict=True):
            p.data, q.data = p.data * 2, q.data * 2
        assert torch.equal(model(batch(0)), plain(batch(0)))

        with strop.gathered(model):
            model.head, plain.head = (seeded(lambda: nn.Linear(10, 30)) for _ in range(2))
        assert model.head.weight.numel() < 300
        assert torch.equal(model(batch(0)), plain(batch(0)))
        model.head = nn.Linear(10, 3)
        with pytest.raises(RuntimeError, match=r"'head\.weight' was added or replaced"):
            model(batch(0))
        with pytest.raises(RuntimeError, match="cast and move a model before"), torch.no_grad():
            model.half()(batch(0))

    on_ranks(3, body)


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.01, trusts=False):
        super().__init__(parameters, {"lr": lr, "trusts": trusts})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p -= group["lr"] * p.grad.tanh() * (p.norm() if group["trusts"] else 1)


def test_optimizers_work_or_are_refused_by_name():
    def stepped(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0, eps=1e-3, fused=True)
        for p in model.parameters():
            p.grad = torch.ones_like(p)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.01
        return optimizer

    def body(rank):
        for kind in (torch.optim.Adagrad, torch.optim.NAdam, torch.optim.RMSprop):
            make = lambda model: kind(model.parameters(), eps=1e-2)  # noqa: B023, E731
            check_training(rank, 2, Tied, optimizer=make, units=Block)
        check_training(rank, 2, Tied, optimizer=stepped, units=Block)
        check_training(rank, 2, Tied, optimizer=lambda m: Signs(m.parameters()), units=Block)
        model = strop.shard(seeded(), Block)
        next_id_loss(model, batch(0)).backward()
        matrices = [p for p in model.parameters() if p.ndim == 2]
        for optimizer in (
            torch.optim.Adafactor(matrices),
            torch.optim.SparseAdam(matrices),
            Signs(matrices, trusts=True),
        ):
            with pytest.raises(TypeError, match=f"{type(optimizer).__name__} needs"):
                optimizer.step()
        assert_same_state(model, seeded(), 0)

    on_ranks(2, body)


class Clamping(Tied):
    """It writes to a unit's slices just before the unit's call, when they are on their way."""

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            block.down.weight.data.clamp_(-0.1, 0.1)
            x = block(x)
        return self.head(x)


def test_a_write_to_a_prefetched_unit_counts():
    on_ranks(2, lambda rank: check_training(rank, 2, Clamping, units=Block) and None)


def test_a_write_in_bf16_leaves_the_other_elements_their_precision():
    class Zeroing(nn.Linear):
        def forward(self, x):
            self.weight.data[0] = 0
            return super().forward(x.to(self.weight.dtype))

    def body(rank):
        model, plain = (seeded(lambda: Zeroing(4, 4)) for _ in range(2))
        for each in (plain, strop.shard(model, compute_dtype=torch.bfloat16)):
            each(torch.ones(4))
        assert_same_state(model, plain, 0)

    on_ranks(2, body)


def test_clipping_gradients_that_are_held_back_is_refused():
    def body(rank):
        job = strop.Job("shard")
        model = job.setup(nn.Linear(4, 4, bias=False))
        for change in (torch.Tensor.zero_, lambda grad: grad.clamp_(-1, 1).mul_(0.5)):
            with job.no_backward_sync(model):
                job.backward(model(torch.ones(4)).sum())
            change(model.weight.grad)
        with pytest.raises(RuntimeError, match="clip or scale it after the last backward"):
            job.backward(model(torch.ones(4)).sum())

    on_ranks(2, body)


def test_empty_init_keeps_given_weights():
    table = torch.randn(5, 3)
    with strop.Job("shard").init_module(empty_init=True):
        given, own = nn.Embedding.from_pretrained(table, freeze=False), nn.Linear(3, 3)
        own.weight = nn.Parameter(torch.eye(3))
    assert torch.equal(given.weight, table) and torch.equal(own.weight, torch.eye(3))
    assert own.bias.is_meta


def test_a_sharded_model_is_exported_and_tuned(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))

    def body(rank):
        model, x = strop.shard(seeded(make), nn.Linear), torch.ones(3, 4)
        strop.export(model, x, tmp_path / "a", dynamic_shapes=(None,))
        assert strop.tune(model, [x, -x], backends="strop").choices == {"": "strop"}
        for each in (strop.open(tmp_path / "a"), model):
            torch.testing.assert_close(each(x), seeded(make)(x))
        with pytest.raises(ValueError, match="cannot run a sharded model"):
            strop.tune(model, [x], backends="strop-int8")

    on_ranks(2, body)


def test_an_initialiser_may_take_no_module():
    class Ones(nn.Sequential):
        def _init_weights(self):
            nn.init.ones_(self[0].weight)

    model = strop.shard(Ones(nn.Linear(2, 2, device="meta")))
    assert model[0].weight.tolist() == [[1, 1], [1, 1]]
