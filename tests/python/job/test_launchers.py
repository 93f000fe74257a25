"""Ranks that srun, mpirun or `launch` starts. Only loopback addresses are ever connected to."""

import os
import socket
import subprocess
import sys
import types
import warnings

import pytest
import torch
from torch import nn

import strop
from ranks import on_ranks, seeded
from strop._native import native
from strop._parallel import process_group


def srun(rank, size=2, per_node=1, hosts="127.0.0.[1-2]", **more):
    said = {
        "JOB_ID": 1234567,
        "JOB_NAME": "train",
        "STEP_ID": 0,
        "NTASKS": size,
        "STEP_NUM_TASKS": size,
        "PROCID": rank,
        "LOCALID": rank % per_node,
        "NODEID": rank // per_node,
        "STEP_NUM_NODES": size // per_node,
        "STEP_TASKS_PER_NODE": f"{per_node}(x{size // per_node})",
        "STEP_NODELIST": hosts,
    }
    return {f"SLURM_{name}": str(x) for name, x in (said | more).items() if x is not None}


def open_mpi(rank, size=2, per_node=2):
    said = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % per_node, "LOCAL_SIZE": per_node}
    return {f"OMPI_COMM_WORLD_{name}": str(x) for name, x in said.items()}


def hydra(rank, size=2, per_node=2):
    local = {"MPI_LOCALRANKID": str(rank % per_node), "MPI_LOCALNRANKS": str(per_node)}
    return {"PMI_RANK": str(rank), "PMI_SIZE": str(size)} | local


def place(environment):
    found = native.launcher_variables(environment)
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR")
    return " ".join(found.get(name, "-") for name in names) if found else "alone"


def free_port():
    """Among those that a SLURM job can get."""
    for port in range(15000 + os.getpid() % 9000, 25000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("a,b", "a"),
        ("gpu[007-012,020]", "gpu007"),
        ("gpu[9,11-12],cpu[1-2]", "gpu9"),
        ("login-3,gpu[1-2]", "login-3"),
        ("rack[1-2]-n[03-04].lan", "rack1-n03.lan"),
        ("a b", "a"),
    ],
)
def test_rank_zero_is_on_the_first_of_slurms_nodes(hosts, first):
    assert place(srun(1, hosts=hosts)) == f"1 2 0 1 1 {first}"


def test_each_launcher_gives_a_task_its_place():
    address = {"MASTER_ADDR": "127.0.0.1"}
    batch = srun(0, STEP_ID=None, STEP_NUM_TASKS=None)
    shell = srun(0, JOB_NAME="bash", PTY_PORT=1)
    uneven = srun(4, 7, 2, STEP_NUM_NODES=3, STEP_TASKS_PER_NODE="2(x2),3")
    for environment, expected in (
        (uneven, "4 7 0 3 2 127.0.0.1"),
        (srun(3, 4, 4, "a"), "3 4 3 4 0 127.0.0.1"),
        (srun(1, NTASKS=64, NODELIST="a[1-32]", hosts="a[5-6]"), "1 2 0 1 1 a5"),
        (srun(1) | address, "1 2 0 1 1 -"),
        (srun(1) | {"WORLD_SIZE": "8"}, "1 2 0 1 1 127.0.0.1"),
        (srun(1) | {"PMI_RANK": "1", "PMI_SIZE": "2"}, "1 2 0 1 1 127.0.0.1"),
        (srun(0, 1), "alone"),
        (batch, "alone"),
        (srun(0, STEP_ID=0xFFFFFFFA), "alone"),
        (shell, "alone"),
        (shell | {"SLURM_TASK_PID": str(os.getpid())}, "0 2 0 1 0 127.0.0.1"),
        (srun(1, JOB_NAME="interactive"), "1 2 0 1 1 127.0.0.1"),
        (srun(1) | {"RANK": "5", "WORLD_SIZE": "8"}, "alone"),  # torchrun's own stand.
        (open_mpi(1), "1 2 1 2 0 127.0.0.1"),
        (open_mpi(0, 1, 1), "alone"),
        (open_mpi(3, 4) | address, "3 4 1 2 - -"),
        (open_mpi(3, 4) | srun(1, JOB_NODELIST="a[1-2]"), "3 4 1 2 - a1"),
        (hydra(1) | batch, "1 2 1 2 0 127.0.0.1"),
        (hydra(2, 4) | srun(1) | address, "2 4 0 2 - -"),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"} | address, "1 2 1 - - -"),
    ):
        assert place(environment) == expected, environment
    assert native.machine_of(3, ["a", "b", "a", "b"], [0, 0, 1, 1]) == 1
    assert native.machine_of(2, ["a", "b", "a", "b"], [0, 0, 1, 1]) == 0


def test_jsrun_lists_its_launch_node_first(tmp_path):
    (tmp_path / "hosts").write_text("batch\na\nb\n")
    said = {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "0", "LOCAL_SIZE": "1"}
    task = {f"JSM_NAMESPACE_{name}": x for name, x in said.items()}
    assert place(task | {"LSB_DJOB_RANKFILE": str(tmp_path / "hosts")}) == "1 2 0 1 - a"


