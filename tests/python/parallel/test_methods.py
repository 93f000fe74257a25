"""Methods other than `forward`, and calls of a model's parts."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import strop
from ranks import Block, assert_same_state, batch, on_ranks, seeded


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(17, 10, padding_idx=3), nn.Linear(10, 4)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.positions = nn.Parameter(torch.randn(8, 10))
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def _place(self, x):
        return x + self.positions[: x.shape[1]] / self.positions.shape[0]

    def encode(self, ids, scale=1.0):
        x = self._place(self.words(ids))
        for block in self.blocks:
            x = block(x)
        self.dtypes = self.head(x).dtype, (x @ x.mT).dtype
        return x.mean(1) * scale

    def forward(self, ids):
        return self.head(self.encode(ids)) * self.temperature

    def logits(self, x):
        return functional.linear(x, self.words.weight) + self.blocks[1].up.weight[:17].sum(1)

    def training_step(self, ids):
        return self.forward(ids).square().mean() + self.logits(self.encode(ids)).std()

    def by_an_alias(self, ids):
        return (self.embedding().weight[ids] * 2).sum()

    def embedding(self):
        return self.words

    def undecayed(self):
        return [self.positions]

    def describe(self):
        return self.positions.dtype, self.head.weight.numel() >= 0, self.head.bias is None

    def reset(self):
        nn.init.xavier_uniform_(self.positions)

    def fit(self, ids, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            self.head(self.words(ids)).square().mean().backward()
            optimizer.step()

    def generate(self, ids, count):
        for _ in range(count):
            ids = torch.cat([ids, self(ids[:, -4:]).argmax(1, keepdim=True)], 1)
        return ids


LOSSES = [
    lambda m, ids: m.training_step(ids),
    lambda m, ids: m.logits(m.encode(ids)).square().mean(),
    lambda m, ids: m.head(m.blocks[0].norm(m.words(ids))).square().mean(),
    lambda m, ids: checkpoint(m.head, m.encode(ids), use_reentrant=False).square().mean(),
    lambda m, ids: checkpoint(m.logits, m.encode(ids), use_reentrant=True).square().mean(),
    lambda m, ids: m(ids).square().mean(),
]


def check_steps(rank, model, plain, losses, tolerance=1e-5):
    for number, loss in enumerate(losses):
        (sum(loss(plain, batch(number, k, 2)) for k in range(2)) / 2).backward()
        loss(model, batch(number, rank, 2)).backward()
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.01).step()
            each.zero_grad()
        assert_same_state(model, plain, tolerance)


def test_methods_and_parts_train_as_one_process():
    def body(rank):
        for units in (Block, None, [nn.Linear, nn.Embedding]):
            model, plain = strop.shard(seeded(Tower), units), seeded(Tower)
            check_steps(rank, model, plain, LOSSES)
        for each in (model, plain):
            seeded(each.reset)
            each.fit(batch(0), torch.optim.SGD(each.parameters(), 0.1))
        assert_same_state(model, plain)
        assert model.undecayed()[0] is model.positions
        if rank == 0:
            assert (model.embedding(), model.describe()) == (model.words, plain.describe())

        assert type(model) is Tower and model.logits.__self__ is model
        assert inspect.signature(model.logits) == inspect.signature(plain.logits)
        with strop.gathered(model):
            for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
                assert [vars(x).keys() for x in each.modules()] == [
                    vars(x).keys() for x in plain.modules()
                ]

    on_ranks(2, body)


def test_a_compiled_model_is_captured_whole_and_its_methods_work():
    def body(rank):
        model, plain = strop.compile(strop.shard(seeded(Tower), ())), seeded(Tower)
        check_steps(rank, model, plain, LOSSES[-1:])
        report = strop.explain(model)
        assert len(report.programs) <= 2 and not report.graph_breaks, report
        check_steps(rank, model, plain, LOSSES[1:3])

    on_ranks(2, body)


def test_a_marked_method_is_one_call_of_the_root():
    def body(rank):
        for strategy in ("shard", "replicate"):
            model, plain = strop.Job(strategy, Block).setup(seeded(Tower)), seeded(Tower)
            if strategy == "shard":
                with pytest.raises(RuntimeError, match=r"strop\.gathered.*mark_forward_method"):
                    model.by_an_alias(batch(0))
            model.mark_forward_method("by_an_alias")
            model.mark_forward_method(model.encode)
            check_steps(rank, model, plain, [lambda m, ids: m.by_an_alias(ids), *LOSSES[:2]])
            for bad, error in (("forward", ValueError), ("words", AttributeError), (3, TypeError)):
                with pytest.raises(error):
                    model.mark_forward_method(bad)

    on_ranks(2, body)


def test_methods_run_in_the_jobs_precision():
    def body(rank):
        for strategy in ("shard", "replicate"):
            model = strop.Job(strategy, Block, "bf16-mixed").setup(seeded(Tower))
            plain = seeded(Tower)
            assert model.logits(model.encode(batch(0))).dtype == torch.float32
            assert model.dtypes == (torch.bfloat16, torch.bfloat16)
            check_steps(rank, model, plain, LOSSES, 3e-3)
            for each in (model, plain):
                each.fit(batch(0), torch.optim.SGD(each.parameters(), 0.1))
            assert_same_state(model, plain, 5e-3)
        model = strop.shard(seeded(Tower), Block, compute_dtype=torch.bfloat16)
        check_steps(rank, model, seeded(Tower), LOSSES, 3e-3)

    on_ranks(2, body)


def test_ranks_generate_for_different_lengths():
    def gpt2():
        sizes = {"vocab_size": 17, "n_positions": 12, "n_embd": 16, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)
        return transformers.GPT2LMHeadModel(config).eval()

    def adapted():
        options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
        return peft.get_peft_model(gpt2(), peft.LoraConfig("CAUSAL_LM", r=2, **options)).eval()

    def body(rank):
        ids = batch(0, rank, 2)[:, : 5 - 3 * rank]
        for make in (gpt2, adapted):
            model = strop.shard(seeded(make), type(gpt2().transformer.h[0]))
            found, expected = (
                x.generate(input_ids=ids, max_length=12) for x in (model, seeded(make))
            )
            assert torch.equal(found, expected)
            dist.barrier()
        model, plain = strop.shard(seeded(Tower), Block), seeded(Tower)
        assert torch.equal(model.generate(ids, 3 * rank), plain.generate(ids, 3 * rank))
        check_steps(rank, model, plain, LOSSES[-1:])

    on_ranks(2, body)
