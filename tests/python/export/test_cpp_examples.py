"""The C++ projects in examples/, built against the installed package."""

import copy
import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import states
import strop
from generators import tiny
from nets import Net, image
from oracle import assert_same

EXAMPLES = Path(__file__).parents[3] / "examples"
WITHOUT_ORIGINALS = Path(__file__).parents[2] / "data/format-2/narrow.safetensors"


def call(*words):
    words = [str(word) for word in words]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def build(project, target, folder):
    prefix = f"-DCMAKE_PREFIX_PATH={strop.cmake_prefix_path}"
    call("cmake", "-S", EXAMPLES / project, "-B", folder, "-G", "Ninja", prefix)
    call("cmake", "--build", folder, "--target", target)
    return folder / target


def test_serving_needs_no_libtorch(tmp_path):
    serve, model = build("serve", "serve", tmp_path), states.Net().eval()
    strop.export(model, torch.randn(2, 4), tmp_path / "model")
    sums = [float(each) for each in call(serve, tmp_path / "model")]
    assert sums == pytest.approx([model(torch.ones(n, 4)).sum().item() for n in range(1, 5)], 1e-4)
    assert not any("libtorch" in word for word in call("ldd", serve))
    assert os.path.getsize(Path(strop.cmake_prefix_path, "lib/libstrop_engine.so")) < 10e6


def test_a_conversation_is_streamed_without_libtorch(tmp_path):
    generate, model = build("serve", "generate", tmp_path), tiny("gpt2")
    strop.export(model, path=tmp_path / "model", generate=True)
    first = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12)
    both = torch.cat([first, torch.tensor([[8]])], 1)
    second = model.generate(both, attention_mask=torch.ones_like(both), max_new_tokens=12)
    expected = [*first[0, 3:].tolist(), *second[0, both.shape[1] :].tolist()]
    assert list(map(int, call(generate, tmp_path / "model", "5 6 7", "8"))) == expected
    assert not any("libtorch" in word for word in call("ldd", generate))


def test_feature_ops_are_in_the_dispatcher(tmp_path):
    hashes = strop.features.sigrid_hash(torch.arange(4), 7, 1000)
    assert call(build("serve", "hash_ids", tmp_path)) == [str(each) for each in hashes.tolist()]


@pytest.mark.usefixtures("with_gradients")
def test_fine_tuning_gives_a_checkpoint_that_python_loads(tmp_path):
    model, x, classes = Net(), image(16), torch.randint(5, (16,))
    model.block.conv.bias.requires_grad_(False)  # Before a batch norm, Adam would follow rounding.
    strop.export(model, x[:2], tmp_path / "model", train=True)
    save_file({"x": x, "classes": classes}, tmp_path / "data")
    paths = [tmp_path / name for name in ("model", "data", "tuned")]
    finetune = build("train", "finetune", tmp_path)
    call(finetune, *paths, 4)
    for given in ([WITHOUT_ORIGINALS, *paths[1:]], [paths[0], WITHOUT_ORIGINALS, paths[2]]):
        done = subprocess.run([finetune, *given, "1"], capture_output=True, text=True)
        assert done.returncode == 1 and "keep_originals=False" in done.stderr

    tuned = copy.deepcopy(model)
    strop.load(tuned, tmp_path / "tuned")
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for rows in [slice(0, 8), slice(8, 16)] * 2:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), classes[rows]).backward()
        optimizer.step()
    assert_same(tuned.state_dict(), model.state_dict(), 1e-3)


def test_ranks_without_python_train_as_one_and_resume_on_any_number(tmp_path):
    shard = build("train", "shard", tmp_path)
    call(shard, tmp_path / "alone", 6, 1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        step = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_STEP_NUM_TASKS": "2"}
    step |= os.environ | {"SLURM_NODELIST": "127.0.0.1"}
    command = [shard, tmp_path / "spread", "1", "1"]
    tasks = [
        subprocess.Popen(command, env=step | {"SLURM_PROCID": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [bool(task.communicate()[0]) for task in tasks] == [True, False]  # Only rank 0 prints.
    for steps, *ranks in ((2, 2), (3, 4, 2), (4, 3), (6, 2, "replicate")):
        call(shard, tmp_path / "spread", steps, *ranks)
    assert_same(load_file(tmp_path / "spread"), load_file(tmp_path / "alone"), 1e-4)
    assert not any("python" in Path(word).name for word in call("ldd", shard))

    def block():
        return nn.ModuleDict({"up": nn.Linear(16, 64), "down": nn.Linear(64, 16)})

    model = nn.ModuleDict({"first": block(), "second": block(), "head": nn.Linear(16, 1)})
    groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    state = {"model": model, "optimizer": optimizer, "step": 0}
    optimizer.param_groups[1] |= {"name": "vectors", "betas": (0.5, 0.5)}
    strop.load(state, tmp_path / "spread")
    options = [(x["weight_decay"], x["betas"], x.get("name")) for x in optimizer.param_groups]
    assert options == [(0.1, (0.9, 0.999), None), (0, (0.9, 0.999), "vectors")]
    assert state["step"] == optimizer.state[model.head.bias]["step"] == 6
    with torch.enable_grad():
        model.head(torch.ones(16)).backward()
    optimizer.step()
    assert optimizer.state[model.head.bias]["step"] == 7

    changes = {"betas": (0.7, 0.8), "eps": 1e-3, "weight_decay": 0.25}
    optimizer.param_groups[1] |= changes
    strop.save(state, tmp_path / "back")
    call(shard, tmp_path / "back", 7, 1)
    saved = {"optimizer": None}
    strop.load(saved, tmp_path / "back")
    assert saved["optimizer"]["param_groups"][1].items() >= changes.items()
