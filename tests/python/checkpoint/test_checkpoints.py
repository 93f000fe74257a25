"""`strop.save` and `strop.load` on Strop's own files."""

import copy
import itertools
import os
import signal
import subprocess
import sys
import time
import types
from collections import Counter, OrderedDict
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import strop
from oracle import check_call
from states import Net, Tied, assert_equal_states, refused


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(scope="module")
def process_group():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Logged(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body


strop.register_wrapper(Logged, "body")
WRAPPERS = {
    "torch.compile": lambda m: torch.compile(m, backend="eager"),
    "ddp": nn.parallel.DistributedDataParallel,
    "data_parallel": nn.DataParallel,
    "fabric": lambda m: lightning.Fabric(accelerator="cpu", devices=1).setup_module(m),
    "checkpointing": checkpoint_wrapper,
    "registered": Logged,
    "strop": strop.compile,
}


@pytest.mark.parametrize(("inner", "outer"), list(itertools.permutations(WRAPPERS, 2)))
def test_every_pair_of_wrappers_at_two_depths(process_group, path, inner, outer):
    def wrapped():
        plain = Net()
        reference = plain.state_dict()
        plain.inner.linear1 = WRAPPERS[outer](WRAPPERS[inner](plain.inner.linear1))
        return plain, reference, WRAPPERS[outer](WRAPPERS[inner](plain))

    plain, expected, model = wrapped()
    tree = repr(model)
    assert strop.unwrap(model) is plain
    strop.save(model, path)
    assert load_file(path).keys() == expected.keys()
    _, loaded, other = wrapped()
    assert strop.load(other, path) == ([], [])
    assert_equal_states(loaded, expected)
    assert repr(model) == repr(other) == tree


@pytest.mark.usefixtures("on_device")
def test_a_compiled_child_two_levels_down_uses_what_its_parent_loads(path):
    source, model = (nn.Sequential(nn.Sequential(nn.Conv2d(2, 2, 3))) for _ in range(2))
    x = torch.randn(1, 2, 5, 5)
    check_call(strop.compile(model[0][0]), x)
    strop.save(source, path)
    strop.load(model, path)
    torch.testing.assert_close(check_call(model, x), source(x))


def devices(model):
    return {key for key, x in model.state_dict().items() if x.is_meta}


@pytest.mark.parametrize("compile_", [strop.compile, torch.compile])
def test_two_children_of_one_name_go_to_different_devices(path, compile_, device):
    source, model = Net(), Net()
    strop.save(source, path)
    kept = model.linear1
    model.linear1, model.inner.linear1 = compile_(model.linear1), compile_(model.inner.linear1)
    strop.load(model, path, device_map={"inner.linear1": "meta", "linear1": device})
    assert {key.split(".")[0] for key in devices(model)} == {"inner"}
    assert torch.equal(kept.weight, source.linear1.weight.to(device))


def test_a_device_map_matches_whole_segments_and_reads_nothing_for_meta(path, device):
    def layers():
        return nn.ModuleDict({name: nn.Linear(4, 4) for name in ("layer1", "layer10")})

    source, model = layers(), layers()
    strop.save(source, path)
    data = path.read_bytes()
    path.write_bytes(data.replace(source.layer1.weight.numpy().tobytes(), bytes(64)))
    refused(model, path, "damaged: 'layer1.weight'")
    refused(model, path, "nothing at 'layer01'.*'layer1'", device_map={"layer01": "cpu"})
    refused(model, path, "cannot go to 'disk'", device_map={"": "disk"})
    strop.load(model, path, device_map={"layer1": "meta", "layer1.bias": str(device)})
    assert devices(model) == {"layer1.weight"}
    assert torch.equal(model.layer1.bias, source.layer1.bias.to(device))
    assert torch.equal(model.layer10.weight, source.layer10.weight)


def onto(device):
    """With no device map, what is on meta goes to the CPU."""
    return None if device.type == "cpu" else device


def test_ties_are_stored_once_and_come_back_on_meta(path, device):
    source = Tied().to(device)
    strop.save(source, path)
    assert set(load_file(path)) == {"embed.weight", "low", "high"}
    for tie in (True, False):
        with torch.device("meta"):
            model = Tied(tie)
        weight = model.embed.weight
        strop.load(model, path, device_map=onto(device))
        assert model.head.weight is model.embed.weight is weight
        assert weight.requires_grad
        assert_equal_states(model, source)
    refused(Tied(), path, "are tied", device_map={"head": "meta"})
    strop.save(Tied(tie=False), path)
    refused(Tied(), path, "tied in the model, but differ")


def test_a_compiled_model_follows_its_device_map_there_and_back(path, device):
    source, model, x = Net().eval(), strop.compile(Net().eval()), torch.randn(3, 4)
    weight = model.linear1.weight
    strop.save(source, path)
    refused(model, path, "cannot go to 'cuda:99'", device_map={"": device, "inner": "cuda:99"})
    strop.load(model, path, device_map={"": "cpu", "inner": device})
    assert {key for key, each in model.state_dict().items() if each.device == device} >= {
        f"inner.{key}" for key in model.inner.state_dict()
    }
    assert model.linear1.weight.is_cpu
    for place in (device, "cpu"):
        strop.load(model, path, device_map=place)
        assert model.linear1.weight is weight
        torch.testing.assert_close(check_call(model, x.to(place)), source(x).to(place))


def test_what_a_file_lacks_stays_on_meta(path):
    strop.save(nn.Linear(2, 2, bias=False), path)
    model = nn.Linear(2, 2, device="meta")
    with pytest.raises(strop.LoadError, match="missing keys: bias"):
        strop.load(model, path)
    assert devices(model) == {"weight", "bias"}
    with pytest.warns(match="stay on meta: bias"):
        assert strop.load(model, path, strict=False).missing_keys == ["bias"]
    assert devices(model) == {"bias"}


def training(reverse=False, device="cpu"):
    model = Net().to(device)
    optimizer = torch.optim.AdamW(list(model.parameters())[:: -1 if reverse else 1])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "rng": torch.Generator(device),
    }


