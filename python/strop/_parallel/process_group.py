"""Starting ranks and joining them, on torch.distributed's process groups."""

import atexit
import contextlib
import itertools
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed as dist

from strop import _private
from strop._common import random_state
from strop._native import native

RankError = native.RankError
RankError.__module__ = "strop"

DEFAULT_TIMEOUT = 1800.0
Timeout = float | timedelta | None

_groups: "weakref.WeakSet[native.Group]" = weakref.WeakSet()
_controls: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # Gloo's, by NCCL's.
_launched: list[native.LocalRanks] = []
_adopted: dict[str, str] = {}  # From srun or mpirun.
try:
    _first_folder = os.getcwd()  # The command may name its script from here.
except OSError:
    _first_folder = os.sep


def timeout_seconds(timeout: Timeout, otherwise: float = DEFAULT_TIMEOUT) -> float:
    value = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return otherwise if value is None else value


def has_rank() -> bool:
    """In torchrun's variables."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def ranks_are_started() -> bool:
    """Whether something has made this process one of several. It adopts a launcher's variables."""
    if dist.is_initialized():
        return True
    try:
        _adopted.update(variables := native.adopt_launcher())
    except native.Failure as error:
        raise native.RankError(str(error)) from None
    os.environ.update(variables)  # Python has a copy of its own.
    return has_rank()


def is_interactive() -> bool:
    """Whether there is no command that would run this program again."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules or sys.argv[0] in ("", "-")


def _starting_folder() -> str:
    """Where the command was given, though the program may have left before it imported Strop."""
    main = sys.modules.get("__main__")
    file, spec = getattr(main, "__file__", None) or "", getattr(main, "__spec__", None)
    if spec is None or spec.name == "__main__":  # Python has joined the folder and the script.
        script = sys.argv[0] if spec is None else os.path.join(sys.argv[0], "__main__.py")
        is_relative = not os.path.isabs(script) and file.endswith(os.sep + script)
        return file.removesuffix(script) if is_relative else _first_folder
    # `python -m` has put the folder before the standard library. The module may be elsewhere.
    root = file.removesuffix(spec.name.replace(".", os.sep) + ".py").rstrip(os.sep) or os.sep
    early = itertools.takewhile(lambda x: x != os.path.dirname(os.__file__), sys.path)
    given = map(os.path.abspath, filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep)))
    return root if root in early and root not in given else _first_folder


def launch_ranks(count: int, timeout: float, nodes: int = 1) -> None:
    if is_interactive():
        raise RuntimeError(
            "launch starts the other ranks by running this program's command again, so it needs a "
            "script; in a notebook or at a prompt, give it a function for the ranks to run"
        )
    try:
        _launched.append(native.LocalRanks(count, _starting_folder(), timeout, nodes))
    except native.Failure as error:
        raise native.RankError(str(error)) from None
    os.environ.update(_launched[-1].variables())
    if _launched[-1].threads:
        torch.set_num_threads(_launched[-1].threads)


def _serve(local: int, variables: list[dict[str, str]], work: Any, result: Path) -> None:
    os.environ.update(variables[local])
    if threads := variables[local].get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    function, seed, state = pickle.loads(work) if isinstance(work, bytes) else work
    torch.manual_seed(seed)  # For the devices, which the first process may never have started.
    random_state.restore(state)
    value = function()
    if local == 0:
        result.write_bytes(pickle.dumps(value))
    _leave(os.getpid())


def run_on_ranks(function: Callable[[], Any], count: int, nodes: int, start_method: str) -> Any:
    """In new processes, which start with this one's random state. Gives the first one's result."""
    work: Any = (function, torch.initial_seed(), random_state.snapshot())
    if start_method != "fork":  # Torch's own way would have the ranks share the tensors' memory.
        work = pickle.dumps(work)
    with tempfile.TemporaryDirectory(prefix="strop-") as folder:
        variables = [native.local_variables(k, count, nodes, folder) for k in range(count)]
        result = Path(folder, "result")
        start: Any = torch.multiprocessing.start_processes
        start(_serve, (variables, work, result), count, start_method=start_method)
        return pickle.loads(result.read_bytes())


def _find_machine() -> None:
    """MPI does not number the machines."""
    places: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(places, (os.uname().nodename, int(os.environ["LOCAL_RANK"])))
    hosts, local_ranks = map(list, zip(*places, strict=True))
    os.environ["GROUP_RANK"] = str(native.machine_of(dist.get_rank(), hosts, local_ranks))


def _join(device: torch.device, timeout: float) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    limit = timedelta(seconds=timeout)
    store: dist.Store
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    native.prepare_to_join()
    try:
        if file := native.store_file():
            store = dist.FileStore(file, size)
            store.set_timeout(limit)
        else:
            shared, _, _ = next(dist.rendezvous("env://", rank, size, timeout=limit))
            store = dist.PrefixStore(native.attempt_name(timeout), shared)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        if _adopted and "GROUP_RANK" not in _adopted:
            _find_machine()
    except RuntimeError as error:
        raise native.RankError(f"rank {rank} could not join the others: {error}") from None
    native.note_joined()
    atexit.register(_leave, os.getpid())


def _leave(process: int) -> None:
    if os.getpid() != process:
        return
    for group in _groups:
        group.close()
    if dist.is_initialized():
        dist.destroy_process_group()
    for ranks in _launched:
        if failure := ranks.wait(hasattr(sys, "last_value")):
            print(f"strop: {failure}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # No other way changes the status this late.


def join_group(process_group: Any, device: torch.device, timeout: Timeout) -> native.Group:
    """Of every rank by default. It joins a launch that this process has not joined yet."""
    limit = timeout_seconds(timeout)
    if not dist.is_initialized() and ranks_are_started() and int(os.environ["WORLD_SIZE"]) > 1:
        _join(device, limit)
    if not dist.is_initialized():
        return native.Group()
    control: Any
    data = control = process_group or dist.group.WORLD
    if not isinstance(data, dist.ProcessGroup):
        raise TypeError(f"group must be a process group that has this rank, not {process_group!r}")
    if not _private.takes_cpu_tensors(data):
        if data not in _controls:  # One for all models, so that their calls fall into one order.
            members = dist.get_process_group_ranks(data)
            _controls[data] = dist.new_group(
                members, backend="gloo", use_local_synchronization=True
            )
        control = _controls[data]
    limit = timeout_seconds(timeout, _private.timeout_of(control))
    group = native.Group(data.group_name, control.group_name, limit)
    _groups.add(group)
    return group


@contextlib.contextmanager
def together(
    group: native.Group | None, what: str, kind: Callable[[str], Exception] = RuntimeError
) -> Iterator[None]:
    """If the block fails on one rank, it fails on the others too, with an error of this kind."""
    if group is None:
        yield
        return
    try:
        yield
    except native.RankError:
        raise
    except Exception as error:
        group.conclude(what, f"{type(error).__name__}: {error}".encode(errors="replace"))
        raise
    try:
        group.conclude(what, b"")
    except native.Failure as failure:
        raise kind(str(failure)) from None
