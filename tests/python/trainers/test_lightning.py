"""`strop.lightning.Strategy` on several ranks, against Lightning's own trainer in one process."""

import functools
import os
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import MixedPrecision
from torch import distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import strop
from ranks import Block, Tied, adamw, next_id_loss, on_ranks, seeded
from strop.lightning import Strategy

pytestmark = [pytest.mark.usefixtures("with_gradients"), pytest.mark.filterwarnings("ignore")]

IDS = torch.randint(17, (30, 6), generator=torch.Generator().manual_seed(0))
close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


class Model(lightning.LightningModule):
    """Its step uses a parameter of its own, and calls a child and never `forward`."""

    def __init__(self):
        super().__init__()
        self.net, self.gain = Tied(), nn.Parameter(torch.full((3, 2), 0.5))
        self.losses = []

    def forward(self, ids):
        return self.net(ids)

    def loss(self, ids):
        return next_id_loss(self.net, ids) * self.gain.norm()

    def training_step(self, ids):
        loss = self.loss(ids)
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()))
        return loss

    def validation_step(self, ids):
        self.log("loss", self.loss(ids), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = adamw(self)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, ids):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(ids))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return adamw(self.net), torch.optim.SGD([self.gain], 0.01, momentum=0.9)


class Checkpointed(Model):
    def loss(self, ids):
        return checkpoint(super().loss, ids, use_reentrant=False)


class WithMuon(Model):
    def configure_optimizers(self):
        return torch.optim.Muon([p for p in self.parameters() if p.ndim == 2], 0.002)


class Late(Model):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or seeded()


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def trainer_in(folder, strategy=None, **options):
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())  # As if Lightning had started the ranks.
        strategy = strategy or Strategy(Block)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=strategy or "auto",
        default_root_dir=folder,
        **quiet | {"max_epochs": 2} | options,
    )


def fit(trainer, model, path=None):
    order = DistributedSampler(IDS, 1, 0) if size() == 1 else None
    batch = 6 // size()
    loaders = DataLoader(IDS, batch, sampler=order), DataLoader(IDS[:18], 2 * batch)
    trainer.fit(model, *loaders, ckpt_path=path)
    return outcome(trainer, model)


def outcome(trainer, model):
    return {
        "losses": model.losses,
        "weights": dict(model.state_dict()),
        "metrics": dict(trainer.callback_metrics),
    }


def is_sharded(model):
    return model.net.blocks[1].up.weight.shape != (23, 10)


def averaging():
    return {"callbacks": callbacks.EMAWeightAveraging(decay=0.7)}


RUNS = {
    "norm": (Model, lambda: {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}),
    "value": (Model, lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "manual": (Manual, dict),
    "checkpointed": (Checkpointed, dict),
    "configure_model": (Late, dict),
    "averaged": (Model, averaging),
    "float64": (Model, lambda: {"precision": "64-true"}),
    "bf16-mixed": (Model, lambda: {"precision": "bf16-mixed"}),
    "muon": (WithMuon, lambda: {"accumulate_grad_batches": 2}),
}


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_train_as_one_process(name, tmp_path):
    kind, options = RUNS[name]

    def run(_=None):
        model = seeded(kind)
        found = fit(trainer_in(tmp_path / str(size()), **options()), model)
        assert is_sharded(model) == (size() > 1)
        return found

    expected = run()
    rounds = name in ("bf16-mixed", "muon")  # Muon works in bfloat16.
    for found in on_ranks(2, run):
        close(found, expected, **{"atol": 0.02, "rtol": 0.01} if rounds else {})


def test_bf16_true_keeps_slices_in_bfloat16(tmp_path):
    class Narrow(Model):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Embedding(17, 10), Block(), nn.Linear(10, 17))

    def run(_=None):
        return fit(trainer_in(tmp_path / str(size()), precision="bf16-true"), seeded(Narrow))

    expected = run()
    assert expected["weights"]["gain"].dtype == torch.bfloat16
    close(on_ranks(2, run)[1], expected, atol=0.03, rtol=0.02)


def test_an_overflow_in_one_slice_skips_the_step_on_all_ranks(tmp_path):
    class Overflowing(Model):
        def loss(self, ids):
            spike = self.gain[0, 0] * (1e38 if len(self.losses) == 1 else 0)
            return super().loss(ids) + (spike - spike.detach())

    def run(_=None):
        scaler = torch.amp.GradScaler("cpu", 64.0)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        found = fit(trainer_in(tmp_path / str(size()), plugins=plugin), seeded(Overflowing))
        assert scaler.get_scale() == 32
        return found

    close(on_ranks(2, run), [run()] * 2, atol=0.005, rtol=0.005)


def test_a_compiled_model_trains_on_the_engine(tmp_path):
    def run(_):
        model = strop.compile(seeded(Model))
        found = fit(trainer_in(tmp_path, gradient_clip_val=0.5, limit_val_batches=0), model)
        assert strop.explain(model).engine_calls >= 10
        return found

    plain = trainer_in(tmp_path / "plain", gradient_clip_val=0.5, limit_val_batches=0)
    close(on_ranks(2, run)[0], fit(plain, seeded(Model)), atol=1e-4, rtol=1e-4)


