"""Dataclasses and namespaces in a state."""

import argparse
import dataclasses
import enum
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import strop

calls = []


class Mode(enum.Enum):
    FAST = "fast"


class Level(enum.IntEnum):
    HIGH = 2


class Betas(NamedTuple):
    first: float
    second: float


@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    betas: Betas
    mode: Mode = Mode.FAST


@dataclasses.dataclass
class Config:
    inner: Inner
    level: Level = Level.HIGH
    sizes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        calls.append("made")
        self.derived = len(self.sizes)


@dataclasses.dataclass
class Statistics:
    mean: torch.Tensor


@dataclasses.dataclass
class Closing:
    path: str

    def __del__(self):
        calls.append(self.path)


def loaded(path, **state):
    strop.load(state, path)
    return types.SimpleNamespace(**state)


def test_records_come_back_as_themselves_with_none_of_their_code_run(tmp_path):
    config = Config(Inner(Betas(0.9, 0.99)), sizes=[1, 2])
    args = argparse.Namespace(out=Path("a"), config=config, tried={config.inner})
    state = {"args": args, "all": [Statistics(torch.arange(3.0))], "mode": Mode.FAST}
    strop.save(state, tmp_path / "file")
    calls.clear()
    asked = vars(loaded(tmp_path / "file", args=None, all=None, mode=None))
    for found in (asked, strop.Job().load(tmp_path / "file")):
        again = found["args"].config
        assert (found["args"], found["mode"], again.derived) == (args, Mode.FAST, 2)
        assert (type(again.inner.betas), type(again.level)) == (Betas, Level)
        assert type(found["all"][0]) is Statistics and found["all"][0].mean.tolist() == [0, 1, 2]
    assert not calls


def test_a_file_can_have_nothing_imported_or_made_but_a_record(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = calls.append
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    calls.clear()
    names = ("unimported:A", "lazy:A", "builtins:print", "pathlib:Path", f"{__name__}:Closing")
    for name in names:
        strop.save({"x": {"..class": name, "path": "a"}}, tmp_path / "file")
        found = loaded(tmp_path / "file", x=None).x
        assert isinstance(found, types.SimpleNamespace) and vars(found) == {"path": "a"}
    del found
    assert "unimported" not in sys.modules and not calls


def test_a_class_that_has_moved_or_grown_is_taken_from_the_state(tmp_path, monkeypatch):
    strop.save({"x": Statistics(torch.ones(()))}, tmp_path / "file")
    with monkeypatch.context() as patch:
        patch.delitem(globals(), "Statistics")
        grown = dataclasses.make_dataclass("Moved", ["mean", "count"])
        assert loaded(tmp_path / "file", x=grown(None, 5)).x == grown(1, 5)
        strop.save(vars(loaded(tmp_path / "file", x=None)), tmp_path / "again")
    assert loaded(tmp_path / "again", x=None).x == Statistics(1)
    strop.save({"x": (inner := Inner(Betas(1, 2)))}, tmp_path / "file")
    old = Inner(Betas(0, 0))
    for name in ("Inner", "Betas", "Mode"):
        monkeypatch.delitem(globals(), name)
    assert loaded(tmp_path / "file", x=old).x == inner


def test_a_dataclass_of_modules_keeps_its_plain_fields_too(tmp_path):
    @dataclasses.dataclass
    class Local:
        rate: float

    @dataclasses.dataclass
    class Training:
        model: nn.Module
        step: int = 0
        local: Local | None = None
        helper: object = print

    first, second = Training(nn.Linear(2, 2), 7, Local(0.1)), Training(nn.Linear(2, 2))
    strop.save({"model": first.model}, tmp_path / "without")
    strop.load(second, tmp_path / "without")
    assert second.step == 0 and torch.equal(second.model.weight, first.model.weight)
    strop.save(first, tmp_path / "file")
    strop.load(second, tmp_path / "file")
    assert (second.step, second.local) == (7, Local(0.1))


def test_a_field_that_needs_pickle_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"'args\.hook' is a builtin_function_or_method"):
        strop.save({"args": argparse.Namespace(hook=print)}, tmp_path / "file")


def test_a_namespace_in_torchs_file_is_read(tmp_path):
    torch.save({"args": argparse.Namespace(rate=0.1)}, tmp_path / "file")
    assert loaded(tmp_path / "file", args=None).args == argparse.Namespace(rate=0.1)
