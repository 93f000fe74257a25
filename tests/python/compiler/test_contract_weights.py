"""The same-module contract: however a weight or a buffer changes, the next call uses it."""

import copy
import operator
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import strop
from devices import cpu_only
from nets import Net, image, warmed
from oracle import assert_same, check_call, on_engine

TENSORS = ["block.conv.weight", "block.conv.bias", "head.weight", "block.norm.running_mean"]


def expect_change(model, change):
    """The oracle is a twin that got the same change, so that nothing else touches the weights."""
    twin, x = Net().eval(), image()
    twin.load_state_dict({key: value.clone() for key, value in model.state_dict().items()})
    last = model(x)
    for _ in range(2):
        for each in (model, twin):
            torch.manual_seed(len(str(last)) + int(last.abs().sum() * 1000))
            change(each)
        with on_engine(model):
            result = model(x)
        assert_same(result, twin(x))
        assert not torch.allclose(result, last)
        last = result


def rebind(model, name, tensor):
    path, _, leaf = name.rpartition(".")
    fresh = torch.randn_like(tensor)
    setattr(
        model.get_submodule(path),
        leaf,
        nn.Parameter(fresh) if isinstance(tensor, nn.Parameter) else fresh,
    )


def step_fused(_model, _name, tensor):
    tensor.grad = torch.randn_like(tensor)
    torch.optim.AdamW([tensor], lr=0.1, fused=True).step()


def through_numpy(_model, _name, tensor):
    tensor.detach().numpy()[...] += 0.5


WAYS = {
    "in place": lambda m, n, t: t.add_(0.5),
    "through data": lambda m, n, t: t.data.add_(0.5),
    "through a view": lambda m, n, t: t.data.view(-1)[::2].add_(0.5),
    "assign data": lambda m, n, t: setattr(t, "data", torch.randn_like(t)),
    "out": lambda m, n, t: torch.add(t, 0.5, out=t.data),
    "foreach": lambda m, n, t: torch._foreach_add_([t.data], 0.5),
    "storage": lambda m, n, t: t.untyped_storage().copy_(torch.randn_like(t).untyped_storage()),
    "rebind": rebind,
    "fused optimizer": step_fused,
    "numpy": through_numpy,
}
MARKS = {"numpy": cpu_only("numpy cannot reach a GPU's memory")}


@pytest.mark.parametrize("way", [pytest.param(x, marks=MARKS.get(x, ())) for x in WAYS])
@pytest.mark.usefixtures("on_device")
def test_uses_a_changed_tensor(way):
    model = warmed()
    for name in TENSORS:
        expect_change(model, lambda m, name=name: WAYS[way](m, name, operator.attrgetter(name)(m)))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.usefixtures("on_device")
def test_uses_values_loaded_through_a_plain_parent(assign):
    def load(model):
        state = {f"0.0.{key}": value.clone() for key, value in Net().state_dict().items()}
        nn.Sequential(nn.Sequential(model)).load_state_dict(state, assign=assign)

    expect_change(warmed(), load)


@pytest.mark.parametrize("exported_first", [False, True])
def test_sees_writes_through_a_numpy_array_that_is_kept(exported_first):
    model = Net().eval() if exported_first else warmed()
    array = model.block.conv.weight.detach().numpy()
    strop.compile(model)
    for _ in range(3):
        check_call(model, image())
        array += 0.5


def test_sees_writes_to_memory_that_numpy_owns():
    model = Net().eval()
    array = model.block.conv.weight.detach().numpy().copy()
    model.block.conv.weight = nn.Parameter(torch.from_numpy(array))
    strop.compile(model)
    for _ in range(2):
        check_call(model, image())
        array += 0.5
        assert (model.block.conv.weight.detach().numpy() == array).all()


def fill(tensor, value):
    torch.set_num_threads(1)
    tensor.fill_(value)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_sees_another_process_write_to_shared_memory():
    model = warmed().share_memory()
    check_call(model, image())
    weight = model.block.conv.weight.detach()
    writer = torch.multiprocessing.get_context("fork").Process(target=fill, args=(weight, 0.25))
    writer.start()
    writer.join()
    assert (weight == 0.25).all()
    check_call(model, image())


