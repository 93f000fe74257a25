"""Programs written for Lightning Fabric, with `strop.Job` in its place. Fabric is the oracle."""

import argparse
import copy
import functools
import inspect
import itertools
import os
import pickle
import typing

import lightning
import pytest
import torch
from lightning.fabric import plugins, strategies
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins.precision.precision import _PRECISION_INPUT
from lightning.fabric.utilities import ThroughputMonitor
from lightning.fabric.wrappers import _FabricDataLoader
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecision, wrap
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import strop
from ranks import (
    Block,
    Tied,
    adamw,
    assert_same_state,
    batch,
    next_id_loss,
    on_ranks,
    seeded,
    train,
)


def fabric_here(**options):
    """On the two ranks that have joined already."""
    os.environ.update(LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()))
    os.environ.update(WORLD_SIZE="2", TORCHELASTIC_RUN_ID="0", GROUP_RANK="0")
    return lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, **options)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_a_job_has_fabrics_whole_surface():
    def arguments(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    job, fabric = strop.Job(), lightning.Fabric(accelerator="cpu")
    assert public(job) ^ public(fabric) == {"join"}
    for name, theirs in inspect.getmembers(lightning.Fabric, inspect.isfunction):
        if name in public(fabric) - {"launch"}:
            assert arguments(getattr(strop.Job, name)) == arguments(theirs), name
    assert {x for x, *_ in arguments(lightning.Fabric)} <= {x for x, *_ in arguments(strop.Job)}
    assert public(strategies.DDPStrategy) - {
        x for x in public(strategies.DDPStrategy) if hasattr(job.strategy, x)
    } == {
        *("checkpoint_io", "launcher", "parallel_devices", "process_group_backend"),
        *("process_dataloader", "register_strategies", "setup_environment"),
        "setup_module_and_optimizers",
    }
    theirs, ours = (x.setup_dataloaders(DataLoader(range(4))) for x in (fabric, job))
    assert isinstance(theirs, _FabricDataLoader)
    assert all(hasattr(ours, name) for name in public(theirs))
    assert (ours.device, job.strategy, job.accelerator) == (theirs.device, "shard", "cpu")
    theirs, ours = (x.setup(nn.Linear(2, 2)) for x in (fabric, job))
    assert public(theirs) - public(ours) == {"module", "device", "dtype"}


def test_each_of_fabrics_names_is_taken_or_refused_with_a_reason():
    def refused(argument, values):
        reasons = {}
        for value in values:
            try:
                strop.Job(**{argument: value})
            except ValueError as error:
                reasons[value] = str(error).partition(f"not {value!r}: ")[2]
        assert all(reasons.values()), reasons
        return set(reasons)

    lacking = {"xla", "xla_fsdp", "single_xla", "single_tpu", "deepspeed_stage_3_offload_nvme"}
    assert refused("strategy", strategies.STRATEGY_REGISTRY) == lacking
    precisions = [x for kind in typing.get_args(_PRECISION_INPUT) for x in typing.get_args(kind)]
    lacking = {16, "16", "16-mixed", "transformer-engine", "transformer-engine-float16"}
    assert refused("precision", [*precisions, None]) == lacking
    for precision in set(precisions) - lacking - {"bf16"}:
        both = strop.Job(precision=precision), lightning.Fabric(precision=precision)
        assert len({each.strategy.precision.precision for each in both}) == 1


def test_fabrics_objects_are_honoured_or_refused(monkeypatch):
    class Own(strategies.DDPStrategy):
        pass

    job = strop.Job(
        strategies.SingleDeviceStrategy(),
        accelerator=CPUAccelerator(),
        plugins=[plugins.DoublePrecision(), plugins.environments.LightningEnvironment()],
    )
    assert (job.strategy, job.setup(nn.Linear(2, 2)).weight.dtype) == ("single", torch.float64)
    assert strop.Job("DDP", devices="0,1,3").world_size == strop.Job(devices=[0, 1, 2]).world_size
    for options, message in (
        ({"strategy": Own()}, "not this Own"),
        ({"strategy": strategies.DDPStrategy(dim=1)}, "nothing for DDPStrategy's dim=1"),
        ({"strategy": strategies.FSDPStrategy(ignored_states=[])}, "ignored_states"),
        ({"plugins": plugins.DoublePrecision(), "precision": "bf16-true"}, "contradicts"),
        ({"plugins": object()}, "plugin object is not supported"),
        ({"strategy": "ddp", "device_mesh": (1, 1)}, "device_mesh is for"),
        ({"devices": [0, 0]}, "devices must be"),
        ({"num_nodes": 0}, "num_nodes must be"),
    ):
        with pytest.raises(ValueError, match=message):
            strop.Job(**options)
    with pytest.raises(ValueError, match="not a URL"):
        job.save("file://checkpoint", {})
    monkeypatch.setenv("LT_CLI_USED", "1")
    monkeypatch.setenv("LT_PRECISION", "bf16-true")
    assert strop.Job().strategy.precision.precision == "bf16-true"


def test_fsdps_options_train_as_one_process():
    def body(rank):
        plain = seeded()
        train(plain, adamw(plain))
        by_size = functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=250)
        for options in (
            {"auto_wrap_policy": {Block}, "activation_checkpointing_policy": {Block}},
            {"auto_wrap_policy": by_size, "sharding_strategy": "SHARD_GRAD_OP"},
            {"auto_wrap_policy": {Block}, "sharding_strategy": "HYBRID_SHARD"},
        ):
            os.environ["LOCAL_WORLD_SIZE"] = "2"
            job, model, runs = strop.Job(strategies.FSDPStrategy(**options)), seeded(), []
            block = model.blocks[1]
            block.norm.register_forward_hook(lambda *_, runs=runs: runs.append(1))
            train(*job.setup(model, adamw(model)), job)
            assert_same_state(model, plain)
            assert strop.parameter_names(block)
            assert len(runs) == (12 if "activation_checkpointing_policy" in options else 6)
        mixed = strategies.FSDPStrategy(mixed_precision=MixedPrecision(torch.bfloat16))
        layer, seen = nn.Linear(2, 2), []
        layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight.dtype))
        assert strop.Job(mixed).setup(layer)(torch.ones(2)).dtype == torch.float32
        assert seen == [torch.bfloat16]

    on_ranks(2, body)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(10, 3)
        self.register_buffer("scale", torch.full((10,), 0.7))
        self.epochs = 0

    def forward(self, x):
        return self.head(self.blocks(x * self.scale + torch.ones(10)))

    def training_step(self, pair):
        loss = nn.functional.cross_entropy(self(pair[0]), pair[1])
        self.log("loss", loss)
        return loss

    def on_train_epoch_end(self):
        self.epochs += 1


