"""Autograd's features, through a compiled module."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import strop
import versions
from devices import cpu_only, is_native
from nets import Branches, Net, Rounded, image, mlp
from oracle import (
    Function,
    assert_left_to_torch,
    assert_same,
    assert_same_gradients,
    check_step,
    on_engine,
    tensors_in,
    weighted_sum,
)

pytestmark = pytest.mark.usefixtures("with_gradients", "on_device")


def pair(make):
    plain = make()
    return strop.compile(copy.deepcopy(plain)), plain


def check_both(make, use, may_be_eager=False):
    """`use` gives the same on both, and leaves the same gradients. Returns the report."""
    models, results = pair(make), []
    for model in models:
        torch.manual_seed(1)
        results.append(use(model))
    assert_same(*results, tolerance=1e-4)
    assert_same_gradients(*models)
    report = strop.explain(models[0])
    assert report.engine_calls > 0 or may_be_eager, report
    return report


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_curve_follows_eagers(fused, device):
    def curve(model):
        generator = torch.Generator(device).manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, eps=1e-5, fused=fused)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        for _ in range(200):
            optimizer.zero_grad()
            for _ in range(2):
                x = torch.randn(8, 16, 8, 8, generator=generator)
                loss = F.cross_entropy(model(x), x[:, :5].mean((2, 3)).argmax(1))
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            yield loss.item()

    model, plain = pair(Net)
    with on_engine(model, 400):
        actual = list(curve(model))
    expected = list(curve(plain))
    assert actual == pytest.approx(expected, rel=2e-3)
    assert sum(expected[-20:]) < 0.8 * sum(expected[:20])
    assert_left_to_torch(strop.explain(model))


def test_several_forwards_precede_backwards_in_any_order():
    def use(model):
        losses = [weighted_sum(model(torch.randn(n, 6))) for n in (3, 5, 3, 7)]
        losses[2].backward(retain_graph=True)
        (losses[0] + losses[3]).backward()
        losses[2].backward()
        losses[1].backward()
        with pytest.raises(RuntimeError, match="second time"):
            losses[1].backward()

    assert check_both(mlp, use).eager_calls == 0


def test_a_weight_that_changed_since_the_forward_pass_is_an_error():
    for model in pair(mlp):
        loss = model(torch.randn(3, 6)).sum()
        with torch.no_grad():
            model[3].weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_result_may_be_changed_in_place():
    def use(model):
        weighted_sum(model(torch.randn(3, 6)).mul_(2).relu_()).backward()

    check_both(mlp, use)


def test_a_saved_result_that_was_changed_is_an_error_or_harmless():
    model, plain = pair(lambda: nn.Sequential(nn.Linear(6, 4), nn.Sigmoid()))
    x = torch.randn(3, 6)
    weighted_sum(plain(x) + 1).backward()
    try:
        weighted_sum(model(x).add_(1)).backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        assert_same_gradients(model, plain)


def test_freezing_and_parameter_hooks():
    def use(model):
        seen = []
        model[0].bias.register_hook(lambda grad: grad * 2)
        model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        for frozen in (model[3], model[0], model[1]):
            model.requires_grad_(True).zero_grad()
            frozen.requires_grad_(False)
            weighted_sum(model(torch.randn(3, 6))).backward()
            seen += [p.grad for p in model.parameters()]
        return seen

    assert check_both(mlp, use).eager_calls == 0


def test_only_the_gradients_that_are_asked_for_are_given():
    def use(model):
        x = torch.randn(3, 6, requires_grad=True)
        loss = weighted_sum(model(x))
        loss.backward(inputs=[model[3].bias], retain_graph=True)
        return torch.autograd.grad(loss, [x, model[1].weight])

    check_both(mlp, use)


@pytest.mark.parametrize("used", [[0], [1], [0, 2], [0, 1, 2]])
def test_what_only_an_unused_result_needs_gets_no_gradient(used):
    def use(model):
        results = model(torch.randn(3, 6))
        weighted_sum([results[i] for i in used]).backward()

    assert check_both(Branches, use).eager_calls == 0


def test_an_inner_result_shows_the_gradient_from_later_ones():
    def use(model):
        hidden, left, right = model(torch.randn(3, 6))
        (direct,) = torch.autograd.grad(left.sum(), hidden, retain_graph=True)
        hidden.retain_grad()
        hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        weighted_sum([hidden, left, right]).backward()
        return direct, hidden.grad

    check_both(Branches, use)


def test_module_hooks_see_gradients():
    def use(model):
        seen = []
        model[1].register_full_backward_hook(lambda _, into, out: seen.extend([*into, *out]))
        model[2].register_forward_hook(lambda _, args, y: y.register_hook(lambda g: -g) and None)
        weighted_sum(model(torch.randn(3, 6))).backward()
        return seen

    check_both(mlp, use, may_be_eager=not versions.is_from(2, 12))


def test_a_second_derivative_updates_buffers_once():
    def use(model):
        x = image().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        model.block.conv.bias.grad = None  # It is rounding alone, before a batch norm.
        return slope, x.grad, list(model.buffers())

    assert "second derivative" in str(check_both(Net, use))


def test_batched_and_functional_gradients():
    def use(model):
        x = torch.randn(2, 6)
        weighted_sum(model(x)).backward()
        jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
        return jacobian, torch.func.grad(lambda x: model(x).square().sum())(x)

    check_both(mlp, use)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.inner, self.reentrant = nn.Linear(6, 6), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.inner, self.first(x), use_reentrant=self.reentrant).sin()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_activation_checkpoints(reentrant, inside):
    plain = Checkpointed(reentrant)
    model = copy.deepcopy(plain)
    compiled = strop.compile(model if inside else model.inner)
    x = torch.randn(5, 6)
    for each in (model, plain):
        weighted_sum(each(x)).backward()
    assert_same_gradients(model, plain)
    assert strop.explain(compiled).engine_calls > 0


def saved_bytes(model, x):
    kept = {}
    state = {p.untyped_storage().data_ptr() for p in model.parameters()}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = model(x)
    assert result.requires_grad
    return sum(size for address, size in kept.items() if address not in state)


def test_less_is_kept_than_in_eager_and_less_again_in_a_checkpoint():
    x = torch.randn(256, 6)
    model, plain = pair(mlp)
    kept, eagers = saved_bytes(model, x), saved_bytes(plain, x)
    assert 0 < kept <= eagers
    assert kept < eagers or not is_native()  # Only the engine's own ops are computed again.
    model, plain = pair(lambda: Checkpointed(False))
    assert saved_bytes(model, x) <= saved_bytes(plain, x)


def test_activations_go_with_their_result():
    model = strop.compile(Branches())
    model(torch.randn(3, 6))
    gc.disable()
    try:
        for backward in (False, True):
            x = torch.randn(3, 6)
            storage, results = weakref.ref(x.untyped_storage()), model(x)
            del x
            assert storage() is not None
            if backward:
                weighted_sum(results).backward()
            else:
                del results
            assert storage() is None
    finally:
        gc.enable()


class ThroughNumpy(Rounded):
    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.cpu().numpy() * float(grad.abs().max())).to(grad.device)


@pytest.mark.parametrize("function", [Rounded, ThroughNumpy])
def test_custom_functions(function):
    model = nn.Sequential(nn.Linear(6, 6), Function(function.apply), nn.Linear(6, 2))
    check_both(lambda: model, lambda each: weighted_sum(each(torch.randn(4, 6))).backward())


def test_autocast(device):
    model, plain = pair(mlp)
    x = torch.randn(4, 6)
    results = []
    for each in (model, plain):
        with torch.autocast(device.type, torch.bfloat16):
            results.append(each(x))
        weighted_sum(results[-1]).backward()
    assert_same(*results, tolerance=1e-2)
    assert_same_gradients(model, plain, 1e-2)
    assert strop.explain(model).engine_calls == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Linear(4, 4),
        pytest.param(
            lambda: nn.GRU(4, 4, batch_first=True),
            marks=cpu_only("elsewhere a recurrent layer trains eagerly"),
        ),
    ],
)
def test_a_reshaped_or_transposed_result_passes_its_gradient_on_without_a_copy(make):
    model = strop.compile(make())
    result = tensors_in(check_step(model, torch.randn(2, 3, 4)))[0]
    assert not result.grad_fn.name().startswith("AsStrided")


class Aliasing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, state):
        y = self.linear(x)
        state.mul_(y)
        return y, y[:, :2], y.t(), x[1], y.detach(), y.argmax(1), self.linear.bias, state


def test_results_that_are_views_and_inputs_that_are_written():
    def use(model):
        x, start = torch.randn(3, 6, requires_grad=True), torch.randn(3, 6, requires_grad=True)
        state = start * 2
        results = model(x, state)
        assert results[-1] is state and results[-2] is model.linear.bias
        assert results[1].data_ptr() == results[0].data_ptr()
        weighted_sum([results, state.cos()]).backward()
        return results, [each.requires_grad for each in results], x.grad, start.grad

    check_both(Aliasing, use)


def test_tied_and_transposed_parameters():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(20, 8, padding_idx=0), nn.Linear(8, 20)
            self.head.weight = self.table.weight
            self.mix = nn.Parameter(torch.randn(8, 8).t())

        def forward(self, ids):
            logits = self.head(self.table(ids) @ self.mix)
            return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=3)

    model = strop.compile(Tied())
    for sizes in ((4, 5), (2, 9), (1, 3)):
        check_step(model, torch.randint(0, 20, sizes))
    assert_left_to_torch(strop.explain(model))


@cpu_only("on a GPU a bad index is an assertion that ends the process's use of it")
def test_a_bad_label_raises_eagers_error():
    model = strop.compile(Function(F.cross_entropy))
    with pytest.raises(IndexError, match="out of bounds"):
        model(torch.randn(2, 3, requires_grad=True), torch.tensor([0, 3]))


def test_a_child_trains_saves_and_loads_through_a_plain_parent(tmp_path):
    def parent():
        return nn.Sequential(nn.Linear(3, 6), mlp(), nn.Tanh())

    plain = parent()
    model = copy.deepcopy(plain)
    strop.compile(model[1])
    x = torch.randn(8, 3)
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)
        for _ in range(5):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    assert (strop.explain(model).engine_calls, strop.explain(model).eager_calls) == (5, 0)
    strop.save(model, tmp_path / "trained")
    fresh = parent()
    strop.load(fresh, tmp_path / "trained")
    assert_same(fresh.state_dict(), plain.state_dict())
    other = parent()
    model.load_state_dict(other.state_dict())
    for each in (model, other):
        each.zero_grad()
        weighted_sum(each(x)).backward()
    assert_same_gradients(model, other)


def test_warming_up_a_model_in_training_leaves_it_as_it_was():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    strop.compile(model, warmup=[image()])
    assert_same(model.state_dict(), before, tolerance=0)
    assert all(p.grad is None for p in model.parameters())
    check_step(model, image())


class Apart(nn.Module):
    """Two heads that share no op, on an input or on a frozen trunk."""

    def __init__(self, has_trunk):
        super().__init__()
        self.trunk = nn.Linear(6, 6).requires_grad_(False) if has_trunk else nn.Identity()
        self.actor, self.critic = nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, x):
        x = self.trunk(x)
        return self.actor(x).tanh(), self.critic(x).tanh()


@pytest.mark.parametrize("has_trunk", [False, True])
def test_independent_results_each_have_their_backward_passes(has_trunk):
    def use(model):
        first, second = map(weighted_sum, model(torch.randn(4, 6)))
        first.backward()
        torch.optim.SGD(model.actor.parameters(), lr=0.1).step()
        second.backward(retain_graph=True)
        second.backward()

    assert not check_both(lambda: Apart(has_trunk), use).eager_reasons


class Scaled(nn.Linear):
    def __init__(self, copy):
        super().__init__(6, 4)
        self.copy, self.scale = copy, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(self.copy(x)) * self.scale.exp()


@pytest.mark.parametrize(
    "copy",
    [
        torch.clone,
        lambda x: x.to(x.dtype, copy=True),
        lambda x: x * 1,
        lambda x: x.repeat(2, 1),
        lambda x: torch.cat([x], 1),
        lambda x: torch.stack([x]),
    ],
)
def test_what_eager_does_not_keep_may_be_overwritten(copy):
    def use(model):
        x = torch.randn(4, 6)
        loss = weighted_sum(model(x))
        x.data.zero_()
        model.scale.data.clamp_(max=0)
        loss.backward()

    check_both(lambda: Scaled(copy), use)


@cpu_only("only the engine's own kernels are fused")
def test_fusions_of_gradients_fire_and_spare_near_misses():
    def fusions(loss, bias):
        model = strop.compile(nn.Sequential(nn.Linear(6, 4, bias), Function(loss)))
        check_step(model, torch.randn(5, 6))
        return strop.explain(model).fusions.keys() & {"cross_entropy", "bias_gradient"}

    columns = torch.randint(4, (5, 2))
    assert len(fusions(lambda y: F.cross_entropy(y, columns[:, 0]), True)) == 2
    assert not fusions(lambda y: y.log_softmax(1).gather(1, columns).sum(), False)


@cpu_only("the weights are in a bytearray")
@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: nn.Linear(600, 500), (40, 600)),
        (lambda: nn.Conv2d(200, 160, 3), (2, 200, 9, 9)),
        (lambda: nn.GRUCell(300, 300), (5, 300)),
    ],
)
def test_large_weights_at_odd_addresses_are_read_in_place(layer, sizes):
    plain, x = layer(), torch.randn(sizes, requires_grad=True)
    model = strop.compile(copy.deepcopy(plain))
    for p in model.parameters():
        moved = torch.frombuffer(bytearray(p.nbytes + 1), dtype=p.dtype, offset=1)
        p.data = moved.view(p.shape).copy_(p.data)

    def gradients(each):
        return torch.autograd.grad(each(x).square().sum(), [x, *each.parameters()])

    assert_same(gradients(model), gradients(plain), 1e-4)
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(model)
    copied = [e.input_shapes[0] for e in profile.events() if e.name == "aten::clone"]
    assert all(len(shape) == 1 for shape in copied)
    assert strop.explain(model).eager_calls == 0
