"""A compiled model's children run on the engine when other code calls them."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.jit._script import script
from torch.utils.checkpoint import checkpoint

import strop
from oracle import assert_same, check_call, on_engine
from strop import _private
from strop._compiler import dynamo_backend


class OwnCall(nn.Linear):
    """As Transformers' layers have."""

    def __call__(self, x):
        return super().__call__(x)


class Towers(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.encoder = nn.Sequential(OwnCall(8, 8), nn.GELU(), nn.Linear(8, 8))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers))
        self.loss = nn.Sequential(nn.Tanh())

    def encode(self, x):
        return self.encoder(x) * 2

    def refine(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x

    def forward(self, x):
        return self.refine(self.encode(x))


def pair(make=Towers):
    plain = make().eval()
    return strop.compile(copy.deepcopy(plain)), plain


def rows(count=3):
    return torch.randn(count, 8)


@pytest.fixture
def captures(monkeypatch):
    """The graphs that have been captured."""
    graphs, compile_graph = [], dynamo_backend.DynamoBackend.__call__

    def counted(self, graph, inputs):
        graphs.append(graph)
        return compile_graph(self, graph, inputs)

    monkeypatch.setattr(dynamo_backend.DynamoBackend, "__call__", counted)
    return graphs


def test_every_way_in_reaches_the_engine():
    (model, plain), x = pair(), rows()
    for use, calls in [
        (lambda m: m.encode(x), 1),
        (lambda m: m.encoder(x), 1),
        (lambda m: m.encoder[2](x), 1),
        (lambda m: m.forward(x), 3),
        (lambda m: m(x), 1),
    ]:
        with on_engine(model, calls):
            assert_same(use(model), use(plain))
    assert strop.explain(model.encoder).engine_calls == 4


def test_a_training_step_gets_eagers_gradients(with_gradients):
    (model, plain), x = pair(), rows()
    with on_engine(model):
        for each in (model, plain):
            each.loss(each.encode(x)).sum().backward()
    assert_same(*([p.grad for p in each.encoder.parameters()] for each in (model, plain)))
    assert strop.explain(model).eager_modules == {
        "loss": "it has no weights, so it is not captured by itself"
    }


def test_clips_text_features():
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    config = transformers.CLIPConfig(
        text_config=tower | {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=tower | {"image_size": 8, "patch_size": 4},
    )
    (model, plain), ids = pair(lambda: transformers.CLIPModel(config)), torch.tensor([[0, 7, 1]])
    with on_engine(model, calls=2):  # The tower and its projection.
        assert_same(model.get_text_features(ids), plain.get_text_features(ids))


def test_a_loop_over_like_layers_is_captured_once(captures):
    (model, plain), x = pair(lambda: Towers(30)), rows()
    with on_engine(model, calls=30):
        assert_same(model.refine(x), plain.refine(x))
    assert len(captures) == 1


def test_an_eager_call_starts_no_capture_in_its_children(captures):
    (model, plain), x = pair(), rows()
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        model(x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(3, 5))
    strop.compile(model, warmup=lambda: model(x))
    with pytest.warns(UserWarning, match="warm-up"):
        assert_same(model(x[0]), plain(x[0]))
    report = strop.explain(model)
    assert (report.engine_calls, report.eager_calls, list(report.eager_modules)) == (1, 3, [""])
    assert len(captures) == 1


def test_a_graph_break_leaves_it_one_call():
    class Breaking(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else -x

    model = strop.compile(nn.Sequential(OwnCall(8, 8), Breaking(8, 8), nn.Linear(8, 8)))
    check_call(model, rows())
    assert strop.explain(model).graph_breaks


def test_the_childrens_hooks_add_no_guard():
    def guards_of(model):
        def below(node):
            yield from ((node.source, check) for check in node.checks())
            for _, _, child in node.children():
                yield from below(child)

        torch.compiler.reset()
        check_call(model, rows())
        (capture,) = _private.captures_of(_private.call_hook(model)._entry)
        return {guard for guard in below(capture.guards) if guard[0].startswith("L[")}

    model, _ = pair()
    with_hooks = guards_of(model)
    for child in model.children():
        strop.restore(child)
    assert with_hooks <= guards_of(model)


def test_a_new_child_is_reached():
    model, _ = pair()
    model.encoder = nn.Sequential(nn.Linear(8, 4))
    model.layers.append(nn.Linear(8, 2))
    for module in (model.encoder, model.encoder[0], model.layers[2]):
        check_call(module, rows())


@pytest.mark.parametrize(
    "plain_again", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), strop.restore]
)
def test_copies_and_restored_models_are_plain_throughout(plain_again, captures):
    (model, plain), x = pair(), rows()
    model = plain_again(model)
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in plain.modules()]
    model.layers[0] = plain.layers[0]
    assert_same(model.forward(x), plain(x), 0)
    assert not captures


