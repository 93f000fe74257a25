"""`strop.inspect` and `strop.tune`."""

import copy
import json
import subprocess
import sys
import time
import warnings

import pytest
import torch
from torch import nn

import devices
import strop
from oracle import Function, assert_same, check_step
from states import Net, assert_equal_states


def mlp():
    layers = [layer for _ in range(3) for layer in (nn.Linear(64, 64), nn.GELU())]
    return nn.Sequential(nn.Embedding(2000, 64), *layers).eval()


def ids(count=6):
    return [torch.randint(2000, (2 + i, 5)) for i in range(count)]


def error(model, x):
    expected = copy.deepcopy(model)(x)
    return ((model(x) - expected).norm() / expected.norm()).item()


def outcomes(report, path=""):
    return {each.backend: each.outcome for each in report.parts[path].candidates}


class Counting(strop.Backend):
    """Runs the graph in eager, and then spoils the result."""

    def __init__(self, name, spoil=lambda result, inputs: result):
        self.name, self.spoil, self.calls = name, spoil, 0

    def build(self, module, example, dynamic_shapes):
        def call(*inputs):
            self.calls += 1
            return [self.spoil(result, inputs) for result in module(*inputs)]

        return call


class Pipeline:
    def __init__(self):
        self.encoder, self.head = mlp(), nn.Linear(64, 2)

    def __call__(self, text):
        time.sleep(0.001)
        x = self.head(self.encoder(torch.tensor([list(text.encode())])))
        return [{"label": "yes", "score": x.sigmoid().mean().item()}]


@pytest.mark.usefixtures("on_device")
def test_inspect_gives_shares_and_shapes_by_path():
    pipeline = Pipeline()
    for target, prefix in ((pipeline, ""), (lambda text: pipeline(text), "pipeline.")):
        modules = strop.inspect(target, ["abc", "hello"]).modules
        assert modules[f"{prefix}encoder.1"].shapes == {((1, 3, 64),): 1, ((1, 5, 64),): 1}
        assert 0 < modules[f"{prefix}encoder.1"].share < modules[f"{prefix}encoder"].share < 1
    assert "(root)" in repr(strop.inspect(torch.compile(mlp()), ids()))


@pytest.mark.usefixtures("on_device")
def test_tuning_leaves_buffers_modes_and_random_state():
    model = nn.Sequential(Net(), nn.Dropout())
    model[0].linear1.eval()
    data, before, state = list(torch.randn(4, 3, 4)), copy.deepcopy(model), devices.random_state()
    assert strop.tune(model, iter(data), backends=["strop"]).choices == {"": "strop"}
    assert_equal_states(model, before)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(map(torch.equal, devices.random_state(), state))


@pytest.mark.parametrize("spoil", ["always", "held out", "nan", "shape"])
@pytest.mark.usefixtures("on_device")
def test_a_wrong_backend_is_rejected(spoil):
    data = ids()
    wrong = {
        "always": lambda y, x: y * 1.001,
        "held out": lambda y, x: y + torch.equal(x[0], data[3]),
        "nan": lambda y, x: y * torch.nan,
        "shape": lambda y, x: y[:1],
    }
    model = mlp()
    report = strop.tune(model, data, backends=[Counting("wrong", wrong[spoil])])
    assert outcomes(report) == {"eager": "chosen", "wrong": "rejected"}
    assert error(model, data[3]) == 0


@pytest.mark.usefixtures("on_device")
def test_a_backend_that_fails_is_missing_or_is_slow_is_passed_over():
    def raising(kind):
        def spoil(*_):
            raise kind("because")

        return spoil

    backends = [
        Counting("broken", raising(RuntimeError)),
        Counting("absent", raising(ImportError)),
        Counting("slow", lambda y, _: time.sleep(0.01) or y),
    ]
    report = strop.tune(mlp(), ids(), backends=backends, budget_s=20)
    assert outcomes(report) == {
        "eager": "chosen",
        "broken": "failed",
        "absent": "skipped",
        "slow": "passed",
    }


