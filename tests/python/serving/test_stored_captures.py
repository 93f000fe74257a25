"""Captures in `STROP_CACHE_DIR`. `test_server.py` restarts a real process on them."""

import functools
import sys
import types

import pytest
import torch

import strop
import versions
from oracle import check_call
from strop import _installation
from strop._compiler.capturing import stored
from strop._private.portable import facts

pytestmark = versions.needs_short_cuts

SOURCE = """
import os
import torch
from torch import nn

OFFSET = 1.0

def activate(x):
    return x.relu()

class Scaler:
    factor = 3

    def scale(self, x):
        return x * self.factor

@torch.compiler.assume_constant_result
def level():
    return int(os.environ.get("STORED_LEVEL", "0"))

class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.config = nn.Linear(4, 4), config

    def forward(self, x):
        return activate(self.linear(x)) * self.config["gain"] + OFFSET

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(4)))

    def forward(self, ids, breaks=False):
        x = self.blocks(self.table(ids))
        if breaks and x.sum() > 0:
            x = x.sin()
        return Scaler().scale(x) + level() + float(os.getenv("STORED_SHIFT", "0"))
"""
CODE = types.ModuleType("stored_model")  # Dynamo remembers the module of a name.
IDS = torch.tensor([[1, 2, 3], [4, 0, 1]])


class Starts:
    """Each call is like a new process: nothing is left but the folder."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._path, self._patch = (
            folder / "cache",
            folder / "stored_model.py",
            monkeypatch,
        )
        monkeypatch.setenv("STROP_CACHE_DIR", str(self.folder))

    def __call__(self, source=SOURCE, gain=2.0, change=lambda code, model: None, calls=((IDS,),)):
        torch.compiler.reset()
        facts.digest_of_source.cache_clear()
        self._path.write_text(source)
        code = CODE
        vars(code).clear()
        vars(code).update(__name__="stored_model", __file__=str(self._path))
        self._patch.setitem(sys.modules, "stored_model", code)
        exec(compile(source, str(self._path), "exec"), vars(code))
        self.model = strop.compile(code.Model({"gain": gain}).eval())
        change(code, self.model)
        for args in calls:
            check_call(self.model, *args)
        report = strop.explain(self.model)
        return report.captures, report.cached_captures

    def entries(self):
        return sorted(self.folder.rglob("*.capture"))


@pytest.fixture
def start(tmp_path, monkeypatch):
    return Starts(tmp_path, monkeypatch)


def test_a_second_start_traces_nothing(start):
    calls = [(IDS,), (IDS[:, :2].clone(),), (IDS[:1].clone(),), (IDS, True)]
    traced, _ = start(calls=calls)
    again = start(calls=calls)
    assert traced >= 4 and again[0] == 0 and 0 < again[1] <= traced
    with torch.inference_mode():
        check_call(start.model, IDS.repeat(2, 3))
    assert strop.explain(start.model).captures == 0
    with pytest.raises(IndexError, match="in module 'table'"):
        start.model(IDS + 4)
    start.model.blocks[3].config = {"gain": 5.0}
    check_call(start.model, IDS)
    assert all(x.stat().st_mode & 0o077 == 0 for x in (start.folder, *start.folder.rglob("*")))


def test_entries_for_fixed_sizes_do_not_keep_a_model_from_all_sizes(start):
    first, second = (IDS,), (IDS.repeat(2, 2),)
    assert start(calls=[first]) == start(calls=[second]) == (1, 0)
    assert start(calls=[first, second, (IDS.repeat(3, 3),)]) == (1, 1)


def test_a_changed_model_is_a_miss(start, monkeypatch):
    assert (start(), start()) == ((1, 0), (0, 1))
    for changed in (
        {"source": SOURCE.replace("relu", "tanh")},
        {"source": SOURCE.replace("factor = 3", "factor = 4")},
        {"gain": 3.0},
        {"change": lambda code, _: setattr(code, "OFFSET", 2.0)},
        {"change": lambda code, _: setattr(code, "activate", torch.sigmoid)},
        {"change": lambda code, _: setattr(code.Scaler, "factor", 5)},
        {"change": lambda code, _: setattr(code.Scaler, "scale", lambda self, x: -x)},
        {"change": lambda _, model: model.blocks[3].register_forward_hook(lambda *x: -x[2])},
    ):
        assert start(**changed) == (1, 0), changed
    for name in ("STORED_LEVEL", "STORED_SHIFT"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "2")
            assert start() == (1, 0), name


def test_another_torch_processor_or_strop_is_a_miss(start, monkeypatch):
    start()
    for owner, name, other in (
        (torch, "__version__", type(torch.__version__)("9.0.0")),
        (stored.native, "instruction_set", lambda: "another"),
        (stored, "_installation", lambda: "another"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, other)
            assert start() == (1, 0), name
    assert start() == (0, 1)


def test_nothing_is_kept_once_strop_has_changed_under_the_process(start, monkeypatch, tmp_path):
    names = {file.name for file in _installation._at_import}
    assert {"recipe.py", "stored.py", "snapshot.py"} <= names
    (source := tmp_path / "package" / "part.py").parent.mkdir()
    source.write_text("old")
    monkeypatch.setattr(_installation, "__file__", str(source))
    monkeypatch.setattr(_installation, "_at_import", _installation._stamps())
    assert _installation.loaded_files()[0] == b"old"
    source.write_text("newer")
    monkeypatch.setattr(stored, "_installation", functools.cache(stored._installation.__wrapped__))
    assert (start(), start()) == ((1, 0), (1, 0))
    assert not start.entries()


def test_a_damaged_or_foreign_entry_is_a_miss_and_is_replaced(start):
    start()
    (entry,) = start.entries()
    start(gain=3.0)
    (other,) = set(start.entries()) - {entry}
    for damage in (
        lambda: entry.write_bytes(entry.read_bytes().replace(b"relu", b"tanh")),
        lambda: entry.write_bytes(other.read_bytes()),
    ):
        damage()
        assert (start(), start()) == ((1, 0), (0, 1))


def test_a_folder_that_is_off_or_takes_nothing_is_no_error(start, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    for folder in ("", str(tmp_path / "file" / "cache")):
        monkeypatch.setenv("STROP_CACHE_DIR", folder)
        assert (start(), start()) == ((1, 0), (1, 0))
    monkeypatch.delenv("STROP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    start()
    assert list((tmp_path / "strop").rglob("*.capture"))
