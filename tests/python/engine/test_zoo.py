import sys

import pytest
import torch

import devices
import strop
import versions
import zoo
from breadth import has_turn
from oracle import assert_left_to_torch, check_call, check_step


def models(without=None, every=1):
    names = [name for i, name in enumerate(zoo.MODELS) if name != without and has_turn(i, every)]
    return pytest.mark.parametrize("name", names)


def inputs(name, size, device):
    return {key: x.to(device) for key, x in zoo.MODELS[name][1](*size).items()}


@models()
def test_matches_eager_with_nothing_left_to_torch(name, device):
    model = strop.compile(zoo.build(name).to(device))
    for size in zoo.SIZES:
        check_call(model, **inputs(name, size, device), tolerance=1e-4)
    report = strop.explain(model)
    assert_left_to_torch(report, versions.left_to_torch(name))
    if name in ("t5", "whisper") and not versions.is_from(2, 13):
        causes = ("deepcopy", "/copy.py") if sys.version_info < (3, 11) else ("deepcopy",)
        assert all(any(cause in x for cause in causes) for x in report.graph_breaks), report
        return
    # MobileNet's own Python branches on whether a size is even.
    assert len(report.programs) <= (3 if name == "mobilenet_v2" else 2), report


@models()
@torch.enable_grad()
def test_gradients_and_statistics_match_eager(name, device):
    if name == "nn.LSTM" and not devices.is_native():
        pytest.skip("only on the CPU: elsewhere a recurrent layer trains eagerly")
    model = strop.compile(zoo.for_training(name).to(device))
    # A capture with symbolic sizes takes long, so one model of each kind has one.
    for size in zoo.SIZES[: 2 if name in ("bert", "resnet") else 1]:
        check_step(model, **inputs(name, size, device))
    assert_left_to_torch(strop.explain(model))


@pytest.mark.parametrize("name", ["bert", "resnet", "nn.LSTM"])  # The next test has more.
@pytest.mark.usefixtures("opaque")
def test_matches_eager_when_every_tensor_is_opaque(name):
    model = strop.compile(zoo.build(name))
    for size in zoo.SIZES[:2]:
        check_call(model, **zoo.MODELS[name][1](*size), tolerance=1e-4)
    assert strop.explain(model).torch_share == 1


@models(without="nn.LSTM", every=3)
@pytest.mark.usefixtures("opaque")
def test_gradients_match_eager_when_every_tensor_is_opaque(name):
    model = strop.compile(zoo.for_training(name))
    check_step(model, **zoo.MODELS[name][1](*zoo.SIZES[0]))
    assert strop.explain(model).torch_share > 0.99