def test_the_tasks_of_a_step_agree_on_a_port_of_their_own():
    def port(environment):
        return native.launcher_variables(environment).get("MASTER_PORT")

    assert port(srun(0)) == port(srun(1)) == "19567" != port(srun(1, STEP_ID=1))
    assert port(srun(1) | {"MASTER_PORT": "1234"}) is None
    jobs = [port(open_mpi(k) | {"PMIX_NAMESPACE": name}) for name in "ab" for k in range(2)]
    assert jobs[0] == jobs[1] != jobs[2] == jobs[3]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (open_mpi(1, 4), "mpirun has started 4 tasks.*set MASTER_ADDR"),
        (hydra(1, 4), "set MASTER_ADDR"),
        (srun(1, hosts=None), "srun has started 2 tasks.*set MASTER_ADDR"),
        (srun(1, hosts="a[1-"), "cannot be read"),
        (srun(2), "task 2 of only 2"),
        (srun(1, LOCALID="x"), "SLURM_LOCALID must be set to a number"),
    ],
)
def test_a_task_that_cannot_find_the_others_is_not_left_alone(environment, message, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for start in (strop.Job, lambda: strop.shard(nn.Linear(2, 2))):
        with pytest.raises(strop.RankError, match=message):
            start()


def warnings_of(**options):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        strop.Job(**options)
    return " ".join(str(each.message) for each in found)


def test_tasks_join_one_job():
    def where(job):
        return job.all_gather(torch.tensor([job.global_rank, job.local_rank, job.node_rank]))

    def under_srun(rank):
        os.environ.update(srun(rank, 4, 2, JOB_ID=port - 15000))
        job = strop.Job(timeout=60)
        assert warnings_of(devices=2, num_nodes=2) == ""
        told = "ignored: the launcher has started 4 ranks on 2 machines, 2 on this one"
        assert warnings_of(devices=4) == f"devices=4 is {told}"
        assert warnings_of(num_nodes=1) == f"num_nodes=1 is {told}"
        return where(job)

    def under_mpirun(rank):
        os.environ.update(open_mpi(rank, 4), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        model = strop.shard(seeded(lambda: nn.Linear(4, 4), rank), timeout=60)
        assert torch.equal(model.state_dict()["weight"], seeded(lambda: nn.Linear(4, 4)).weight)
        return where(strop.Job())

    def by_node_rank(node):
        os.environ.update(NODE_RANK=str(node), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        return strop.Job("ddp_fork", devices=2, num_nodes=2, timeout=60).launch(where)

    def by_a_script(rank):
        os.environ.update(NODE_RANK=str(rank // 2), LOCAL_RANK=str(rank % 2), WORLD_SIZE="4")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        return where(strop.Job(devices=2, num_nodes=2, timeout=60))

    def by_a_plugin(rank):
        class Cluster:
            creates_processes_externally, main_address, main_port = True, "127.0.0.1", port
            world_size, global_rank = lambda _: 4, lambda _: rank
            node_rank, local_rank = lambda _: rank // 2, lambda _: rank % 2

        return where(strop.Job(plugins=Cluster(), timeout=60))

    for body in (under_srun, under_mpirun, by_node_rank, by_a_script, by_a_plugin):
        size = 2 if body is by_node_rank else 4
        port = free_port()
        for places in on_ranks(size, body, joins=False):
            assert places.tolist() == [[0, 0, 0], [1, 1, 0], [2, 0, 1], [3, 1, 1]]


def test_a_batch_script_without_srun_runs_alone_and_says_so(monkeypatch):
    for name, value in srun(0, STEP_ID=None, STEP_NUM_TASKS=None).items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning, match="has 2 tasks, but the program runs alone"):
        assert strop.Job().world_size == 1
    assert warnings_of(devices=2) == warnings_of(strategy="single") == ""


def test_a_notebook_forks_its_ranks_as_often_as_it_likes():
    def body(_):
        sys.ps1 = ">>> "
        job = strop.Job(devices=2, timeout=60)
        with pytest.raises(RuntimeError, match="give it a function"):
            job.launch()
        with pytest.raises(Exception, match="ZeroDivisionError"):
            job.launch(lambda job: 1 / job.global_rank)
        return [job.launch(lambda job, k: job.all_reduce(k, reduce_op="sum"), k) for k in (1, 2)]

    assert on_ranks(1, body, joins=False) == [[2, 4]]


SCRIPT = """
import os
os.chdir("scripts")
import strop

job = strop.Job("ddp", devices=2, timeout=100)
job.launch()
job.print(job.all_gather(job.global_rank).tolist())
"""


def test_launch_runs_the_command_again_from_where_it_was_given(tmp_path, monkeypatch):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/train.py").write_text(SCRIPT)
    command = [sys.executable, "scripts/train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout == "[0, 1]\n", done.stderr

    spec = types.SimpleNamespace(name="scripts.train")  # As under `python -m`.
    main = types.SimpleNamespace(__file__=str(tmp_path / "scripts/train.py"), __spec__=spec)
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert process_group._starting_folder() != str(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert process_group._starting_folder() == str(tmp_path)
