"""A capture traces each kind of layer twice, and repeats it only where that is right."""

import copy
import types

import pytest
import torch
import transformers
from torch import nn

import strop
import versions
from generators import exactly, prompt, source_for, tiny
from oracle import assert_same, check_call, check_step
from strop._private import aot
from strop._private.layers import lowering, template, twins

pytestmark = versions.needs_short_cuts

LAYERS = 6
SCALE = 1.0


@pytest.fixture
def counts(monkeypatch):
    """How many layers were repeated, and how many pieces were lowered in place of a whole graph."""
    counted = types.SimpleNamespace(repeats=0, pieces=0)
    repeat = template.Template.repeat

    def repeated(*args):
        counted.repeats += 1
        return repeat(*args)

    def lowered(*args):
        counted.pieces += 1
        return aot.functionalise(*args)

    monkeypatch.setattr(template.Template, "repeat", repeated)
    monkeypatch.setattr(lowering, "functionalise", lowered)
    return counted


class Layer(nn.Module):
    def __init__(self, index, body):
        super().__init__()
        self.linear, self.index, self.scale, self.body = nn.Linear(4, 4), index, 0.5, body
        self.gains, self.place = [1.0], (index, 0)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, shared):
        return self.body(self, self.linear(x).tanh() * self.scale * self.gains[0], x, shared)