@pytest.mark.usefixtures("on_device")
def test_the_budget_stops_a_backend_and_ctrl_c_leaves_a_working_model():
    model = mlp()
    report = strop.tune(
        model, ids(), backends=[Counting("stuck", lambda *_: time.sleep(3600))], budget_s=3
    )
    assert report.parts[""].candidates[1].reason == "the budget ran out"

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        strop.tune(model.train(), ids(), backends=[Counting("rude", interrupt)])
    assert (model.training, error(model, ids()[0])) == (True, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_int8_comes_from_half_precision_too(dtype, tmp_path):
    model, x = mlp().to(dtype), ids()[1]
    assert strop.tune(model, ids(), 0.05, "strop-int8").choices == {"": "strop-int8"}
    assert (model(x).dtype, strop.explain(model).fusions["int8_weight"]) == (dtype, 4)
    assert error(model, x) < 0.05
    strop.export(model, (x,), tmp_path / "model")
    assert torch.equal(strop.open(tmp_path / "model")(x), model(x))


def test_the_default_tolerance_allows_for_half_precision_and_no_more(monkeypatch):
    monkeypatch.setattr("strop._tuning.trials.PEERS", {})
    report = strop.tune(mlp().bfloat16(), ids(), budget_s=20)
    assert report.tolerance == 4 * 2**-7
    assert outcomes(report)["strop"] in ("chosen", "passed")
    assert outcomes(report)["strop-int8"] == "skipped"


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 64, 1))
        self.project = nn.Linear(64, 192)

    def forward(self, x):
        heads = self.project(self.stem(x).flatten(2).mT).unflatten(2, (3, 2, 32))
        return nn.functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))


@pytest.mark.parametrize("unit", ["widening", "twin"])
def test_bf16_covers_convolutions_and_attention(unit, instructions, tmp_path):
    instructions(unit)
    model, data = Seeing().eval(), list(torch.randn(4, 1, 3, 11, 11))
    layers = strop.tune(model, data, 0.02, "strop-bf16").parts[""].candidates[1].layers
    assert sorted(layers) == ["project.weight", *(f"stem.{i}.weight" for i in range(3))]
    assert 5e-4 < error(model, data[0]) < 0.02
    assert strop.explain(model).fusions["bf16_attention"] == 1
    strop.export(model, (data[0],), tmp_path / "model")
    opened = strop.open(tmp_path / "model")
    assert_same(opened(data[0]), model(data[0]), 5e-3)
    for each in (opened, model):
        each.project.bias.add_(1)
    with pytest.warns(match="returns to fp32"):
        assert_same(opened(data[0]), copy.deepcopy(model)(data[0]))


def test_a_saved_choice_that_was_checked_without_attention_stays_so():
    model, data = Seeing().eval(), list(torch.randn(4, 1, 3, 11, 11))
    strop.tune(model, data, 0.02, "strop-bf16")
    described = strop._tuning.choices.describe_choices(model)
    for has_attention in (True, False):
        fresh = copy.deepcopy(model)
        strop._tuning.choices.restore_choices(fresh, "", described)
        fresh(data[0])
        assert ("bf16_attention" in strop.explain(fresh).fusions) == has_attention
        described[""].pop("attends", None)


@pytest.mark.usefixtures("on_device")
def test_another_backend_keeps_the_contract():
    model, backend, x = mlp(), Counting("mine"), ids()[2]
    strop.tune(model, ids(), backends=backend)

    def is_delegated(given):
        before = backend.calls
        assert error(model, given) < 1e-5
        return backend.calls > before

    assert is_delegated(x)
    assert not is_delegated(torch.randint(2000, (99, 5)))
    assert not is_delegated(x[0])
    if not x.is_cuda:  # There a bad index would end the process's use of the GPU.
        with pytest.raises(IndexError):
            model(x + 2000)
    handle = model[2].register_forward_hook(lambda module, args, y: y * 2)
    assert not is_delegated(x)
    handle.remove()
    assert is_delegated(x)
    model[1].bias.data.add_(1)
    with pytest.warns(match="weights have changed"):
        assert not is_delegated(x)


@pytest.mark.parametrize("name", devices.PEERS)
@pytest.mark.usefixtures("on_device")
def test_the_peers(name):
    if name != "inductor":
        pytest.importorskip(name)
    model = mlp()
    report = strop.tune(
        model, [torch.randint(2000, (3, 5)) for _ in range(2)], backends=name, budget_s=600
    )
    assert report.choices == {"": name}, report
    assert error(model, torch.randint(2000, (3, 5))) < 1e-5


