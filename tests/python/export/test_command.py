"""The `strop` command, and the C++ package as it is installed."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import strop
from bench.workloads import INFERENCE
from commands import COMMAND, command, run
from oracle import Function, assert_same
from states import Tied

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("name", "other"),
    [
        (
            "ranker-b1",
            lambda: {"dense": torch.rand(7, 13), "ids": torch.randint(2**40, (7, 26, 3))},
        ),
        (
            "minilm-1x16",
            lambda: {"ids": torch.randint(999, (3, 1)), "mask": torch.ones(3, 1).long()},
        ),
        ("resnet18-b1", lambda: {"images": torch.randn(2, 3, 65, 96)}),
    ],
)
def test_the_reference_models_run_without_libtorch(tmp_path, name, other):
    model, example = INFERENCE[name].build()
    strop.export(model, example, tmp_path / "model")
    inputs = other()
    for given in (inputs, dict(zip(inputs, example, strict=True))):
        _, libraries = run(tmp_path, given)
        assert (
            "libc.so" in libraries and "libtorch" not in libraries and "libpython" not in libraries
        )
        assert_same(load_file(tmp_path / "out"), {"output": model(**given)}, 1e-4)


def test_libtorch_is_loaded_for_a_file_that_needs_it(tmp_path):
    model, x = Function(lambda x: x.cummax(0)), torch.randn(9)
    with pytest.warns(match="libtorch"):
        strop.export(model, x, tmp_path / "model")
    assert "libtorch_cpu" in run(tmp_path, {"args_0": x})[1]
    results = load_file(tmp_path / "out")
    assert_same([results["values"], results["indices"]], list(x.cummax(0)))
    assert "aten.cummax.default x1" in command("inspect", tmp_path / "model")[0]


def test_each_command_and_exit_code(tmp_path):
    path = tmp_path / "model"
    strop.export(Tied().eval(), torch.ones(2, 3).long(), path)
    assert "tied to embed.weight" in command("inspect", path)[0]
    facts = json.loads(command("inspect", path, "--json", "--program")[0])
    assert facts["tensors"][0] == {"name": "low", "dtype": "float32", "sizes": [9], "bytes": 36}
    assert facts["program"]["inputs"] == {"ids": {"dtype": "int64", "sizes": [None, None]}}
    assert "gather(" in facts["program"]["programs"][0]["text"]
    timing = command("bench", path, "--seconds", "0", "--callers", "2", "--threads", "2", "--json")
    assert json.loads(timing[0])["calls"] == 2
    assert command("verify", path)[0].startswith("OK")
    assert "Exit codes" in command("--help")[0]
    assert "'ids' is missing" in run(tmp_path, {"x": torch.ones(1)}, status=1)[0]
    assert "embed: gather: index 9" in run(tmp_path, {"ids": torch.tensor([[9]])}, status=1)[0]
    command("run", path, status=2)
    run(tmp_path, {"ids": torch.tensor([[1]])})
    command("run", path, "-i", tmp_path / "in", "-o", tmp_path / "no" / "out", status=5)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "damaged" in command("verify", path, status=3)[0]
    assert "damaged" in command("bench", path, status=3)[0]


def test_an_answer_that_cannot_be_written_and_a_lack_of_memory_have_their_codes(tmp_path):
    strop.export(Function(lambda x: x[:, None] * x), torch.ones(3), tmp_path / "model")
    with open("/dev/full", "w") as full:
        done = subprocess.run([COMMAND, "inspect", tmp_path / "model"], stdout=full)
    assert done.returncode == 5
    assert "out of memory" in run(tmp_path, {"args_0": torch.ones(2**20)}, status=6)[0]


def test_a_folder_or_an_index_can_be_examined(tmp_path):
    places = {key: f"model-{key}-of-2.safetensors" for key in "12"}
    for key, name in places.items():
        save_file({key: torch.ones(2)}, tmp_path / name)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    for path in (tmp_path, index):
        assert json.loads(command("inspect", path, "--json")[0])["files"] == list(places.values())
        assert command("verify", path)[0].startswith("OK: 2 tensors in 2 shards")
    index.write_text(json.dumps({"weight_map": places | {"3": places["1"]}}))
    assert "lists '3'" in command("verify", tmp_path, status=3)[0]
    index.write_text(json.dumps({"weight_map": {"1": "../other"}}))
    assert "not an index" in command("verify", tmp_path, status=3)[0]


def test_names_cannot_steer_a_terminal(tmp_path):
    save_file({"a\x1b[2J": torch.ones(1)}, tmp_path / "file")
    assert "a?[2J" in command("inspect", tmp_path / "file")[0]


@pytest.mark.parametrize("name", ["images", "text", "ranking", "narrow", "training"])
def test_files_of_format_one_still_open(name):
    path = ROOT / "tests/data/format-1" / name
    results = strop.open(f"{path}.safetensors")(**load_file(f"{path}.input.safetensors"))
    expected = load_file(f"{path}.output.safetensors")
    assert_same(results, {key: expected[key] for key in results})


@torch.enable_grad()
def test_a_training_file_of_format_one_still_trains():
    path = ROOT / "tests/data/format-1/training"
    model = strop.open(f"{path}.safetensors").train()
    model(**load_file(f"{path}.input.safetensors"))["scores"].square().sum().backward()
    found = {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())
    expected = load_file(f"{path}.step.safetensors")
    assert_same({key: found[key] for key in expected}, expected, 1e-4, least=0.1)