@torch.enable_grad()
def step(state):
    state["optimizer"].zero_grad()
    x = torch.randn(5, 4, generator=state["rng"], device=state["rng"].device)
    state["model"](x).square().sum().backward()
    state["optimizer"].step()
    state["scheduler"].step()


def test_training_resumes_with_parameters_in_another_order(path, device):
    state, resumed = training(device=device), training(reverse=True, device=device)
    step(state)
    strop.save(state, path)
    assert "optimizer.state.model.linear1.weight.exp_avg" in load_file(path)
    strop.load(resumed, path)
    for each in [state, resumed] * 3:
        step(each)
    assert_equal_states(resumed["model"], state["model"])
    served = Net()
    strop.load(served, path)
    assert torch.equal(served.linear1.weight, load_file(path)["model.linear1.weight"])


def test_plain_values_come_back_as_they_were(path):
    values = {
        "step": 2**70,
        "best": -float("inf"),
        "notes": {"a.b": [None, True, "é\0"], 3: (0.1, b"\xff", {1, 2})},
        "more": [
            torch.Size([2]),
            torch.bfloat16,
            torch.device("cpu"),
            Path("a"),
            Counter("aab"),
            1j,
        ],
    }
    strop.save(values | {"array": np.arange(3), "tensor": torch.ones(2)}, path)
    loaded = dict.fromkeys([*values, "array", "tensor"])
    strop.load(loaded, path)
    assert (loaded.pop("array").tolist(), loaded.pop("tensor").tolist()) == ([0, 1, 2], [1, 1])
    assert repr(loaded) == repr(values)
    with pytest.raises(TypeError, match=r"'a\.0' is a function"):
        strop.save({"a": [lambda: 0]}, path)
    refused({"epoch": 0}, path, "missing keys: epoch")


def test_a_pipeline_object(path):
    source, target = (
        types.SimpleNamespace(a=Net(), b=torch.compile(Net()), name="x") for _ in "ab"
    )
    strop.save(source, path)
    strop.load(target, path, device_map={"a": "meta"})
    assert target.a.linear1.weight.is_meta
    assert_equal_states(target.b, source.b)
    refused(Net(), path, r"ambiguous which of \['a', 'b'\]")