@pytest.mark.parametrize(("precision", "layers", "least"), [("int8", 4, 2e-3), ("bf16", 3, 2e-4)])
def test_a_lossy_choice_lasts_while_the_weights_do(precision, layers, least):
    model, twin, x = mlp(), strop.compile(mlp()), ids()[1]
    report = strop.tune(model, ids(), 0.05, f"strop-{precision}")
    assert len(report.parts[""].candidates[1].layers) == layers
    model[1].weight.data.mul_(1)  # A write that changes nothing.
    assert least < error(model, x) < 0.05
    assert strop.explain(model).fusions[f"{precision}_weight"] >= layers
    assert error(twin, x) < 1e-5
    model[5].bias.data.add_(0.1)
    with pytest.warns(match="returns from strop-.* to fp32"):
        assert error(model, x) < 1e-5


def test_a_tuned_model_trains_in_full_precision():
    model = mlp()
    strop.tune(model, ids(), 0.05, "strop-int8")
    check_step(model, ids()[0])


def test_a_sensitive_layer_stays_in_fp32():
    model = mlp()
    model[1].bias[0] = 1000  # An outlier, beside which the next layer's inputs round to nothing.
    model[3].weight[:, 0] = 0
    report = strop.tune(model, ids(), 0.02, "strop-int8")
    assert set(report.parts[""].candidates[1].layers) == {"0.weight", "1.weight", "5.weight"}
    assert outcomes(strop.tune(model, ids(), 1e-5, "strop-int8"))["strop-int8"] == "rejected"
    assert error(model, ids()[0]) == 0


def test_a_metric_replaces_the_error():
    report = strop.tune(
        mlp(), ids(), 0, "strop-int8", metric=lambda a, b: float(a.shape != b.shape)
    )
    assert report.choices == {"": "strop-int8"}


def test_lossy_backends_are_not_tried_unasked_on_labels(monkeypatch):
    monkeypatch.setattr("strop._tuning.trials.PEERS", {})
    model = mlp()
    found = outcomes(strop.tune(lambda x: model(x).argmax(-1), ids(), budget_s=15), "model")
    assert (found["strop-int8"], found["strop-bf16"]) == ("skipped", "skipped")


