"""Whatever has no kernel still runs, and `explain` says why."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import strop
from nets import Net, image
from oracle import Function, assert_same, check, check_call, eagerly, on_engine


def test_an_op_without_a_kernel_runs_inside_the_program():
    def function(x):
        values, order = (x * 2).t().cummax(dim=1)
        return values.relu() + order, torch.fft.rfft(x).abs().sum(0)

    ops = {"aten.cummax.default", "aten._fft_r2c.default", "aten.abs.default"}
    report = check(nn.Sequential(Function(function)), torch.randn(4, 6), torch_ops=ops)
    assert ("aten.cummax.default", "0", "there is no kernel for this op") in report.fallbacks
    assert len(report.programs) == 1


def test_a_type_without_kernels_is_named():
    report = check(
        lambda x: x.t().exp(), torch.randn(3, 4).double(), torch_ops={"aten.exp.default"}
    )
    assert "float64" in report.fallbacks[0][2]


def data_dependent(x):
    chosen = x[x > 0] * 2
    count = (x < 0).sum().item()
    torch._check(count >= 0)
    return (
        chosen,
        x.nonzero().float().sum(0) + 1,
        x.new_ones(count).cumsum(0),
        x.sin() * chosen.shape[0],
    )


@pytest.mark.parametrize("whole", [False, True])
def test_sizes_that_depend_on_data(whole):
    model = strop.compile(Function(data_dependent))
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=whole, capture_scalar_outputs=whole
    ):
        for x in (torch.randn(3, 5), torch.randn(3, 5), -torch.rand(3, 5), torch.rand(3, 5)):
            check_call(model, x)
    report = strop.explain(model)
    assert ("aten.nonzero.default" in report.torch_ops) == whole
    assert (len(report.programs) == 1) == whole


kept = []


@torch.library.custom_op("tests::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


def test_a_custom_op_may_keep_its_argument():
    model = strop.compile(Function(lambda x: keep(x * 2).sin()))
    with on_engine(model, calls=2):
        for value in (1.0, 2.0):
            assert_same(model(torch.full((3,), value)), torch.full((3,), 2 * value + 1).sin())
    assert [x.tolist() for x in kept[-2:]] == [[2] * 3, [4] * 3]


def test_a_graph_that_cannot_be_translated_runs_in_torch():
    model = strop.compile(Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))))
    for x in (torch.ones(2), -torch.ones(2)):
        assert_same(model(x), x.sin() if x[0] > 0 else x.cos())
    assert "nested graph" in str(strop.explain(model))


def test_an_offset_into_an_inputs_memory_is_left_to_torch():
    model, memory = (
        strop.compile(Function(lambda x: x.as_strided((2,), (1,), 1) + 1)),
        torch.arange(9.0),
    )
    for start in (0, 3):
        assert model(memory[start : start + 4]).tolist() == [2, 3]
    assert "outside its operand" in str(strop.explain(model))


def test_tensors_on_another_device_go_through_aten():
    model = strop.compile(Net().eval().to("meta"))
    with on_engine(model):
        assert model(image().to("meta")).shape == (2, 5)
    assert "a tensor is on meta" in str(strop.explain(model))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_go_through_aten():
    check_call(strop.compile(Net().eval().cuda()), image().cuda(), tolerance=1e-3)


def test_sparse_tensors_and_subclasses_are_still_right():
    class Tagged(torch.Tensor):
        pass

    model, x = strop.compile(Function(lambda a, b: (a @ b).relu())), torch.randn(4, 4)
    assert_same(model(x.to_sparse(), x), (x @ x).relu())
    result = model(x.as_subclass(Tagged), x)
    assert type(result) is Tagged
    assert_same(result.as_subclass(torch.Tensor), (x @ x).relu())


def test_the_torch_compile_backend_follows_hooks_and_weights():
    model, x = Net().eval(), image()
    compiled = torch.compile(model, backend="strop")
    for change in (
        lambda: None,
        lambda: model.block.conv.weight.data.mul_(2),
        lambda: model.block.conv.register_forward_hook(lambda _module, _args, y: -y),
    ):
        change()
        with on_engine(compiled):
            assert_same(compiled(x), eagerly(model, x))
    with torch.enable_grad():
        compiled(x).sum().backward()
    assert model.head.weight.grad is not None


def test_the_backend_needs_no_import_and_no_compiler():
    script = """
import sys, torch
with torch.no_grad():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), torch.randn(3, 4)
    assert "strop" not in sys.modules
    torch.testing.assert_close(torch.compile(model, backend="strop")(x), model(x))
    import strop
    assert strop.explain(model).engine_calls == 1
    from bench import workloads
    models = workloads.Ranker(100), workloads.Embedder()
    for model, args in zip(models, [workloads.clicks(2), workloads.text(1, 8)]):
        expected = model.eval()(*args)
        torch.testing.assert_close(strop.compile(model)(*args), expected)
        report = strop.explain(model)
        assert (report.engine_calls, report.torch_ops) == (1, {}), report
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": ""}, check=True)


def test_only_modules_are_taken():
    for function in (strop.compile, strop.restore, strop.explain):
        with pytest.raises(TypeError, match="not a function"):
            function(lambda x: x)