class Particular(nn.Linear):
    """Saves its weight doubled and under another name, and has extra state."""

    def __init__(self, note):
        super().__init__(2, 2)
        self.note, self.events = note, []
        self.register_state_dict_post_hook(Particular._saving)
        self.register_load_state_dict_pre_hook(Particular._loading)
        self.register_load_state_dict_post_hook(lambda m, _: m.events.append(m.weight.sum().item()))

    def _saving(self, state, prefix, _):
        state[f"{prefix}twice"] = state.pop(f"{prefix}weight") * 2

    def _loading(self, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}twice") / 2

    def get_extra_state(self):
        return {"note": self.note, "mask": torch.ones(2)}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_hooks_and_extra_state_are_honoured_and_undone(path):
    source = nn.Sequential(torch.compile(Particular("new")), nn.Linear(2, 3))
    strop.save(source, path)
    misfit = nn.Sequential(Particular("old"), nn.Linear(2, 4))
    refused(misfit, path, r"'1.weight' has the shape \[3, 2\], expected \[4, 2\]")
    assert (misfit[0].note, misfit[0].events) == ("old", [])
    model = nn.Sequential(Particular("old"), nn.Linear(2, 3))
    strop.load(model, path)
    assert (model[0].note, model[0].events) == ("new", [source[0].weight.sum().item()])


def test_a_refusal_names_the_keys_and_changes_nothing(path):
    state = training()
    step(state)
    strop.save(state, path)
    other = training()
    other["model"].extra, other["model"].module = nn.Linear(1, 1), None
    refused(other, path, "missing keys: model.extra.weight.*unexpected keys: model.module.weight")
    other = training()
    other["optimizer"] = torch.optim.AdamW(other["model"].linear1.parameters())
    refused(other, path, "'optimizer' does not suit.*inner")
    assert other["scheduler"].last_epoch == 0


def test_every_flipped_bit_is_caught(path):
    model = nn.Linear(2, 1)
    strop.save(model, path)
    data = path.read_bytes()
    for bit in range(8 * len(data)):
        damaged = bytearray(data)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(strop.LoadError):
            strop.load(model, path)
    for length in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:length])
        refused(model, path, "empty|not a safetensors|truncated")


@pytest.mark.usefixtures("on_device")
def test_any_layout_and_dtype_is_converted_in_pieces(path):
    source = nn.ParameterList(
        [torch.randn(1500, 1100).T, torch.randn(3).expand(2, 3), torch.empty(0, 2)]
    )
    target = nn.ParameterList(
        [torch.empty(1500, 1100).double().T, torch.empty(2, 3), torch.empty(0, 2)]
    )
    strop.save(source, path)
    strop.load(target, path)
    assert_equal_states(target.float(), source)


def test_what_cannot_be_saved_leaves_the_old_file(path):
    strop.save(nn.Linear(1, 1), path)
    path.chmod(0o640)
    old = path.read_bytes()
    for bad in (torch.empty(1, device="meta"), torch.eye(2).to_sparse(), torch.ones(1).cdouble()):
        with pytest.raises(ValueError, match="'x' cannot be saved"):
            strop.save({"x": bad}, path)
    assert path.read_bytes() == old
    with pytest.raises(FileNotFoundError):
        strop.save(Net(), path.with_name("no") / "x")
    path.with_name("latest").symlink_to(path)
    strop.save(Net(), path.with_name("latest"))
    assert (path.stat().st_mode & 0o777, path.read_bytes() == old) == (0o640, False)


