"""`strop.export` and `strop.open`."""

import copy
import json
import pickle
from collections import namedtuple

import pytest
import torch
import transformers
from torch import nn

import strop
import versions
from oracle import Function, assert_same
from scorer import Scorer, batch
from states import Net, Tied, assert_equal_states

pytestmark = pytest.mark.filterwarnings("error:the exported model")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def shipped(model, args, path, **options):
    model = model.eval() if isinstance(model, nn.Module) else Function(model)
    assert strop.export(model, args, path, **options).torch_ops == {}
    return strop.open(path)


def test_an_opened_file_is_the_same_model(path):
    model = Tied()
    opened = shipped(nn.DataParallel(strop.compile(model)), torch.tensor([[1]]), path)
    assert_equal_states(opened, model)
    assert opened.head.weight is opened.embed.weight
    assert dict(opened.named_buffers()).keys() == {"low", "high"}
    ids = torch.randint(9, (5, 3)).T
    for each in (opened, copy.deepcopy(opened), pickle.loads(pickle.dumps(opened))):
        with torch.enable_grad():
            assert_same(each(ids=ids), model(ids))
        assert strop.explain(each).engine_calls == 1
    strop.load(other := Tied(), path)
    assert_equal_states(other, model)


def test_an_opened_file_follows_its_weights_and_can_be_shipped_again(path):
    model, other = (nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).eval() for _ in range(2))
    x = torch.randn(2, 2, 6, 7)
    opened = shipped(model, x[:1, :, :5], path)
    assert_same(opened(x), model(x))
    opened.load_state_dict(other.state_dict())
    assert_same(strop.compile(opened)(x), other(x))
    assert_same(shipped(opened, None, path)(x), other(x))


def branching(x):
    y = x.squeeze() * (2 if x.shape[1] > 1 else 3)
    return y + 1 if x.shape[0] == 1 else y


@pytest.mark.parametrize("example", [(1, 1), (1, 4), (3, 4)])
def test_sizes_go_down_to_one_whatever_the_model_does_there(path, example):
    opened = shipped(branching, torch.randn(example), path)
    for sizes in [(1, 1), (1, 7), (7, 1), (5, 6)]:
        x = torch.randn(sizes)
        assert_same(opened(x), branching(x))


def test_a_size_that_the_trace_does_not_cover_is_refused(path):
    opened = shipped(lambda x: x * 2 if len(x) <= 5000 else x, torch.ones(3), path)
    with pytest.raises(RuntimeError, match=r"where args_0.size\(0\) is at most 5000, got 6000"):
        opened(torch.ones(6000))


def larger_of(x, y):
    z = x.new_zeros(max(x.shape[0], y.shape[0]), max(x.shape[1], 6))
    z[: x.shape[0], : x.shape[1]] = x
    z[: y.shape[0], 0] += y
    return z


@pytest.mark.skipif(not versions.is_from(2, 14), reason="it takes more programs than a file holds")
def test_both_sides_of_a_max_are_covered(path):
    opened = shipped(larger_of, (torch.ones(2, 3), torch.ones(4)), path)
    for rows, cols, length in [(2, 2, 3), (5, 2, 3), (3, 9, 3), (5, 7, 2), (2, 8, 7)]:
        call = torch.randn(rows, cols), torch.randn(length)
        assert_same(opened(*call), larger_of(*call))


def test_an_example_may_be_any_mapping_and_stays_as_it_is(path):
    def annotate(features):
        features["twice"] = features.ids * 2
        return features

    example = transformers.BatchEncoding({"ids": torch.ones(2, 3)})
    opened = shipped(annotate, (example,), path)
    assert list(example) == ["ids"]
    assert_same(opened(example), {"ids": torch.ones(2, 3), "twice": torch.full((2, 3), 2.0)})