class Events(list):
    def on_after_setup(self, module):
        self.append("set up")

    def on_after_optimizer_step(self, strategy, optimizer):
        self.append(strategy.reduce_boolean_decision(strategy.is_global_zero, all=False))

    def on_train_epoch_end(self, epoch):
        self.append(epoch)


def fit(fabric, path):
    """A trainer of one's own, in the manner of Fabric's guide."""
    fabric.seed_everything(1)
    data = TensorDataset(torch.randn(15, 10), torch.randint(3, (15,)))
    with fabric.init_module():
        model = Classifier()
    with fabric.init_tensor():
        made = torch.zeros(()).dtype
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    loader = fabric.setup_dataloaders(DataLoader(data, 4, shuffle=True))
    losses, shares, speed = [], [], ThroughputMonitor(fabric)
    for epoch in range(2):
        for pair in loader:
            loss = model.training_step(pair)
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(fabric.all_reduce(loss.detach()))
        shares.append((list(loader.sampler), list(loader.batch_sampler), len(loader.sampler)))
        speed.update(time=epoch + 1, batches=len(losses), samples=4 * len(losses))
        fabric.call("on_train_epoch_end", epoch=epoch)
    state = {"model": model, "optimizer": optimizer, "args": argparse.Namespace(rate=0.1)}
    fabric.save(path, state)
    rest = fabric.load(path, {"model": model, "optimizer": optimizer}, weights_only=False)
    result = model(data.tensors[0]).detach()
    facts = (made, shares, model.epochs, rest, speed.compute(), torch.get_default_dtype())
    return facts, (torch.stack(losses), result, dict(model.state_dict()))


def test_a_program_gives_what_it_gives_under_fabric_in_each_true_precision(tmp_path):
    def body(rank):
        for precision, error in (("32-true", 1e-5), ("bf16-true", 0.02), ("64-true", 1e-6)):
            events = Events()
            fabric = fabric_here(precision=precision, callbacks=[events])
            facts, values = fabric.launch(fit, tmp_path / "fabric")
            for strategy in ("ddp", "fsdp"):
                logger, own = CSVLogger(tmp_path, version=f"{strategy}{precision}"), Events()
                job = strop.Job(strategy, Block, precision, callbacks=[own], loggers=logger)
                ours = job.launch(fit, tmp_path / "job")
                assert (ours[0], own) == (facts, events)
                torch.testing.assert_close(ours[1], values, atol=error, rtol=error)
                assert rank or len(logger.experiment.metrics) == 4
                with job.init_module(empty_init=True):
                    model = Classifier()
                rest = job.load(tmp_path / "fabric", {"model": job.setup(model)})
                torch.testing.assert_close(dict(model.state_dict()), values[2], atol=0, rtol=0)
                assert rest["args"].rate == 0.1

    on_ranks(2, body)


