"""LSTMs and GRUs with gradients, dropout and autocast."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import strop
from oracle import (
    assert_no_further,
    assert_same,
    assert_same_gradients,
    cast,
    check_call,
    check_step,
    on_engine,
    tensors_in,
    weighted_sum,
)
from strop._compiler import dropout_in_torch

pytestmark = pytest.mark.usefixtures("with_gradients")
cells = pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])


def assert_native(model):
    report = strop.explain(model)
    assert report.torch_ops == {}, report
    assert any("recur_gradient(" in program for program in report.programs), report


def first_states(layer, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    states = [torch.randn(count, *batch, layer.hidden_size, requires_grad=True) for _ in range(2)]
    return tuple(states) if isinstance(layer, nn.LSTM) else states[0]


def gradients(model, *args, loss=weighted_sum):
    wanted = [x for x in (*tensors_in(args), *model.parameters()) if x.requires_grad]
    result = model(*args)
    return result, torch.autograd.grad(loss(result), wanted, allow_unused=True)


def check_gradients(model, *args, loss=weighted_sum):
    with on_engine(model):
        actual = gradients(model, *args, loss=loss)
    assert_same(actual, gradients(copy.deepcopy(model), *args, loss=loss), 1e-4)


@cells
@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (5,)),
        ({"bias": False}, ()),
    ],
)
def test_inputs_states_and_weights_get_eagers_gradients(cell, options, batch):
    model = strop.compile(cell(7, 19, **options))
    x = torch.randn(*batch, 6, 7, requires_grad=True)
    states = first_states(model, batch)
    check_gradients(model, x, states)
    check_gradients(model, x, states, loss=lambda result: result[0].sum())
    check_gradients(model, x, states, loss=lambda result: weighted_sum(tensors_in(result)[-1]))
    assert_native(model)


class Tagger(nn.Module):
    def __init__(self, cell, width=24, **options):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.rnn = cell(6, width, 2, batch_first=True, **options)
        self.head = nn.Linear(width, 3)

    def forward(self, ids):
        return self.head(self.rnn(self.embed(ids))[0])


def tokens(*sizes):
    return torch.randint(0, 11, sizes)


@cells
def test_two_captures_serve_every_batch_and_length(cell):
    model = strop.compile(Tagger(cell, 200))
    for sizes in (4, 5), (3, 7), (2, 2), (41, 3), (9, 30):
        check_step(model, tokens(*sizes))
    assert len(strop.explain(model).recompiles) == 1
    assert_native(model)


@cells
def test_frozen_weights_get_no_gradient_and_the_others_their_own_memory(cell):
    model = strop.compile(Tagger(cell))
    for frozen in model.embed.weight, model.rnn.weight_hh_l0, model.rnn.weight_ih_l1:
        frozen.requires_grad_(False)
    check_step(model, tokens(2, 1))
    found = [p.grad.data_ptr() for p in model.parameters() if p.requires_grad]
    assert len(set(found)) == len(found)
    assert_native(model)


def test_the_result_may_be_written_to_and_the_batch_may_be_empty():
    model = strop.compile(nn.GRU(4, 8, 2, batch_first=True))
    check_gradients(model, torch.randn(3, 5, 4), loss=lambda x: weighted_sum(x[0].mul_(2)))
    check_gradients(model, torch.randn(0, 5, 4))


@cells
def test_states_pass_from_call_to_call(cell):
    plain = cell(4, 8)
    model, chunks = strop.compile(copy.deepcopy(plain)), torch.randn(3, 5, 2, 4)
    with on_engine(model, 3):
        for each in model, plain:
            state, loss = None, 0
            for chunk in chunks:
                out, state = each(chunk, state)
                loss += weighted_sum(out)
            loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_layers(cell):
    plain = cell(4, 16, 3, dropout=0.4, batch_first=True)
    model, x = strop.compile(copy.deepcopy(plain)), torch.randn(3, 5, 4)

    def seeded(function, *args):
        torch.manual_seed(1)
        return function(*args)

    with on_engine(model):
        actual = seeded(gradients, model, x)
    with dropout_in_torch():
        assert_same(actual, seeded(gradients, plain, x), 1e-4)
    assert not torch.allclose(model(x)[0], actual[0][0])
    assert strop.explain(model).torch_ops == {}

    replayed = torch.autograd.grad(
        weighted_sum(seeded(model, x)), list(model.parameters()), create_graph=True
    )
    assert_same(replayed, actual[1], 1e-4)
    with torch.no_grad(), on_engine(model):
        assert_same(seeded(model, x), seeded(plain, x))


@cells
def test_second_derivatives(cell):
    plain = cell(4, 8)
    model, x = strop.compile(copy.deepcopy(plain)), torch.randn(3, 2, 4, requires_grad=True)
    for each in model, plain:
        (slope,) = torch.autograd.grad(weighted_sum(each(x)), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(model, plain)
    assert strop.explain(model).engine_calls == 1


@cells
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_half_precision_has_eagers_types_and_no_more_error(cell, dtype):
    plain = cell(16, 32, 2, bidirectional=True).to(dtype)
    model, x = strop.compile(copy.deepcopy(plain)), torch.randn(12, 6, 16, dtype=dtype)

    def step(module):
        with torch.autocast("cpu", enabled=dtype == torch.float32):
            result = module(x)
            with torch.no_grad():
                inferred = module(x)
        return result, inferred, torch.autograd.grad(weighted_sum(result), [*module.parameters()])

    try:
        eager = step(plain)
    except RuntimeError as error:
        if "primitive descriptor" not in str(error):
            raise
        pytest.skip("oneDNN has no LSTM in bfloat16 for this processor")
    with on_engine(model, 2):
        actual = step(model)
    result, exact = gradients(copy.deepcopy(plain).double(), cast(x, torch.float64))
    for found, near, wanted in zip(actual, eager, (result, result, exact), strict=True):
        assert_no_further(found, near, wanted, 1.25)
    assert_native(model)


class Packing(Tagger):
    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embed(ids), lengths, True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(packed)[0], True)[0])


@pytest.mark.parametrize(
    ("make", "args", "reason"),
    [
        (lambda: nn.LSTM(4, 8, proj_size=3), [torch.randn(3, 2, 4)], "has projections"),
        (lambda: nn.GRU(4, 8).double(), [torch.randn(3, 2, 4).double()], "mixture of types"),
        (lambda: Packing(nn.LSTM), [tokens(3, 5), torch.tensor([2, 5, 3])], "packed sequences"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_what_is_left_to_torch_is_right_and_says_why(make, args, reason):
    plain = make()
    model = strop.compile(copy.deepcopy(plain))
    for each in model, plain, model, plain:
        weighted_sum(each(*args)).backward()
    assert_same_gradients(model, plain)
    assert reason in str(strop.explain(model))


def test_bad_input_raises_eagers_errors():
    model = strop.compile(nn.GRU(4, 8))
    for args, cause in [
        ([torch.randn(0, 2, 4)], "sequence length"),
        ([torch.randn(3, 2, 5)], "input_size"),
        ([torch.randn(3, 2, 4), torch.zeros(1, 2, 8, dtype=torch.bfloat16)], "same dtype"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            model(*args)


def test_an_exported_layer_trains_at_other_sizes(tmp_path):
    plain = Tagger(nn.LSTM)
    strop.export(plain, tokens(4, 5), tmp_path / "model.safetensors", train=True)
    opened, ids = strop.open(tmp_path / "model.safetensors"), tokens(3, 9)
    for each in opened, plain:
        weighted_sum(each(ids)).backward()
    assert_same_gradients(opened, plain)


@cells
@torch.no_grad()
def test_inference_with_packed_weights_and_without(cell):
    model = strop.compile(cell(5, 200))
    for steps, batch in (2, 7), (20, 3), (3, 37):
        check_call(model, torch.randn(steps, batch, 5))