def test_a_mesh_with_buffers_as_under_ddp(tmp_path):
    class Normed(Model):
        def __init__(self):
            super().__init__()
            self.net.blocks[0].norm = nn.BatchNorm1d(5)

    def run(strategy):
        model = seeded(Normed)
        return fit(trainer_in(tmp_path, strategy, enable_checkpointing=False), model), model

    def compare(_):
        found, model = run(Strategy(device_mesh=(2, 1), broadcast_buffers=True))
        assert sum(p.numel() for p in model.parameters()) == sum(
            p.numel() for p in Normed().parameters()
        )
        close(found, run("ddp_find_unused_parameters_true")[0])

    on_ranks(2, compare)


def test_one_device_needs_no_process_group(tmp_path):
    found = fit(trainer_in(tmp_path, Strategy()), seeded(Model))
    assert not dist.is_initialized()
    close(found, fit(trainer_in(tmp_path), seeded(Model)))


def test_checkpoints_pass_between_any_numbers_of_ranks(tmp_path):
    def run(epochs, path=None, on_meta=False):
        trainer = trainer_in(tmp_path / f"{size()}-{epochs}", max_epochs=epochs)
        with trainer.init_module(empty_init=on_meta):
            model = seeded(Model, seed=0 if path is None else 1)
        assert model.net.blocks[1].up.weight.is_meta == on_meta
        return fit(trainer, model, path)["weights"], trainer.checkpoint_callback.best_model_path

    expected, plain_path = run(4)
    _, path = on_ranks(2, lambda _: run(1))[0]
    _, path = on_ranks(3, lambda _: run(2, path, on_meta=True))[0]
    _, path = run(3, path)
    found, path = on_ranks(2, lambda _: run(4, path))[0]
    close(found, expected)
    close(dict(Model.load_from_checkpoint(path).state_dict()), found, atol=0, rtol=0)
    (ours,), (theirs,) = (torch.load(x)["optimizer_states"] for x in (path, plain_path))
    close(ours["state"], theirs["state"])
    assert ours["param_groups"] == theirs["param_groups"]


def test_early_stopping_rotation_and_the_best_model(tmp_path):
    class Worsening(Model):
        def on_validation_epoch_end(self):
            self.log("score", abs(self.current_epoch - 1.2))

    def run(_=None):
        keeper = callbacks.ModelCheckpoint(monitor="score", save_top_k=2, save_last=True)
        stopper = callbacks.EarlyStopping("score", patience=2)
        trainer = trainer_in(tmp_path / str(size()), max_epochs=9, callbacks=[keeper, stopper])
        model = seeded(Worsening)
        last = fit(trainer, model)["weights"]["gain"].clone()
        (tested,) = trainer.test(model, DataLoader(IDS, 2), "best", verbose=False)
        assert not torch.equal(model.state_dict()["gain"], last)
        files = sorted(x.name for x in Path(keeper.dirpath).iterdir())
        return files, (trainer.current_epoch, tested, dict(model.state_dict()))

    (files, found), (plain_files, expected) = on_ranks(2, run)[0], run()
    assert files == plain_files and len(files) == 3
    close(found, expected)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(IDS[: 5 if dist.get_rank() else 2])


def test_ranks_may_have_unequal_numbers_of_batches_to_evaluate(tmp_path):
    def run(rank):
        model, trainer, found = seeded(Model), trainer_in(tmp_path), []
        for count in (8, 9):
            found.append(torch.cat(trainer.predict(model, DataLoader(IDS[:count], 2))))
            assert is_sharded(model)
        (validated,) = trainer.validate(model, DataLoader(Stream(), 1), verbose=False)
        with pytest.raises(IndexError):
            trainer.predict(model, DataLoader(IDS[:9] + 17, 2))
        assert is_sharded(model)
        return found, validated["loss"], fit(trainer_in(tmp_path), model)

    plain = seeded(Model)
    logits, loss = plain(IDS).detach(), plain.loss(torch.cat([IDS[:2], IDS[:5]])).item()
    expected = fit(trainer_in(tmp_path / "plain"), plain)
    for rank, found in enumerate(on_ranks(2, run)):
        close(found, ([logits[rank:8:2], logits[rank:9:2]], loss, expected))


def test_the_summary_counts_whole_parameters(tmp_path):
    class Summary(callbacks.ModelSummary):
        def summarize(self, _, total, *args, **kwargs):
            self.total = total

    def run(_):
        summary, model = Summary(), Model()
        model.example_input_array = IDS[:2]
        fit(trainer_in(tmp_path, max_epochs=1, callbacks=summary, enable_model_summary=True), model)
        assert "on_fit_start" not in vars(summary)
        return getattr(summary, "total", None)

    assert on_ranks(2, run)[0] == sum(p.numel() for p in Model().parameters())


def test_what_cannot_work_is_refused(tmp_path):
    class WithLbfgs(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    def run(_):
        partly = Model()
        strop.shard(partly.net)
        for model, options, text in [
            (Model(), {"callbacks": callbacks.StochasticWeightAveraging(0.1)}, "WeightAveraging"),
            (Model(), {"callbacks": callbacks.ModelPruning("l1_unstructured")}, "prune before"),
            (Model(), {"strategy": Strategy(nn.Conv2d)}, "no such Conv2d"),
            (WithLbfgs(), {}, "LBFGS needs whole parameters"),
            (partly, {}, "'gain' is not"),
        ]:
            with pytest.raises((ValueError, TypeError), match=text):
                fit(trainer_in(tmp_path, **options), model)

    on_ranks(2, run)