def test_bf16_true_casts_a_model_that_was_built_in_float32(with_gradients):
    job, model = strop.Job(precision="bf16-true"), Tied()
    model.register_buffer("turns", torch.ones(2, dtype=torch.complex64))
    weight = model.head.weight
    job.setup(model)
    assert model.head.weight is model.embed.weight is weight and weight.dtype == torch.bfloat16
    assert model.turns.is_complex()
    model = strop.compile(job.setup(seeded(Block)))
    x = torch.randn(4, 10)
    expected = seeded(Block).bfloat16()(x.bfloat16()).float()
    torch.testing.assert_close(model(x), expected, atol=0.03, rtol=0.02)
    assert strop.explain(model).engine_calls == 1
    with pytest.raises(RuntimeError):
        model(torch.randn(4, 3))
    assert torch.get_default_dtype() == torch.float32


def test_a_write_to_an_empty_model_is_not_lost_in_silence(recwarn):
    job, source = strop.Job("ddp"), Tied()
    with job.init_module(empty_init=True):
        written, assigned, untouched = Tied(), Tied(), Tied()
    assigned.load_state_dict(source.state_dict(), assign=True)
    assert_same_state(job.setup(assigned), source, 0)
    job.setup(untouched)
    assert not recwarn
    nn.init.zeros_(written.blocks[1].down.weight)
    with pytest.warns(UserWarning, match="'blocks.1.down' is lost"):
        job.setup(written)


def test_a_pretraining_script_resumes(tmp_path):
    """In litgpt's manner: FSDP's options, and initialisers that are set on instances."""

    def pretrain(job, steps):
        job.seed_everything(0)
        with job.init_module(empty_init=True):
            model = Tied()
        layer = model.blocks[1].down
        layer.reset_parameters = lambda: [nn.init.constant_(p, 0.25) for p in layer.parameters()]
        model = job.setup(model)
        assert model.state_dict()["blocks.1.down.bias"].eq(0.25).all()
        optimizer = job.setup_optimizers(adamw(model))
        loader = job.setup_dataloaders(DataLoader(batch(0), 2 // job.world_size))
        state = {"model": model, "optimizer": optimizer, "data": loader, "step": 0}
        if (path := tmp_path / str(job.world_size)).exists():
            job.load(path, state)
        for ids in itertools.islice(loader, steps):
            job.backward(next_id_loss(model, ids))
            job.clip_gradients(model, optimizer, max_norm=1)
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
        job.save(path, state)
        return model

    def body(rank):
        expected = pretrain(strop.Job("single"), 3) if rank == 0 else None
        options = {"auto_wrap_policy": {Block}, "state_dict_type": "full"}
        for steps in (1, 2):
            strategy = strategies.FSDPStrategy(sharding_strategy="HYBRID_SHARD", **options)
            state = pretrain(strop.Job(strategy, devices=2), steps).state_dict()
        if expected is not None:
            torch.testing.assert_close(dict(state), dict(expected.state_dict()))

    on_ranks(2, body)


def test_run_launches_and_a_lightning_module_can_still_be_copied():
    class Training(strop.Job):
        def run(self, k):
            return self.all_reduce(k, reduce_op="sum")

    assert on_ranks(1, lambda _: Training("ddp_fork", devices=2).run(k=3), joins=False) == [6]
    job = strop.Job()
    model = job.setup(Classifier())
    assert model.fabric is copy.deepcopy(model).fabric is job
    assert_same_state(pickle.loads(pickle.dumps(model)), model)


def test_samplers_describe_this_ranks_share():
    def body(rank):
        job, data = strop.Job(), list(range(11))
        for options in (
            {"batch_size": 2},
            {"batch_size": 4, "sampler": SubsetRandomSampler(range(2, 9))},
            {"batch_sampler": [[0, 1], [2], [3, 4, 5], [6]]},
        ):
            loader = job.setup_dataloaders(DataLoader(data, **options))
            for epoch in (0, 5):
                loader.sampler.set_epoch(epoch)
                before = list(loader.batch_sampler)
                seen = [x.tolist() for x in loader]
                assert before == seen == list(loader.batch_sampler)
                assert list(loader.sampler) == [x for each in seen for x in each]
                assert len(loader.sampler) == sum(map(len, seen))
                assert len(loader.batch_sampler) == len(seen)
        loader = job.setup_dataloaders(DataLoader(data, 4, drop_last=True))
        sampler = loader.batch_sampler.sampler
        assert (sampler.rank, sampler.num_replicas, sampler.total_size) == (rank, 2, 12)
        assert list(loader.batch_sampler) == [list(sampler)[:4]]
        whole = job.setup_dataloaders(DataLoader(data, None), use_distributed_sampler=False)
        assert (list(whole.sampler), whole.batch_sampler) == (data, None)

    on_ranks(2, body)
