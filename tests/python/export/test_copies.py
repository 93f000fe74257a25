"""An opened file gets the copies of weights that a compiled module gets."""

from pathlib import Path

import torch
from torch import nn

import strop
from oracle import assert_same
from strop._native import native

GENERATING = Path(__file__).parents[2] / "data/generating/mixtral-int4.safetensors"


class Step(nn.Module):
    """A decoder without a cache, whose weights have an input to a row, as GPT-2's do."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(97, 1024)
        self.up, self.down = (nn.Parameter(torch.randn(1024, 1024) / 32) for _ in range(2))

    def forward(self, ids):
        return ((self.words(ids) @ self.up).tanh() @ self.down).sum((0, 1))[:97].clone()


def test_calling_and_generating_read_transposed_weights(tmp_path):
    model, ids = Step(), torch.randint(3, 97, (1, 8))
    strop.export(model, ids, tmp_path / "model", dynamic_shapes=({},))
    opened = strop.open(tmp_path / "model")
    assert_same(opened(ids), model(ids))
    report = strop.explain(opened)
    assert (report.fusions["transposed_weight"], report.weight_bytes) == (2, 8 << 20)

    rules = native.Checkpoint(GENERATING).metadata()["strop.generation"]
    step = native.Checkpoint(tmp_path / "model").metadata()["strop.program"]
    # Shared memory cannot be watched, so a copy of it could not be kept.
    for fusions in ({"transposed_weight": 2}, {}):
        generator = native.Generator(rules, step, None, {}, opened.state_dict())
        settings = generator.settings()
        settings.max_new_tokens = 1
        chosen = generator.start(None).generate(ids[0].tolist(), settings, lambda _: True)
        assert (chosen, generator.fusions()) == ([model(ids).argmax().item()], fusions)
        assert generator.holds(opened.state_dict())
        opened.share_memory()
