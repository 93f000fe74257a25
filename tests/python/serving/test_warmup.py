"""`warmup=`: a function or examples, and what it says when it does not cover a call."""

import dataclasses
import warnings
from collections import UserDict, UserList
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import BatchEncoding

import strop
from oracle import Function, assert_same, check_call, eagerly, on_engine
from strop._private import copy_tensors

pytestmark = pytest.mark.filterwarnings("error:.*warm-up")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def encode(self, count):
        return self.net(torch.ones(count, 4))


def test_a_function_warms_what_it_calls():
    model, counts = Encoder().eval(), [2, 3]
    expected = model.encode(9)
    strop.compile(model, warmup=lambda: [model.encode(count) for count in counts])
    assert strop.explain(model).engine_calls == len(counts)
    with on_engine(model):
        assert_same(model.encode(9), expected)
    with pytest.warns(UserWarning, match="Linear .* the warm-up never made such a call"):
        model.head(expected)
    assert list(strop.explain(model).eager_modules) == ["head"]


def test_the_first_valid_miss_warns_and_says_how_it_differed():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)).eval()
    ids = torch.arange(3)
    strop.compile(model, warmup=lambda: model(ids))
    with pytest.raises(RuntimeError):
        model(ids.float())
    with pytest.warns(UserWarning, match="dtype mismatch. expected Long, actual Int") as seen:
        assert_same(model(ids.int()), eagerly(model, ids))
    assert [each.filename for each in seen] == [__file__]
    model(ids.int())
    model[0](ids)
    assert strop.explain(model).eager_calls == 4


@pytest.mark.parametrize("warmup", [[], lambda: None, lambda: nn.Linear(4, 4)(torch.ones(4))])
def test_a_warm_up_that_reaches_nothing_says_so_and_leaves_strop_on(warmup):
    with pytest.warns(UserWarning, match="warm-up called no module of this model"):
        model = strop.compile(nn.Linear(4, 2), warmup=warmup)
    check_call(model, torch.ones(4))


def test_a_warm_up_that_ran_eagerly_says_why():
    model = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match="only eagerly; a torch.func transform"):
        strop.compile(model, warmup=lambda: torch.vmap(model)(torch.ones(3, 4)))
    check_call(model, torch.ones(4))


def test_an_empty_warm_up_keeps_just_the_earlier_captures():
    model = strop.compile(nn.Linear(4, 2))
    check_call(model, torch.ones(4))
    check_call(strop.compile(model, warmup=[]), torch.ones(4))
    with pytest.warns(UserWarning, match="unlike those of Strop's warm-up"):
        model(torch.ones(2, 4))


@pytest.mark.parametrize("kind", [UserDict, BatchEncoding])
def test_a_model_that_writes_to_its_features_leaves_the_examples_alone(kind):
    def embed(features):
        features["embedding"] = features["x"].mul_(2) + 1
        return features["embedding"]

    example = kind({"x": torch.ones(3)})
    model = strop.compile(Function(embed).eval(), warmup=[(example,)])
    assert {key: x.tolist() for key, x in example.items()} == {"x": [1, 1, 1]}
    with on_engine(model):
        assert model(kind({"x": torch.ones(3)})).tolist() == [3, 3, 3]


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    inner: list


class Table(dict):
    pass


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: UserList([UserDict(a=x)]), lambda x: x[0]["a"]),
        (lambda x: SimpleNamespace(a=Table(b=x)), lambda x: x.a["b"]),
        (lambda x: MappingProxyType({"a": x}), lambda x: x["a"]),
        (Slotted, lambda x: x.inner),
    ],
)
def test_examples_are_copied_at_any_depth(wrap, unwrap):
    items = [torch.ones(2)]
    example = wrap(items)
    copied, same = copy_tensors((example, items[0]))
    assert type(copied) is type(example) and unwrap(copied)[0] is same
    unwrap(copied)[0].zero_()
    unwrap(copied).append(1)
    assert unwrap(example) is items and [x.tolist() for x in items] == [[1, 1]]


def test_copying_ends_at_cycles_and_keeps_what_is_known_by_identity():
    kept = [nn.ReLU(), object(), torch.float32, warnings]
    node = SimpleNamespace(kept=kept)
    node.parent = node
    copied = copy_tensors(node)
    assert copied.parent is copied is not node
    assert all(a is b for a, b in zip(copied.kept, kept, strict=True))