def test_transforms_take_tables_of_any_size(path):
    def fitted(count):
        pipeline = {"id": {"input": "x", "steps": [{"op": "map_id"}]}}
        return strop.features.Transforms(pipeline).fit({"x": torch.arange(count)})

    strop.save(fitted(9), path)
    model = fitted(2)
    refused({"model": model, "other": 0}, path, "missing keys: other")
    strop.load(model, path)
    assert_equal_states(model, fitted(9))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_big_transfers_show_progress_on_a_terminal(path, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("strop._common.progress._BIG", 1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    strop.save(Net(), path)
    strop.load(Net(), path)
    shown = capsys.readouterr().err
    assert [title in shown for title in ("Saving", "Checking", "Loading")] == [is_terminal] * 3


SAVER = """
import itertools, os, resource, signal, sys, torch, strop
path = sys.argv[1]
state = {"a": torch.zeros(3_000_000), "b": torch.zeros(3_000_000)}
strop.save(state, path)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
while line := sys.stdin.readline():
    if child := os.fork():
        os.waitpid(child, 0)
        print("gone", flush=True)
        continue
    torch.set_num_threads(1)
    if line == "full\\n":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    print(os.getpid(), flush=True)
    try:
        for count in itertools.count(1):
            strop.save({key: x.fill_(count) for key, x in state.items()}, path)
    except OSError:
        os._exit(0)
"""


def test_a_kill_or_a_full_disk_leaves_a_whole_file(path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-c", SAVER, path], env=environment, **options) as saver:
        for delay in [None, *np.linspace(0.002, 0.2, 12)]:
            saver.stdin.write("full\n" if delay is None else "kill\n")
            child = int(saver.stdout.readline())
            if delay is not None:
                time.sleep(delay)
                os.kill(child, signal.SIGKILL)
            assert saver.stdout.readline() == "gone\n"
            state = {"a": None, "b": None}
            strop.load(state, path)
            assert state["a"][0] == state["b"][-1]
            assert delay is not None or (state["a"][0], os.listdir(path.parent)) == (0, [path.name])


def test_each_tensor_is_visited_once_at_any_depth(path):
    calls = Counter()
    model = leaf = nn.Linear(1, 1)
    leaf.register_state_dict_pre_hook(lambda *_: calls.update(["save"]))
    leaf.register_load_state_dict_pre_hook(lambda _, state, *rest: calls.update(list(state)))
    for _ in range(5):
        model = Logged(nn.Sequential(OrderedDict(a=model, b=nn.Linear(1, 1))))
    strop.save(model, path)
    strop.load(copy.copy(model), path)
    assert calls == {"save": 1, "a.a.a.a.a.weight": 1, "a.a.a.a.a.bias": 1}


def test_a_link_to_a_file_that_is_yet_to_be_made_is_followed(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    strop.save(Net(), link)
    assert link.is_symlink() and path.is_file()


def test_an_object_keeps_all_that_has_state(path):
    def make():
        model, heads = nn.Linear(2, 2), [nn.Linear(2, 1)]
        optimizer = torch.optim.AdamW(model.parameters())
        return types.SimpleNamespace(model=model, heads=heads, optimizer=optimizer)

    saved, loaded = make(), make()
    saved.model.bias.grad = torch.ones(2)
    saved.optimizer.step()
    strop.save(saved, path)
    strop.load(loaded, path)
    assert_equal_states(loaded.heads[0], saved.heads[0])
    assert loaded.optimizer.state[loaded.model.bias]["step"] == 1


def test_a_counter_of_tensors(path):
    strop.save({"totals": Counter(loss=torch.tensor(2.0))}, path)
    state = {"totals": None}
    strop.load(state, path)
    assert type(state["totals"]) is Counter and torch.equal(
        state["totals"]["loss"], torch.tensor(2.0)
    )


def test_a_dict_s_module_is_not_taken_from_another_key(tmp_path):
    strop.save({"model": Net()}, tmp_path / "a")
    with pytest.raises(strop.LoadError, match="missing keys: average"):
        strop.load({"average": Net()}, tmp_path / "a")


def test_pipelines_may_nest_and_list_their_modules(tmp_path):
    def pipeline():
        outer = types.SimpleNamespace(stages=[Net()], refiner=types.SimpleNamespace(net=Net()))
        outer.itself = outer
        return outer

    source, loaded = pipeline(), pipeline()
    strop.save(source, tmp_path / "a")
    strop.load(loaded, tmp_path / "a")
    assert_equal_states(loaded.stages[0], source.stages[0])
    assert_equal_states(loaded.refiner.net, source.refiner.net)


@torch.enable_grad()
def test_a_recurrent_layer_leaves_meta_with_its_optimizer(tmp_path, device):
    source, model = nn.LSTM(3, 4, device=device), nn.LSTM(3, 4, device="meta")
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (source, model)]
    strop.save(source, tmp_path / "a")
    strop.load(model, tmp_path / "a", device_map=onto(device))
    for each, optimizer in zip((source, model), optimizers, strict=True):
        each(torch.ones(2, 3, device=device))[0].sum().backward()
        optimizer.step()
    assert_equal_states(model, source)
