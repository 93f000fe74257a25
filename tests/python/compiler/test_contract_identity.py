"""The same-module contract: looks, structure, hooks and copies."""

import copy
import gc
import inspect
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import strop
from nets import Block, Net, image, warmed
from oracle import Function, assert_same, check_call, eagerly, on_engine

pytestmark = pytest.mark.usefixtures("on_device")


def looks(model):
    visited = []
    model.apply(visited.append)
    return {
        "type": type(model),
        "text": repr(model),
        "signature": inspect.signature(model.forward),
        "attributes": set(dir(model)),
        "state": list(model.state_dict()),
        "parameters": [(name, id(p)) for name, p in model.named_parameters()],
        "buffers": [(name, id(b)) for name, b in model.named_buffers()],
        "modules": [(name, id(m)) for name, m in model.named_modules()],
        "visited": visited,
        "items": [model[i] for i in range(len(model))] if isinstance(model, nn.Sequential) else [],
    }


@pytest.mark.parametrize(
    "make", [Net, lambda: nn.Sequential(Block(), nn.ReLU(), nn.Conv2d(16, 2, 1))]
)
def test_looks_the_same(make):
    model = make().eval()
    before = looks(model)
    assert strop.compile(model) is model
    check_call(model, image())
    assert looks(model) == before
    assert strop.restore(model) is model
    assert looks(model) == before
    assert set(vars(model)) == set(vars(make()))


def test_restore_makes_every_part_eager():
    parent = nn.Sequential(warmed())
    strop.restore(strop.compile(parent))
    parent(image())
    report = strop.explain(parent)
    assert (report.engine_calls, report.eager_calls) == (0, 0)
    assert not any(torch._C._is_cow_tensor(p) for p in parent.parameters())


def test_compiling_twice_is_compiling_once():
    model = warmed()
    calls = strop.explain(model).engine_calls
    check_call(strop.compile(model), image())
    assert strop.explain(model).engine_calls == calls + 1


def test_a_dropped_model_is_freed():
    model = warmed()
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


class Negate(nn.ReLU):
    def forward(self, x):
        return -x


