"""`strop.export(..., keep_originals=False)`"""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import strop
from commands import command, run
from oracle import assert_same
from strop._native import native
from strop._tuning.choices import Choice, hook_for

DATA = Path(__file__).parents[2] / "data"
LAYERS = {
    "words.weight": "int8",
    "places.weight": "int8",
    "wide.weight": "bf16",
    "point.weight": "bf16",
    "line.weight": "bf16",
    "up.weight": "int4",
    "down.weight": "bf16",
    "shared.weight": "int8",
}
OMITTED = {*LAYERS, "head.weight"} - {"shared.weight"}


class Mixed(nn.Module):
    """`head` is tied to a table, and `shared` has a second reader, which needs every bit."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(1024, 32), nn.EmbeddingBag(1024, 32)
        self.wide, self.point = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
        self.line = nn.Conv1d(32, 32, 3, padding=1)
        self.up, self.down, self.shared = (nn.Linear(32, 32) for _ in range(3))
        self.head = nn.Linear(32, 1024, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids):
        image = self.words(ids).mT.unflatten(2, (6, 6))
        x = self.line(self.point(self.wide(image)).flatten(2)).mean(2) + self.places(ids)
        return self.head(self.shared(self.down(self.up(x))) + self.shared.weight.sum(0))


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Mixed().eval(), tmp_path_factory.mktemp("shipped")
    ids = torch.randint(1024, (3, 36))
    strop._private.set_call_hook(model, hook_for(model, Choice("strop-int8", LAYERS)))
    fixed = {"dynamic_shapes": ({},)}
    strop.export(model, ids, folder / "whole", **fixed)
    strop.export(model, ids, folder / "model", **fixed, keep_originals=False)
    return folder, ids


@pytest.mark.parametrize("unit", ["own", "widening", "twin"])
def test_it_gives_what_the_whole_file_does(shipped, unit, instructions):
    folder, ids = shipped
    instructions(unit)
    opened = strop.open(folder / "model")
    for each in (opened, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        assert_same(each(ids), strop.open(folder / "whole")(ids), 0)


def test_only_what_nothing_reads_is_left_out(shipped):
    folder, ids = shipped
    facts = json.loads(command("inspect", folder / "model", "--json")[0])
    sizes = {each["name"]: each["bytes"] for each in facts["tensors"]}
    assert (facts["format_version"], set(facts["omitted"])) == (2, OMITTED)
    assert sizes.keys().isdisjoint(OMITTED) and "shared.weight" in sizes
    assert sum("wide.weight" in name for name in sizes) == 1
    assert sizes["strop.narrowed.wide.weight.0"] == 32 * 32 * 9 * 2
    assert facts["bytes"] < 0.5 * (folder / "whole").stat().st_size
    command("verify", folder / "model")
    run(folder, {"ids": ids})
    assert_same(load_file(folder / "out")["output"], strop.open(folder / "model")(ids))


def test_what_needs_the_originals_says_so(shipped, tmp_path):
    folder, ids = shipped
    model, opened = Mixed(), strop.open(folder / "model")
    expected = opened(ids)
    for refused in (
        lambda: strop.load(model, folder / "model", strict=False),
        lambda: strop.load(opened, folder / "whole"),
        lambda: strop.save(opened, tmp_path / "saved"),
        lambda: strop.export(opened, tmp_path / "again"),
        lambda: opened.load_state_dict(model.state_dict(), strict=False),
        lambda: opened.up.load_state_dict(model.up.state_dict()),
        lambda: opened.state_dict(),
        lambda: opened.head.weight,
        lambda: setattr(opened.up, "weight", model.up.weight),
        lambda: torch.func.functional_call(opened, {"up.weight": model.up.weight}, ids),
        lambda: strop.export(model, ids, tmp_path / "model", train=True, keep_originals=False),
    ):
        with pytest.raises((RuntimeError, AttributeError, TypeError), match="keep_originals"):
            refused()
    assert_same(opened(ids), expected, 0)
    opened.up.bias.add_(1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"cannot return to fp32.*keep_originals"):
            opened(ids)


def test_damaged_files_are_refused(shipped, tmp_path):
    with safe_open(shipped[0] / "model", "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    metadata = native.Checkpoint(shipped[0] / "model").metadata()
    program, name = metadata["strop.program"], "strop.narrowed.up.weight.0"
    for changed_tensors, changes, reason in (
        ({}, {"strop.program": program.replace('"int4"', '"fp32"')}, "keep_originals"),
        ({}, {"strop.omitted": '["up.bias"]'}, "omitted tensors"),
        ({}, {"strop.omitted": "{"}, "omitted tensors"),
        ({name: tensors[name][:-1]}, {}, "int32"),
    ):
        given = list((tensors | changed_tensors).items())
        native.save_tensors(tmp_path / "model", given, metadata | changes, int)
        assert reason in command("verify", tmp_path / "model", status=3)[0]
        with pytest.raises(RuntimeError, match=reason):
            strop.open(tmp_path / "model")(shipped[1])


def test_a_mixture_of_experts_generates(tmp_path):
    whole, ids = strop.open(DATA / "generating/mixtral-int4.safetensors"), torch.tensor([[5, 6, 7]])
    strop.export(whole, tmp_path / "model", generate=True, keep_originals=False)
    assert any("experts" in name for name in native.Checkpoint(tmp_path / "model").omitted())
    expected = whole.generate(ids, max_new_tokens=8)
    assert_same(strop.open(tmp_path / "model").generate(ids, max_new_tokens=8), expected)
    said = command("generate", tmp_path / "model", "--ids", "5,6,7", "--max-new-tokens", "8")[0]
    assert [int(word) for word in said.split()] == expected[0, 3:].tolist()


def test_a_model_that_is_not_narrowed_loses_nothing(tmp_path):
    whole = strop.open(DATA / "format-1/text.safetensors")
    strop.export(whole, tmp_path / "model", keep_originals=False)
    assert_same(strop.open(tmp_path / "model").state_dict(), whole.state_dict(), 0)
    assert json.loads(command("inspect", tmp_path / "model", "--json")[0])["format_version"] == 1