def test_a_child_outlives_its_model_and_neither_needs_the_collector():
    model, _ = pair()
    gc.disable()
    try:
        encoder, layer = model.encoder, weakref.ref(model.layers[0])
        del model
        assert layer() is None
    finally:
        gc.enable()
    check_call(encoder, rows())


def test_a_replica_of_a_child_runs_on_its_own_attributes():
    model = strop.compile(nn.Sequential(nn.LeakyReLU(0.5)))
    replica = model[0]._replicate_for_data_parallel()
    replica.negative_slope = 2.0
    assert replica(torch.tensor(-1.0)) == -2


def test_other_tracers_see_plain_children():
    (model, plain), x = pair(), rows()
    expected = plain.encoder(x)
    traced = torch.fx.symbolic_trace(model)
    assert traced.code == torch.fx.symbolic_trace(plain).code
    assert_same(torch.export.export(model, (x,)).module()(x), plain(x))
    assert_same(script(model.encoder)(x), expected)

    def with_a_break(x):
        x = model.encoder[0](x)
        torch._dynamo.graph_break()
        return model.encoder[2](model.encoder[1](x))

    assert_same(torch.compile(with_a_break, backend="eager")(x), expected)
    assert strop.explain(model).engine_calls == 0


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_child_is_repeated_as_it_ran(use_reentrant, with_gradients):
    model, plain = pair(lambda: nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Dropout())))
    x = rows().requires_grad_()
    for each in (model, plain):
        torch.manual_seed(1)
        checkpoint(each.train()[0], x, use_reentrant=use_reentrant).square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (model, plain)))
    report = strop.explain(model)
    assert (report.engine_calls, report.eager_calls) == ((1, 0) if use_reentrant else (0, 1))
    assert use_reentrant or "checkpoint" in report.eager_modules["0"]


def test_explain_names_a_child_that_ran_eagerly():
    model = strop.compile(nn.ModuleDict({"script": script(nn.Linear(8, 2))}))
    model["script"](rows())
    assert "script: it is TorchScript" in str(strop.explain(model))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_does_not_spoil_a_layer_for_other_calls():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    (model, plain), x = pair(lambda: nn.TransformerEncoder(layer, 1)), torch.randn(1, 3, 8)
    padding = torch.tensor([[False, False, True]])
    assert_same(model.forward(x, None, padding), plain(x, None, padding))
    assert strop.explain(model).eager_modules == {"layers.0": "it got a nested tensor"}
    with on_engine(model):
        assert_same(model.forward(x), plain(x))


def test_a_tuned_models_child_keeps_full_precision(monkeypatch):
    monkeypatch.setattr("strop._tuning.trials._LEAST_TURN", 0)
    plain = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).eval()
    model, data = copy.deepcopy(plain), [torch.randn(16, 256) for _ in range(2)]
    strop.tune(model, data, 0.1, "strop-int8")
    assert (model(data[0]) - plain(data[0])).abs().max() > 1e-4
    check_call(model[0], data[0])


class Pipeline:
    head = None

    def __init__(self):
        self.model = Towers().eval()
        self.encoder = self.model.encoder

    def __call__(self, x):
        return self.head(self.model.encode(x))


def test_a_pipeline_is_compiled_explained_and_restored(monkeypatch):
    monkeypatch.setattr(Pipeline, "head", nn.Linear(8, 2).eval())
    pipeline, x = Pipeline(), rows()
    expected = pipeline(x)
    assert strop.compile(pipeline, warmup=[x]) is pipeline
    with on_engine(pipeline, calls=2):
        assert_same(pipeline(x), expected)
    timed = strop.explain(pipeline, data=[x]).seconds_by_module
    assert {"model.encoder.2", "head"} <= timed.keys()
    assert strop.restore(pipeline) is pipeline
    with on_engine(pipeline, calls=0):
        assert_same(pipeline(x), expected, 0)