CHANGES = {
    "replace a child": lambda m: setattr(m.block, "act", nn.Tanh()),
    "replace a child by its like": lambda m: setattr(
        m.block, "conv", nn.Conv2d(16, 16, 3, padding=1)
    ),
    "add an adapter": lambda m: setattr(m, "head", Adapter(m.head)),
    "change an attribute": lambda m: setattr(m, "gain", -3.0),
    "change a child's attribute": lambda m: setattr(m.block.norm, "eps", 0.5),
    "change an item of a list": lambda m: m.shifts.__setitem__(0, 5),
    "switch one child's mode": lambda m: m.block.norm.train(),
    "remove a bias": lambda m: setattr(m.head, "bias", None),
    "parametrize": lambda m: nn.utils.parametrize.register_parametrization(
        m.block.conv, "weight", Doubled()
    ),
    "patch an instance's forward": lambda m: setattr(m.block.act, "forward", torch.sin),
    "change a child's class": lambda m: setattr(m.block.act, "__class__", Negate),
    "change the memory format": lambda m: m.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
def test_follows_a_change(change):
    model = warmed()
    CHANGES[change](model)
    check_call(model, image())


def test_follows_a_change_to_a_class(monkeypatch):
    model = warmed()
    monkeypatch.setattr(Block, "forward", lambda self, x: self.conv(x))
    for _ in range(3):
        check_call(model, image())
    # Reloading a notebook's code does this.
    Block.forward.__code__ = (lambda self, x: -self.conv(x)).__code__
    check_call(model, image())


MEMBERS = {
    "forward": lambda _, x: x - 1,
    "method": lambda _, x: x * 5,
    "gain": property(lambda _: 7),
    "static": staticmethod(lambda x: x * 11),
    "of_class": classmethod(lambda _, x: x * 13),
    "__call__": lambda _, x: x * 17,
    "factor": 19,
    "of_name": staticmethod(lambda x: x * 23),
}


@pytest.mark.parametrize("base", [nn.Module, object])
def test_follows_a_change_to_any_member_of_a_class(base):
    class Part(base):
        factor = 2
        gain = property(lambda _: 3)
        static = staticmethod(lambda x: x + 2)
        of_class = classmethod(lambda _, x: x + 3)
        of_name = staticmethod(lambda x: x + 4)

        def method(self, x):
            return x + 1

        def forward(self, x):
            return x.sin()

        def __call__(self, x):
            return x.cos()

    class Whole(nn.Module):
        def forward(self, x):
            part = self.part
            y = part.of_class(part.static(part.method(part.forward(x))))
            return y * part.gain * part.factor + part(x) + Part.of_name(x)

    for name, member in MEMBERS.items():
        torch.compiler.reset()
        model, x = Whole(), torch.randn(3)
        model.part = Part()
        check_call(strop.compile(model), x)
        setattr(Part, name, member)
        assert_same(model(x), Whole.forward(model, x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_follows_a_cast(dtype):
    model = warmed()
    check_call(
        model.to(dtype), image().to(dtype), tolerance=1e-2 if dtype == torch.bfloat16 else 1e-5
    )
    check_call(model.float(), image())


def test_follows_a_cast_that_the_inputs_do_not_show():
    model = strop.compile(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2)))
    for _ in range(3):
        check_call(model, torch.arange(5))
    assert check_call(model.double(), torch.arange(5)).dtype == torch.float64


@pytest.mark.parametrize("path", ["", "block", "block.conv"])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_fires_once_a_call_while_it_is_there(path, kind):
    model, plain, x = warmed(), Net().eval(), image()
    plain.load_state_dict(model.state_dict())
    before = plain(x)
    seen = []

    def double(_module, args, result=None):
        return args[0] * 2 if result is None else result * 2

    def note(module, args, result=None):
        seen.append(args[0].sum())
        return double(module, args, result)

    handle = getattr(model.get_submodule(path), kind)(note)
    getattr(plain.get_submodule(path), kind)(double)
    for count in (1, 2):
        with on_engine(model):
            assert_same(model(x), plain(x))
        assert len(seen) == count
    handle.remove()
    with on_engine(model):
        assert_same(model(x), before)
    assert len(seen) == 2


def test_a_hook_that_keeps_a_growing_list_ends_up_between_programs():
    model, seen = warmed(), []
    model.block.conv.register_forward_hook(lambda _module, _args, result: seen.append(result))
    with on_engine(model, calls=20):
        for _ in range(20):
            model(image())
    captures = len(strop.explain(model).recompiles)
    x = image()
    with on_engine(model, calls=5):
        results = [model(x) for _ in range(5)]
    assert len(seen) == 25
    assert len(strop.explain(model).recompiles) == captures
    strop.restore(model)
    assert_same((results[-1], seen[-1]), (model.forward(x), model.block.conv.forward(x)))


def test_a_global_hook_fires_for_every_module():
    model, names = warmed(), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: names.append(type(m))):
        eagerly(model, image())
        expected, names[:] = names[:], []
        with on_engine(model):
            model(image())
    assert names == expected


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
@pytest.mark.parametrize("make", [Net, lambda: nn.GRU(8, 4)])
def test_a_copy_is_plain_and_independent(duplicate, make):
    model = strop.compile(make().eval())
    x = image() if isinstance(model, Net) else torch.randn(3, 2, 8)
    before = check_call(model, x)
    twin = duplicate(model)
    assert_same(twin(x), before)
    assert strop.explain(twin).engine_calls == 0
    for parameter in twin.parameters():
        parameter.mul_(2)
    check_call(strop.compile(twin), x)
    assert_same(check_call(model, x), before)


def test_a_replica_runs_on_its_own_attributes():
    model = strop.compile(Function(torch.sin))
    replica = model._replicate_for_data_parallel()
    replica.function = torch.cos
    assert_same(replica(torch.zeros(2)), torch.ones(2))


def test_an_average_of_it_is_right():
    model, x = warmed(), image()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    strop.compile(average.module)
    for _ in range(3):
        model.block.conv.weight.add_(0.1)
        average.update_parameters(model)
        check_call(average.module, x)
    assert not torch.allclose(average(x), check_call(model, x))


def test_a_method_that_calls_the_model_reaches_the_engine():
    model = warmed()
    with on_engine(model, calls=2):
        model.both_ways(image())
    with on_engine(model, calls=2):  # Its two children.
        model.forward(image())


def test_a_compiled_child_of_a_compiled_parent():
    parent = strop.compile(nn.Sequential(warmed(), nn.Tanh()))
    check_call(parent, image())
    check_call(parent[0], image())


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) + 1


def test_a_compiled_child_with_its_own_call_joins_its_parents_program():
    parent = strop.compile(nn.Sequential(strop.compile(OwnCall(3, 3)), nn.Tanh()))
    check_call(parent, torch.randn(2, 3))
    assert len(strop.explain(parent).programs) == 1


def test_torch_tools_still_see_the_plain_module():
    from torch.utils.flop_counter import FlopCounterMode

    model, x = warmed(), image()
    expected = eagerly(model, x)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)
    assert_same(torch.fx.symbolic_trace(model)(x), expected)
    assert_same(torch.compile(model, backend="eager")(x), expected)
    assert_same(torch.vmap(model)(x[:, None])[:, 0], expected)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() > 0