@pytest.mark.parametrize(
    "name", ['a"b', "it's", "a\\b", "\x1b[31m", "<b> c", "class", "a[0]", "x,(é)"]
)
def test_a_module_may_have_any_name(path, name):
    model, x = nn.Sequential(), torch.randn(2, 4)
    model.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    opened = shipped(model, x, path)
    assert_equal_states(opened, model)
    assert_same(opened(x), model(x))
    assert "\x1b" not in str(strop.inspect(model, [x]))
    for each in (opened, strop.compile(model)):
        report = strop.explain(each, data=[x])
        assert f"{name}.0" in report.seconds_by_module
        assert "\x1b" not in str(report)


def test_a_size_that_python_fixes_is_reported(path):
    with pytest.warns(match="only the size 3 in dimension 0"):
        strop.export(Function(lambda x: sum(x[i] for i in range(len(x)))), torch.ones(3), path)


def test_a_model_that_adapts_to_its_sizes_is_left_as_it_was(path):
    class Adapting(nn.Module):
        window = 4

        def forward(self, x):
            self.window = min(self.window, x.shape[1])
            return x[:, : self.window] * 2

    model = Adapting()
    strop.export(model, torch.ones(2, 6), path)
    assert model.window == 4


def test_an_encoder_zeroes_its_padding_as_in_eager(path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def call(*lengths):
        mask = torch.arange(max(lengths) + 1) >= torch.tensor(lengths)[:, None]
        return {"src": torch.randn(*mask.shape, 8), "src_key_padding_mask": mask}

    opened = shipped(model, call(3), path)
    for given in (call(2), call(5, 1, 3)):
        assert_same(opened(**given), model(**given))


Pair = namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, x, extra, scale=1, *, flag=False):
        y = x * scale + extra["a"][0] - extra["b"]
        return {
            "pair": Pair(y, y[1:]),
            "list": [x, None, "text"],
            "rows": x.shape[0],
            "max": y.max(0),
        }


def test_inputs_and_results_keep_their_structure(path):
    def extra(n):
        return {"a": [torch.randn(n, 2)], "b": torch.randn(2)}

    opened = shipped(Nested(), (torch.randn(3, 2), extra(3), 2), path, kwargs={"flag": True})
    x, more = torch.randn(5, 2), extra(5)
    actual = opened(x, extra=dict(reversed(more.items())), scale=2)
    assert_same(actual, Nested()(x, more, 2))
    assert (type(actual["pair"]).__name__, actual["max"].indices.shape) == ("Pair", (2,))
    for call, message in [
        (lambda: opened(x, more, 3), "exported for scale=2"),
        (lambda: opened(x), "'extra' is missing"),
        (lambda: opened(x, {"a": more["a"]}), "must have the items"),
        (lambda: opened(x.double(), more), "input 'x' is float64"),
        (lambda: opened(x[:4], more), r"input 'extra.a.0' is float32\[5, 2\]"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()


def test_a_hugging_face_model_gives_its_own_kind_of_result(path):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    opened = shipped(model, {"input_ids": torch.randint(50, (1, 5))}, path)
    for sizes in [(1, 1), (3, 1), (2, 9)]:
        ids = torch.randint(50, sizes)
        assert type(opened(ids)) is type(model(ids))
        assert_same(opened(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (lambda: nn.LSTM(3, 4, batch_first=True), [(2, 5, 3), (1, 1, 3), (4, 9, 3)]),
        (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), [(1, 2, 4, 4), (3, 1, 1, 7)]),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), [(1, 4, 8), (3, 1, 8)]),
    ],
)
def test_layers_that_tracing_would_take_apart(path, model, sizes):
    model = model()
    opened = shipped(model, torch.randn(sizes[0]), path)
    for each in sizes:
        x = torch.randn(each)
        assert_same(opened(x), model(x))


@pytest.mark.parametrize("rows", [1, 4])
def test_feature_transforms_are_shipped(path, rows):
    model = Scorer()
    opened = shipped(model, (batch(rows, 9),), path)
    for given in (batch(1, 0), batch(1, 1), batch(50), batch(0)):
        assert_same(opened(given), model(given))


