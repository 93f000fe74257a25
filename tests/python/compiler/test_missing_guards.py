"""Changes that Dynamo's own guards miss, in one version of torch or another."""

import collections
import os
import types

import pytest
import torch
from torch import nn

import strop
import versions


def looked_up(x):
    try:
        return x["a"]
    except KeyError:
        return 2


OF_A_DICT = {
    "if": lambda x: 1 if x else 2,
    "not": lambda x: int(not x),
    "bool": lambda x: int(bool(x)),
    "view": lambda x: int(not x.values()),
    "star": lambda x: len([*x]),
    "text": lambda x: len(f"{x}"),
    "copy": lambda x: len(x.copy()),
    "union": lambda x: len(x | {}),
    "set": lambda x: len(set(x)),
    "frozenset": lambda x: len(frozenset(x)),
    "set-method": lambda x: len({1}.union(x)),
    "fromkeys": lambda x: len(dict.fromkeys(x)),
}
OF_AN_OBJECT = {
    "hasattr": lambda x: int(hasattr(x, "a")),
    "getattr": lambda x: getattr(x, "a", 2),
    "vars": lambda x: int("a" in vars(x)),
    "get": lambda x: x.__dict__.get("a", 2),
}
OBJECTS = {
    "namespace": types.SimpleNamespace,
    "layer": nn.Module,
    "module": lambda: types.ModuleType("settings"),
    "class": lambda: type("Settings", (), {}),
    "function": lambda: lambda: None,
}


class Asking(nn.Module):
    def __init__(self, ask, held):
        super().__init__()
        self.ask, self.held = ask, held

    def forward(self, x):
        return x + self.ask(self.held)


def calls_that_follow(ask, held, has_at_first):
    model, x = strop.compile(Asking(ask, held)), torch.ones(3)
    for has in (has_at_first, not has_at_first):
        if isinstance(held, dict):
            held.update(a=7) if has else held.pop("a", None)
        elif has != hasattr(held, "a"):
            setattr(held, "a", 7) if has else delattr(held, "a")
        for _ in range(3):
            assert torch.equal(model(x), model.forward(x))
    return strop.explain(model).engine_calls


@pytest.mark.parametrize("has_at_first", [False, True])
@pytest.mark.parametrize("question", OF_A_DICT)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.defaultdict])
def test_a_dict_may_gain_or_lose_a_key(kind, question, has_at_first):
    calls = calls_that_follow(OF_A_DICT[question], kind(), has_at_first)
    is_traceable = versions.is_from(2, 13) or (kind, question) != (collections.defaultdict, "text")
    assert calls == 6 or not is_traceable


@pytest.mark.parametrize("has_at_first", [False, True])
@pytest.mark.parametrize("question", OF_AN_OBJECT)
@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_may_gain_or_lose_an_attribute(kind, question, has_at_first):
    assert calls_that_follow(OF_AN_OBJECT[question], OBJECTS[kind](), has_at_first) == 6


@pytest.mark.parametrize("has_at_first", [False, True])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_key_error_may_come_or_go(kind, has_at_first):
    assert calls_that_follow(looked_up, kind(), has_at_first) == 6


@pytest.mark.parametrize("has_at_first", [False, True])
@pytest.mark.parametrize("ask", [lambda x: len(vars(x)), lambda x: len(repr(x))])
def test_attributes_may_be_counted(ask, has_at_first):
    assert calls_that_follow(ask, types.SimpleNamespace(), has_at_first) == 6


@pytest.mark.parametrize("get", [os.getenv, lambda *args: os.environ.get(*args)])
def test_the_environment_may_change(get, monkeypatch):
    model, x = strop.compile(Asking(lambda _: int(get("SHIFT", "0")), None)), torch.ones(3)
    for shift in (0, 1, 2, 0):
        monkeypatch.setenv("SHIFT", str(shift)) if shift else monkeypatch.delenv("SHIFT", False)
        assert torch.equal(model(x), x + shift)
    assert strop.explain(model).engine_calls == 4
