"""Files that hold backward programs."""

import copy
import json
import pickle
import warnings

import pytest
import torch
from torch import nn

import strop
import zoo
from nets import Branches, Net, Rounded, image, mlp
from oracle import Function, assert_same, assert_same_gradients, weighted_sum
from strop._native import native

pytestmark = [pytest.mark.usefixtures("with_gradients"), pytest.mark.filterwarnings("error")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def shipped(model, example, path):
    before = copy.deepcopy(model.state_dict()), [each.training for each in model.modules()]
    strop.export(model, example, path, train=True)
    assert_same((model.state_dict(), [each.training for each in model.modules()]), before, 0)
    assert all(p.grad is None for p in model.parameters())
    return strop.open(path)


def check_step(opened, model, *args, **kwargs):
    results = []
    for each in (opened, model):
        each.zero_grad()
        results.append(each(*args, **kwargs))
        weighted_sum(results[-1]).backward()
    assert_same(*results, tolerance=1e-4)
    assert_same(opened.state_dict(), model.state_dict(), 1e-4)
    assert_same_gradients(opened, model)


def test_an_opened_model_trains_in_both_modes_at_any_size(path):
    model = Net()
    opened = shipped(model, image(), path)
    assert opened.training
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (opened, model)]
    for mode, batch, side in ((True, 2, 8), (True, 1, 5), (False, 3, 9), (True, 5, 4)):
        check_step(opened.train(mode), model.train(mode), image(batch, side))
        for optimizer in optimizers:
            optimizer.step()
    x = image()
    for copied in (copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        check_step(copied, copy.deepcopy(model), x)
    with torch.no_grad():
        for mode in (True, False):
            assert_same(opened.train(mode)(x), model.train(mode)(x), 1e-4)
    opened.block.train()
    with pytest.raises(RuntimeError, match="modes of their own"):
        opened(x)
    strop.export(opened, path)
    assert_same(strop.open(path)(x), model(x), 1e-4)
    strop.export(opened.train(), path, train=True)
    check_step(strop.open(path), model.train(), x)


def test_a_language_model_with_ties_and_a_mask(path):
    model = zoo.for_training("gpt2")
    del model.transformer.h[1:]
    model.config.use_cache = False
    opened = shipped(model, zoo.tokens(2, 1), path)
    check_step(opened, model, **zoo.tokens(3, 2))


def test_dropout_follows_the_mode_and_the_seed(path):
    model = nn.Sequential(nn.Linear(4, 500), nn.Dropout(0.3)).eval()
    opened = shipped(model, torch.randn(2, 4), path)
    x = torch.randn(20, 4)
    assert not opened.training
    assert_same(opened(x), model(x))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(opened.train()(x))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    kept = results[0] != 0
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.02)
    results[0].sum().backward()
    assert_same(opened[0].bias.grad, kept.sum(0) / 0.7)


def test_what_was_frozen_stays_so_and_more_can_be(path):
    model = mlp()
    model[0].requires_grad_(False)
    opened = shipped(model, torch.randn(2, 6), path)
    x = torch.randn(3, 6)
    for each in (opened, model):
        each[1].requires_grad_(False)
    check_step(opened, model, x)
    with pytest.raises(RuntimeError, match="'input' needs a gradient"):
        opened(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match=r"'0\.weight' needs a gradient"):
        opened.requires_grad_(True)(x)


def test_inputs_gradients_and_unused_results(path):
    model = Branches()
    opened = shipped(model, torch.randn(2, 6, requires_grad=True), path)
    x = torch.randn(3, 6, requires_grad=True)
    assert_same(*(torch.autograd.grad(weighted_sum(each(x)), x) for each in (opened, model)))
    for each in (opened, model):
        weighted_sum(each(x)[1]).backward()
    assert_same_gradients(opened, model)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(opened(x)[1].sum(), x, create_graph=True)


def test_ops_that_torch_runs_and_regions_without_gradients(path):
    def function(x):
        with torch.no_grad():
            scale = x.abs().mean()
        return x.cummax(1).values * scale

    model = nn.Sequential(nn.Linear(6, 6), Function(function))
    with pytest.warns(match="libtorch"):
        opened = shipped(model, torch.randn(2, 6), path)
    check_step(opened, model, torch.randn(4, 6))


def with_hook(x):
    x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (lambda: [nn.Linear(6, 6), Function(Rounded.apply)], "RoundedBackward"),
        (lambda: [nn.Linear(6, 6), Function(with_hook)], "hook"),
        (lambda: [nn.ReLU(inplace=True), nn.Linear(6, 6)], "changes the input"),
        (lambda: [nn.Linear(6, 6).requires_grad_(False)], "none of its results"),
        (lambda: [nn.LSTM(6, 6, proj_size=3)], "recurrent"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(path, layers, cause):
    warnings.filterwarnings("ignore", "LSTM with projections")  # Eager's own, once in a process.
    with pytest.raises(ValueError, match=cause):
        strop.export(nn.Sequential(*layers()), torch.randn(2, 6), path, train=True)
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda wiring: wiring["saved"].append(0), "does not take"),
        (lambda wiring: wiring["varied"].append(999), "does not exist"),
        (lambda wiring: wiring["results"][0].update(sources=[1]), "follow from each other"),
        (lambda wiring: wiring["results"][0].update(returned=False), "each output"),
    ],
)
def test_a_wiring_that_does_not_fit_is_refused(path, change, cause):
    strop.export(Branches(), torch.randn(2, 6), path, train=True, dynamic_shapes=[None])
    package = json.loads(native.Checkpoint(path).metadata()["strop.train"])
    change(package["programs"][0]["wiring"])
    with pytest.raises(native.Failure, match=cause):
        native.Package(json.dumps(package), {})