class Stack(nn.Module):
    def __init__(self, body=lambda layer, y, x, shared: x + y, between=lambda i, shared: None):
        super().__init__()
        self.layers, self.between = nn.ModuleList(Layer(i, body) for i in range(LAYERS)), between
        self.order = range(LAYERS)

    def forward(self, x, shared):
        shared.first, shared.last = x, self.layers[-1]
        shared.steps = (1 + i // 4 for i in range(len(self.order)))
        for i in self.order:
            self.between(i, shared)
            x = self.layers[i](x, shared)
        shared.steps = None
        return x


class Slot:
    def __init__(self, value):
        self.value = value


class Shared:
    def __init__(self):
        self.slots = [Slot(torch.full((4,), i + 1.0)) for i in range(LAYERS)]
        self.numbers, self.log, self.seen, self.count = [1, 1, 1, 1, 2, 1], [], {}, 0

    def state(self):
        return [x.value for x in self.slots], self.log, list(self.seen.items()), self.count


def check_stack(model, plain):
    x, found, expected = torch.randn(2, 4), Shared(), Shared()
    results = []
    for each, shared in ((model, found), (plain, expected)):
        torch.manual_seed(1)
        results.append((each(x.clone(), shared), shared.state(), list(each.buffers())))
    assert_same(*results)
    assert not strop.explain(model).eager_calls


def uses_its_slot(layer, y, x, shared):
    slot = shared.slots[layer.index]
    slot.value = slot.value + y.sum(0)
    if shared.seen.get(layer.index) is None:
        shared.seen[layer.index] = y * 2
    return x + slot.value


def counts_its_calls(layer, y, x, shared):
    shared.count += 1
    return x + y * (shared.count > 4)


def logs(layer, y, x, shared):
    shared.log.append(y)
    return x + y


def reads_slot_one(layer, y, x, shared):
    return uses_its_slot(layer, y, x, shared) + shared.slots[1].value


def adds_to_buffer(layer, y, x, shared):
    layer.total.add_(y.sum(0))
    return x + y


# Each body, and how many of the six layers can be repeats.
BODIES = {
    "own slot": (uses_its_slot, 4),
    "compared index": (lambda layer, y, x, _: x + y if layer.index < 4 else x - y, 2),
    "indexed number": (lambda layer, y, x, s: x + y * s.numbers[layer.index], 3),
    "first input too": (lambda layer, y, x, shared: y + shared.first, 4),
    "random": (lambda layer, y, x, _: x + y + torch.rand(4), 4),
    "buffer": (adds_to_buffer, 4),
    "computed index": (lambda layer, y, x, _: x + y * (layer.index // 4), 0),
    "index in a list": (lambda layer, y, x, _: x + y * sum([layer.index // 5]), 0),
    "index in a tuple": (lambda layer, y, x, _: y if layer.place == (4, 0) else x + y, 0),
    "generator": (lambda layer, y, x, shared: x + y * next(shared.steps), 0),
    "neighbour": (lambda layer, y, x, s: x + y * s.slots[layer.index - 1].value, 0),
    "fixed slot": (reads_slot_one, 3),
    "counter": (counts_its_calls, 0),
    "log": (logs, 0),
    "identity": (lambda layer, y, x, shared: y if layer is shared.last else x + y, 3),
    "in place": (lambda layer, y, x, _: x.add_(y), 0),
}


@pytest.mark.parametrize("name", BODIES)
def test_layers_repeat_only_if_they_do_the_same(name, counts):
    body, repeats = BODIES[name]
    plain = Stack(body).eval()
    check_stack(strop.compile(copy.deepcopy(plain)), plain)
    assert counts.repeats == repeats


def test_layers_that_run_twice_repeat_twice(counts):
    plain = Stack().eval()
    plain.order = [*range(LAYERS)] * 2
    check_stack(strop.compile(copy.deepcopy(plain)), plain)
    assert counts.repeats == 9


def test_what_changes_between_layers_is_seen():
    def set_count(i, shared):
        if i == 4:
            shared.count = 3

    def set_global(i, _):
        global SCALE
        SCALE = 1.0 if i < 4 else 2.0

    def set_part(i, shared):
        if i == 0:
            shared.last.linear.bias = None

    for between in (set_count, set_global, set_part):
        plain = Stack(lambda layer, y, x, s: x + y * (SCALE + s.count), between).eval()
        model, x = strop.compile(copy.deepcopy(plain)), torch.randn(2, 4)
        assert_same(model(x, Shared()), plain(x, Shared()))


CHANGES = [
    lambda layer, _: setattr(layer, "scale", 0.25),
    lambda layer, _: layer.gains.insert(0, 2.0),
    lambda layer, _: setattr(layer, "index", 0),
    lambda layer, _: setattr(layer, "linear", nn.Identity()),
    lambda layer, _: setattr(layer.linear, "bias", None),
    lambda layer, other: setattr(layer.linear, "weight", other.linear.weight),
    lambda layer, _: setattr(layer.linear.weight, "data", torch.eye(8)[:4, :4]),
    lambda layer, _: layer.linear.register_forward_hook(lambda _, args, y: -y),
]


def test_a_change_to_a_repeat_is_followed(counts):
    for change in CHANGES:
        plain = Stack(uses_its_slot).eval()
        model = strop.compile(copy.deepcopy(plain))
        for _ in range(64):
            check_stack(model, plain)
            if model._compiled_call_impl.guard_cache._hits:
                break
        assert model._compiled_call_impl.guard_cache._hits and counts.repeats
        for each in (model, plain):
            change(each.layers[4], each.layers[1])
        check_stack(model, plain)


def test_a_warm_call_does_not_compare_the_layers(monkeypatch, counts):
    config = transformers.BertConfig(vocab_size=9, hidden_size=12, intermediate_size=8)
    model, ids = transformers.BertModel(config).eval(), torch.ones(1, 3).long()
    expected = model(ids)
    strop.compile(model)
    for _ in range(64):
        model(ids)
    compared = []
    monkeypatch.setattr(twins.TwinGuard, "_likeness", compared.append)
    assert_same(model(ids), expected)
    assert not compared and (counts.repeats, strop.explain(model).engine_calls) == (10, 65)


def test_a_slot_unlike_the_others_is_followed():
    plain, x = Stack(uses_its_slot).eval(), torch.randn(2, 4)
    model = strop.compile(copy.deepcopy(plain))
    check_stack(model, plain)
    found, expected = Shared(), Shared()
    found.slots[5] = found.slots[3]
    expected.slots[5] = expected.slots[3]
    assert_same((model(x, found), found.state()), (plain(x, expected), expected.state()))


def test_gradients_paths_and_errors_are_each_layers_own(counts):
    def pick(layer, y, x, _):
        return x + y[:, layer.total.long()]

    model = strop.compile(Stack(pick).eval())
    check_call(model, torch.randn(2, 4), Shared())
    assert (counts.repeats, counts.pieces) == (4, 2)
    assert all(f"@ layers.{i}" in strop.explain(model).programs[0] for i in range(LAYERS))
    with torch.enable_grad():
        check_step(model, torch.randn(2, 4), Shared())
    assert counts.repeats > 4
    model.layers[4].total[0] = 9
    with pytest.raises(IndexError, match=r"layers\.4"):
        model(torch.randn(2, 4), Shared())


def test_a_deep_decoder_costs_two_layers_and_three_captures(counts):
    config = tiny("llama").config
    config.num_hidden_layers = 7
    plain = transformers.LlamaForCausalLM(config).eval()
    model = strop.compile(copy.deepcopy(plain))
    for ids in (source_for("llama"), prompt(9), prompt(5).repeat(3, 1), prompt(4)):
        assert_same(model.generate(ids, **exactly(4)), plain.generate(ids, **exactly(4)))
    report = strop.explain(model)
    assert not report.eager_calls and not report.torch_ops
    assert (report.captures, counts.repeats, counts.pieces) == (3, 3 * 5, 3 * 2)