def test_a_program_of_torch_export(path, tmp_path):
    model, rows = Net().eval(), torch.export.Dim("rows", max=40)
    even, program = (
        torch.export.export(model, (torch.randn(6, 4),), dynamic_shapes=({0: size},))
        for size in (2 * rows, rows)
    )
    torch.export.save(program, tmp_path / "a.pt2")
    for each, refused in ((even, (7, 82)), (torch.export.load(tmp_path / "a.pt2"), (41,))):
        strop.export(each, path)
        opened, x = strop.open(path), torch.randn(10, 4)
        assert_equal_states(opened, model)
        assert_same(opened(x=x), model(x))
        for bad in refused:
            with pytest.raises(RuntimeError, match="size"):
                opened(torch.randn(bad, 4))


def test_dynamic_shapes_can_hold_sizes_fixed(path):
    opened = shipped(Net(), torch.randn(3, 4), path, dynamic_shapes={"x": None})
    with pytest.raises(RuntimeError, match=r"expected float32\[3, 4\]"):
        opened(torch.randn(2, 4))


def test_it_says_which_ops_need_libtorch(path):
    model, x = Function(lambda x: x[x > 0].sort()[0] * 2), torch.randn(20)
    with pytest.warns(match="needs libtorch for .*aten.sort"):
        assert "aten.sort.default" in strop.export(model, x[:9], path).torch_ops
    assert_same(strop.open(path)(x), model(x))


def test_a_model_that_changes_itself_is_refused_and_left_alone(path):
    model = Net()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"changes 'inner\.norm\..*eval"):
        strop.export(model, torch.randn(3, 4), path)
    assert_equal_states(model, before)
    assert not path.exists()


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten._print.default", "c10d.send.default"]
)
def test_a_file_may_name_only_pure_ops(path, op):
    with pytest.warns(match="libtorch"):
        strop.export(Function(lambda x: x.cummax(0)[0]), torch.randn(3), path)
    file = strop._C.Checkpoint(path)
    metadata = file.metadata()
    program = json.loads(metadata["strop.program"].replace("aten.cummax.default", op))
    strop._C.save_tensors(path, [], metadata | {"strop.program": json.dumps(program)}, int)
    with pytest.raises(strop.LoadError, match=f"{op}: a file may only name"):
        strop.open(path)


def test_a_checkpoint_has_no_program(path):
    strop.save(Net(), path)
    with pytest.raises(strop.LoadError, match="no program"):
        strop.open(path)


def test_children_keep_their_numbers_and_a_replaced_one_is_refused(path):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 3)), torch.ones(1, 2)
    opened = shipped(model, x, path)
    assert torch.equal(opened[2].weight, model[2].weight) and len([*opened]) == 2
    with pytest.raises(IndexError, match="only those with state"):
        opened[1]
    own = opened[2]
    setattr(opened, "2", nn.Linear(2, 3))
    with pytest.raises(TypeError, match=r"holds '2\.\w+' has been replaced"):
        opened(x)
    setattr(opened, "2", own)
    assert_same(opened(x), model(x))


@pytest.mark.parametrize("is_first", [True, False])
def test_torchs_own_export_works_before_and_after(is_first, tmp_path):
    torch._export.utils._collect_all_valid_cia_ops_for_aten_namespace.cache_clear()
    model, x = nn.Upsample(scale_factor=2, mode="nearest-exact"), torch.randn(2, 3, 4)
    steps = [
        lambda: strop.export(model, x, tmp_path / "model"),
        lambda: torch.export.export(model, (x,)).run_decompositions(),
    ]
    for step in steps if is_first else steps[::-1]:
        step()
    assert torch.ops.aten._upsample_nearest_exact1d.default in torch.export.default_decompositions()
    assert_same(strop.open(tmp_path / "model")(x), model(x))
