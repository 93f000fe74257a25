"""How ranks start, find each other and fail."""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import ranks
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


@pytest.mark.parametrize("strategy", ["shard", "replicate"])
def test_a_dead_rank_is_an_error_on_the_others(strategy):
    def body(rank):
        job = strop.Job(strategy, Block, timeout=20)
        model = job.setup(seeded())
        loss = next_id_loss(model, batch(0))
        job.barrier()
        if rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(strop.RankError, match=r"lost .*rank.* in backward"):
            job.backward(loss)
        with pytest.raises(strop.RankError):
            job.barrier()

    on_ranks(3, body, dying=[1])


def test_a_rank_that_goes_its_own_way_is_an_error(tmp_path):
    def alone(rank):
        model = strop.shard(seeded(), Block, timeout=1.5)
        if rank == 0:
            with pytest.raises(
                strop.RankError, match=r"waited 1\.5 s for rank 1 in state_dict\(\)"
            ):
                model.state_dict()
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)

    def out_of_step(rank):
        model = strop.shard(seeded(), Block)
        with pytest.raises(strop.RankError, match=r"state_dict\(\).*every rank must take part"):
            model(batch(0)) if rank else model.state_dict()

    on_ranks(2, alone)
    on_ranks(2, out_of_step)


def test_ranks_whose_models_differ_are_told_how():
    def body(rank):
        for strategy in ("shard", "replicate"):
            with pytest.raises(
                strop.RankError, match=r"'weight' of Float\[3, 4\] where rank 2 has"
            ):
                strop.Job(strategy).setup(nn.Linear(4, 3 + rank // 2))
        with pytest.raises(strop.RankError, match="models differ"):
            strop.shard(Tied(), Block if rank else nn.Linear)

    on_ranks(3, body)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_while_saving_leaves_the_last_checkpoint(tmp_path, victim):
    def make():
        return nn.Linear(1000, 1000)

    def body(rank):
        job = strop.Job(timeout=20)
        model = job.setup(seeded(make))
        job.save(tmp_path / "last", {"model": model})
        model.weight.data.zero_()
        if rank == victim:  # The kernel kills it at its first write past this offset.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        with pytest.raises(strop.RankError, match="saving a checkpoint"):
            job.save(tmp_path / "last", {"model": model})
        return "survived"

    assert on_ranks(2, body, dying=[victim])[victim] is None
    loaded = make()
    strop.load(loaded, tmp_path / "last")
    assert_same_state(loaded, seeded(make), 0)


def test_ranks_but_the_first_write_only_whole_pages(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(1001, 333), nn.Linear(333, 7))

    def body(_rank):
        written = []
        strop._checkpoint.saving.progress = lambda *_: contextlib.nullcontext(written.append)
        strop.save(strop.shard(seeded(make)), tmp_path / "last")
        return written

    first, *others = on_ranks(3, body)
    assert all(each and all(count % 65536 == 0 for count in each) for each in others)
    assert sum(map(sum, [first, *others])) == 4 * sum(p.numel() for p in make().parameters())
    strop.load(loaded := make(), tmp_path / "last")
    assert_same_state(loaded, seeded(make), 0)


@pytest.fixture
def two_hosts():
    """Network namespaces joined by a cable, with the addresses 10.77.0.1 and 10.77.0.2."""
    names = [f"strop{os.getpid()}-{k}" for k in range(2)]

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    try:
        ip(f"netns add {names[0]}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("making network namespaces needs iproute2, and root")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for k, name in enumerate(names):
            ip(f"-n {name} address add 10.77.0.{k + 1}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def test_two_hosts_without_a_shared_folder(two_hosts, tmp_path):
    def body(rank):
        with open(f"/run/netns/{two_hosts[rank]}") as host:
            assert ctypes.CDLL(None).setns(host.fileno(), 0) == 0
        (tmp_path / str(rank)).mkdir()
        os.chdir(tmp_path / str(rank))
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", GROUP_RANK=str(rank))
        os.environ.update(MASTER_ADDR="10.77.0.1", MASTER_PORT="29500", GLOO_SOCKET_IFNAME="cable")
        job, plain = strop.Job("shard", Block, timeout=60), seeded()
        assert (job.world_size, job.local_rank, job.node_rank) == (2, 0, rank)
        model = job.setup(seeded())
        train(model, adamw(model), job)
        train(plain, adamw(plain))
        job.save("last", {"model": model})
        assert os.listdir() == ([] if rank else ["last"])
        other = job.setup(seeded(seed=1))
        job.load("last", {"model": other})
        assert_same_state(other, plain)

    on_ranks(2, body, joins=False)


SCRIPT = """
import os, sys, torch, strop

job = strop.Job("shard", torch.nn.Linear, devices=2, timeout=100)
job.launch()
job.seed_everything(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.Dropout(0.5), torch.nn.Linear(9, 1))
model, optimizer = job.setup(model, torch.optim.Adam(model.parameters(), 0.1))
loader = torch.utils.data.DataLoader(torch.randn(40, 4), 4, shuffle=True)
state = {"model": model, "optimizer": optimizer, "data": job.setup_dataloaders(loader), "step": 0}
if os.path.exists(sys.argv[1]):
    job.load(sys.argv[1], state)
job.print(job.world_size, "ranks from step", state["step"], flush=True)
for x in state["data"]:
    if (state["step"], job.global_rank, os.getenv("TORCHELASTIC_RESTART_COUNT")) == (3, 1, "0"):
        os._exit(1)
    job.backward(model(x).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    job.save(sys.argv[1], state)
"""


def test_torchrun_restarts_and_ends_as_an_unbroken_launch_does(tmp_path):
    def run(*words):
        options = {
            "cwd": tmp_path,
            "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            "timeout": 300,
        }
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    (tmp_path / "train.py").write_text(SCRIPT)
    assert run("train.py", "unbroken") == ["2 ranks from step 0"]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --local-addr 127.0.0.1"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    lines = run(*torchrun.split(), *meeting.split(), "train.py", "broken")
    assert lines == ["2 ranks from step 0", "2 ranks from step 3"]
    torch.testing.assert_close(load_file(tmp_path / "broken"), load_file(tmp_path / "unbroken"))


ON_A_MESH = """
import os, signal, torch, strop
from ranks import Block, adamw, next_id_loss, seeded

job = strop.Job("shard", Block, device_mesh=(2, 2), timeout=100)
assert job.node_rank == job.global_rank // 2
model = job.setup(seeded())
loader = job.setup_dataloaders(torch.utils.data.DataLoader(torch.load("../ids"), 3))
state = {"model": model, "optimizer": adamw(model), "data": loader, "losses": []}
if job.broadcast(os.path.exists("last")):
    job.load("last", state)
first = len(state["losses"])
for ids in loader:
    loss = next_id_loss(model, ids)
    if (first, len(state["losses"]), job.global_rank) == (0, 2, 3):
        os.kill(os.getpid(), signal.SIGKILL)
    job.backward(loss)
    job.clip_gradients(model, state["optimizer"], max_norm=0.5)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["losses"].append(job.all_reduce(loss.detach()).item())
    job.save("last", state)
    if len(state["losses"]) == 4:
        break
if job.is_global_zero:
    os.link("last", f"../from-step-{first}")
"""


def test_a_mesh_on_two_hosts_survives_a_killed_rank_and_resumes_on_three(two_hosts, tmp_path):
    torch.save(torch.randint(17, (72, 5)), tmp_path / "ids")
    (tmp_path / "train.py").write_text(ON_A_MESH)
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "cable",
        "PYTHONPATH": os.path.dirname(ranks.__file__),
    }
    with contextlib.ExitStack() as stack:
        agents = []
        for k, host in enumerate(two_hosts):
            (tmp_path / host).mkdir()
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --max-restarts 3 "
                f"--local-addr 10.77.0.{k + 1} --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400 "
                f"--rdzv-conf is_host={int(k == 0)} ../train.py"
            )
            command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split()]
            agent = subprocess.Popen(command, cwd=tmp_path / host, env=environment)
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        assert [agent.wait(600) for agent in agents] == [0, 0]

    def body(_rank):
        def losses_of(model, optimizer, batches):
            for ids in batches:
                (loss := next_id_loss(model, ids)).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                yield loss.detach()

        job, plain, ids = strop.Job("shard", Block), seeded(), torch.load(tmp_path / "ids")
        model = job.setup(seeded(seed=1))
        loader = job.setup_dataloaders(torch.utils.data.DataLoader(ids, 4))
        state = {"model": model, "optimizer": adamw(model), "data": loader, "losses": []}
        job.load(tmp_path / "from-step-2", state)
        rest = [job.all_reduce(x).item() for x in losses_of(model, state["optimizer"], loader)]
        expected = [x.item() for x in losses_of(plain, adamw(plain), ids.split(12))]
        assert state["losses"] + rest == pytest.approx(expected, rel=1e-5)
        assert_same_state(model, plain)

    on_ranks(3, body)