@pytest.mark.usefixtures("on_device")
def test_the_children_of_what_cannot_be_captured_are_tuned():
    class Opaque(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([mlp()])

        @torch.compiler.disable
        def forward(self, x):
            return self.blocks[0](x)

    assert strop.tune(Opaque(), ids(), backends="strop").choices == {
        "": "eager",
        "blocks.0": "strop",
    }


def test_objectives():
    model = nn.Sequential(*(nn.ReLU() for _ in range(300)))  # The engine is many times as fast.
    later = Counting("later")
    first = strop.tune(
        model, [torch.randn(1, 8)] * 2, backends=["strop", later], objective="first", budget_s=60
    )
    assert (first.choices, later.calls) == ({"": "strop"}, 0), first

    def slow_when_large(x):
        time.sleep(0.002 if len(x) <= 4 else 0.3)
        return model(x)

    options = {
        "backends": "eager",
        "objective": "throughput",
        "max_latency_s": 0.25,
        "budget_s": 60,
    }
    report = strop.tune(slow_when_large, [torch.randn(2, 8)], **options)
    assert list(report.seconds_by_batch) == [1, 2, 4, 8]
    assert report.batch_size in (2, 4)


def test_choices_travel_in_a_checkpoint(tmp_path, monkeypatch):
    def parent():
        return nn.ModuleDict({"a": nn.DataParallel(nn.Sequential(mlp())), "b": mlp(), "c": mlp()})

    source, backend, x, path = parent(), Counting("travelling"), ids()[0], tmp_path / "file"
    strop.tune(source["a"].module[0], ids(), 0.05, "strop-int8")
    strop.tune(source["b"], ids(), backends=backend)
    strop.tune(source["c"], ids(), 0.05, "strop-bf16")
    strop.save({"model": source}, path)
    model = parent()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        strop.load(model, path, device_map={"c": "meta"})
    assert_same(model["a"](x), source["a"](x), 0)
    before = backend.calls
    assert error(model["b"], x) < 1e-5 and backend.calls == before + 1

    with pytest.warns(match="checked on other weights"):
        strop.load(parent().double(), path)
    monkeypatch.setattr("strop._tuning.choices.hardware", lambda: "another machine")
    with pytest.warns(match="this is another machine") as said:
        strop.load(model, path)
    assert any("'b' runs on strop" in str(each.message) for each in said)
    assert_same(model["c"](x), source["c"](x), 0)


def test_export_ships_lossy_choices_and_names_the_others(tmp_path):
    model, x, path = nn.Sequential(mlp()), ids()[3], tmp_path / "file"
    strop.tune(model[0], ids(), 0.05, "strop-int8")
    strop.export(model, x, path)
    opened = strop.open(path)
    assert_same(opened(x), model(x), 0)
    opened.load_state_dict((other := nn.Sequential(mlp())).state_dict())
    with pytest.warns(match="returns to fp32"):
        assert_same(opened(x), other(x))
    strop.export(opened, path)
    assert_same(strop.open(path)(x), other(x))
    strop.tune(model[0], ids(), backends=Counting("local"))
    with pytest.warns(match="'0' was tuned to run on local"):
        strop.export(model, x, path)


@pytest.mark.usefixtures("on_device")
def test_the_report_as_a_table_json_and_a_page(tmp_path):
    name = "<script>x"
    model = nn.Sequential()
    model.add_module(name, mlp())
    report = strop.tune(
        model, ids(), backends=["strop", Counting(name, lambda y, _: y * torch.nan)], budget_s=15
    )
    assert "rejected" in repr(report)
    report.write_json(tmp_path / "a.json")
    facts = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert (facts["choices"], facts["held_out_calls"]) == (report.choices, 3)
    report.write_html(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert "<script" not in page and page.count("&lt;script&gt;x") > 2 and "http" not in page


SCRIPT = """
import sys, time, torch, strop
class Slow(torch.nn.Linear):
    def forward(self, x, *, scale):
        return super().forward(x).relu() * scale
model, x = Slow(512, 512), torch.randn(256, 512)
with torch.set_grad_enabled(len(sys.argv) > 2):
    expected, start = model(x, scale=2), time.time()
    while time.time() < start + 1.5:
        torch.testing.assert_close(model(x, scale=2), expected, atol=1e-3, rtol=1e-3)
print(__name__, sys.argv[1:], strop.explain(model).engine_calls > 0)
"""


@pytest.mark.parametrize("flags", [[], ["--tune", "--budget", "8"]])
def test_a_script_runs_unchanged(tmp_path, flags):
    (tmp_path / "serve.py").write_text(SCRIPT)
    arguments = ["--tune"] if flags else ["--tune", "with gradients"]
    done = subprocess.run(
        [sys.executable, "-m", "strop", *flags, tmp_path / "serve.py", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith(f"__main__ {arguments}")
    assert "tuned Slow" in done.stderr if flags else done.stdout.endswith("True\n")


def test_the_candidates_on_cuda(on_device):
    if on_device.type != "cuda":
        pytest.skip("it needs a GPU")
    model, data = mlp(), ids()
    assert list(outcomes(strop.tune(model, data, budget_s=300))) == ["eager", "strop", "inductor"]
    assert error(model, data[0]) < 1e-4


def test_another_backend_never_hides_a_bad_id():
    class Wrapping(strop.Backend):
        """As ONNX Runtime does, it takes a negative id from the table's end."""

        name = "wrapping"

        def build(self, module, example, dynamic_shapes):
            for node in module.body.graph.nodes:
                if node.target is nn.functional.embedding:
                    node.target = lambda ids, table, *_: table[ids]
            module.body.recompile()
            return module

    def shifted(x):
        x = x.clone()
        x.sub_(1)
        return x

    model, data = nn.Sequential(Function(shifted), mlp()), [x + 1 for x in ids()]
    assert strop.tune(model, data, backends=Wrapping()).choices == {"": "wrapping"}
    with pytest.raises(IndexError):
        model(0 * data[1])
    assert error(model, data[1]) < 1e-5


@pytest.mark.usefixtures("on_device")
def test_tuning_and_loading_keep_what_compile_was_told(tmp_path):
    model, data = mlp(), ids()
    strop.compile(model, warmup=data[:2], zero_padding=True)
    strop.tune(model, data, backends="strop")
    strop.save(model, tmp_path / "tuned")
    strop.load(model, tmp_path / "tuned")
    model(torch.randint(2000, (2, 3, 4)))
    assert "unlike those of the warm-up" in str(strop.explain(model).eager_reasons)
    assert model._compiled_call_impl._zeroes_padding