def test_weights_mapped_from_a_file_are_watched(tmp_path):
    save_file(Net().state_dict(), tmp_path / "net.safetensors")
    model = Net().eval()
    model.load_state_dict(load_file(tmp_path / "net.safetensors"), assign=True)
    strop.compile(model)(image())
    assert torch._C._is_cow_tensor(model.block.conv.weight)
    expect_change(model, lambda m: m.block.conv.weight.data.add_(0.5))


@pytest.mark.usefixtures("on_device")
def test_two_models_that_share_a_weight_both_see_a_write():
    first, second = warmed(), warmed()
    second.block.conv.weight = first.block.conv.weight
    for _ in range(2):
        first.block.conv.weight.data.mul_(2)
        check_call(first, image())
        check_call(second, image())


@pytest.mark.usefixtures("on_device")
def test_a_weight_computed_from_parameters_follows_each():
    model = strop.compile(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)))
    for parameter in model.parameters():
        check_call(model, torch.randn(1, 4, 9))
        parameter.data.add_(0.5)
    check_call(model, torch.randn(1, 4, 9))


def test_convolutions_keep_a_copy_of_their_weights_and_linear_layers_do_not():
    assert strop.explain(warmed()).weight_bytes > 0
    model = strop.compile(nn.Linear(64, 64))
    check_call(model, torch.randn(32, 64))
    assert strop.explain(model).weight_bytes == 0


class InputMajor(nn.Module):
    """Its weights have an input to a row, as GPT-2's do."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = (
            nn.Parameter(torch.randn(sizes) / 32) for sizes in ((width, 1024), (1024, width))
        )

    def forward(self, x):
        return (x @ self.up).tanh() @ self.down


def test_programs_share_one_transposed_copy_that_follows_the_weights():
    model = strop.compile(InputMajor(1024))
    for rows in (8, 9, 1):
        check_call(model, torch.randn(rows, 1024))
    report = strop.explain(model)
    assert (report.fusions["transposed_weight"], report.weight_bytes) == (4, 8 << 20)
    for change in (lambda: model.up.data.mul_(2), lambda: model.down.detach().numpy().fill(0.5)):
        change()
        for rows in (8, 9):
            check_call(model, torch.randn(rows, 1024))


@pytest.mark.parametrize(("width", "rows", "is_shared"), [(512, 8, 0), (1024, 1, 0), (1024, 8, 1)])
def test_no_transposed_copy_is_made_where_it_would_not_pay(width, rows, is_shared):
    model = strop.compile(InputMajor(width).share_memory() if is_shared else InputMajor(width))
    check_call(model, torch.randn(rows, width))
    assert strop.explain(model).weight_bytes == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_unaligned_weight_is_read_where_it_lies(dtype, tmp_path):
    size = 1024 * 512 * dtype.itemsize
    (tmp_path / "weights").write_bytes(bytes(size + 1))
    memory = torch.UntypedStorage.from_file(str(tmp_path / "weights"), False, size + 1)[1:]
    weight = torch.empty(0, dtype=dtype).set_(memory, 0, (1024, 512)).normal_(0, 0.05)
    model = nn.Sequential(nn.Embedding(1024, 512), nn.Linear(512, 1024, bias=False))
    model[0].weight = model[1].weight = nn.Parameter(weight)
    plain = copy.deepcopy(model)
    strop.compile(model)
    for count in (1, 3, 70):
        ids = torch.randint(1024, (count,))
        with on_engine(model):
            assert_same(model(ids), plain(ids), max(torch.finfo(dtype).eps, 1e-5))
    assert model[0].weight.data_ptr() % 2 == 1


def test_an_unaligned_tensor_is_read_correctly():
    memory = bytearray(1 + 4 * 64)
    x = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(8, 8).copy_(torch.randn(8, 8))
    check_call(strop.compile(nn.Linear(8, 8)), x)


@pytest.mark.usefixtures("on_device")
def test_a_warm_call_is_handed_its_weights_and_keeps_none_alive():
    model = strop.compile(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval())
    x = torch.randn(3, 4)
    for name, make in (("0.weight", nn.Parameter), ("1.running_mean", torch.clone)):
        for _ in range(8):
            check_call(model, x)
        shortcut = model._compiled_call_impl.guard_cache._shortcuts[0]
        handed = {id(each) for each in shortcut.function().__defaults__[0]}
        owner, attribute = model[int(name[0])], name[2:]
        old = weakref.ref(getattr(owner, attribute))
        assert id(old()) in handed
        setattr(owner, attribute, make(torch.randn_like(old())))
        assert old() is None
        check_call(model, x)
