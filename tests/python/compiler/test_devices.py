"""What only matters where a device has its own memory, and works behind the host's back."""

import copy
import warnings

import pytest
import torch
from torch import nn

import devices
import ranks
import strop
from strop._native import native


@pytest.fixture
def gpu(device):
    if device.type == "cpu":
        pytest.skip("it needs a device with streams")
    return device


def small(device):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)


def keep_busy(device):
    """Whatever is queued next on this stream is late."""
    if device.type == "cuda":
        x = torch.ones(4096, 4096, device=device)
        for _ in range(20):
            x = x @ x


def reasons(model):
    return " ".join(strop.explain(model).eager_reasons)


class ToHost(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.there, self.here = small(device), nn.Linear(4, 3)

    def forward(self, x, non_blocking):
        x = x.to(self.there[0].weight.device, non_blocking=non_blocking)
        return self.here(self.there(x).to("cpu", non_blocking=non_blocking))


@pytest.mark.usefixtures("with_gradients")
def test_a_copy_to_the_host_is_awaited_in_both_passes(device):
    eager, x = ToHost(device), torch.randn(5, 8)
    model = strop.compile(copy.deepcopy(eager))
    eager(x, False).square().sum().backward()
    given = x.pin_memory() if device.type == "cuda" else x
    model(-given, True)
    keep_busy(device)
    result = model(given, True)
    result.square().sum().backward()
    torch.testing.assert_close(result, eager(x, False))
    for found, wanted in zip(model.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad)
    assert strop.explain(model).engine_calls == 2


@pytest.mark.usefixtures("with_gradients")
def test_both_passes_run_on_the_callers_stream(gpu):
    eager, x = ToHost(gpu), torch.randn(5, 8)
    model = strop.compile(copy.deepcopy(eager))
    eager(x, False).sum().backward()
    side, streams = torch.Stream(gpu), []
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        result = model(x, False)
    result.grad_fn.register_prehook(lambda _: streams.append(torch.accelerator.current_stream()))
    result.sum().backward()
    assert streams == [side]
    torch.testing.assert_close(model.there[0].weight.grad, eager.there[0].weight.grad)


def test_a_model_that_switches_streams_runs_eagerly(gpu):
    class Aside(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.side = nn.Linear(8, 4, device=gpu), torch.Stream(gpu)

        def forward(self, x):
            with self.side:
                return self.layer(x)

    model, x = Aside(), torch.randn(5, 8, device=gpu)
    expected = model.layer(x)
    torch.accelerator.synchronize()
    result = strop.compile(model)(x)
    model.side.synchronize()
    torch.testing.assert_close(result, expected)
    assert "another stream" in reasons(model)


def test_a_users_cuda_graph_records_the_call(device):
    if device.type != "cuda":
        pytest.skip("it needs CUDA")
    eager, x = small(device), torch.randn(5, 8, device=device)
    model, graph = strop.compile(copy.deepcopy(eager)), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        result = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, eager(x))
    assert "CUDA graph" in reasons(model)


def test_a_fingerprint_sees_any_write(device):
    table = {"weight": nn.Parameter(torch.randn(64, 32, device=device).t())}
    for write in (torch.Tensor.neg_, lambda x: x[3, 5].add_(1), lambda x: x.copy_(x.flip(0))):
        fingerprints = native.Fingerprints()
        fingerprints.add(table, "weight", True)
        table["weight"].data.mul_(1)
        assert fingerprints.hold()
        write(table["weight"].data)
        assert not fingerprints.hold()


def test_inductor_reads_weights_on_a_gpu_in_place(gpu):
    eager, x = small(gpu).eval(), torch.randn(5, 8, device=gpu)
    model = copy.deepcopy(eager)
    assert strop.tune(model, [x, -x], backends="inductor").parts[""].backend == "inductor"
    delegate = model._compiled_call_impl.delegate
    before = delegate.calls
    for each in (model, eager):
        each[0].weight.data.mul_(2)
        each[2].bias.data = torch.ones(4, device=gpu)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Strop's engine")
        torch.testing.assert_close(model(x), eager(x))
    assert delegate.calls == before + 1


def test_a_quantized_model_that_moves_leaves_its_choice(gpu):
    model, x = nn.Sequential(nn.Linear(64, 64)).eval(), torch.randn(5, 64)
    expected = model(x)
    strop.tune(model, [x, -x], 0.1, "strop-int8")
    with pytest.warns(UserWarning, match="returns from strop-int8"):
        torch.testing.assert_close(model.to(gpu)(x.to(gpu)).cpu(), expected)


def test_export_asks_for_the_cpu(gpu, tmp_path):
    with pytest.raises(ValueError, match=f"has a tensor on {gpu}"):
        strop.export(ToHost(gpu), (torch.randn(5, 8), False), tmp_path / "model")


def test_shard_moves_the_whole_model_to_its_device(gpu):
    def body(rank):
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
        strop.shard(model, device=gpu.type)
        assert model(torch.randn(5, 8, device=devices.current())).isfinite().all()
        return {x.device.type for x in (*model.parameters(), *model.buffers())}

    assert all(x == {gpu.type} for x in ranks.on_ranks(devices.count_ranks(2), body))
