"""The command line, and what is checked before any step."""

import argparse
import hashlib
import json
import shutil
import signal
import subprocess
import sys
from typing import Any

from . import BUILD, CARRIED, ROOT, Failure, packages
from .running import Session
from .steps import CORES, environment, steps_for

_SOURCES = ("bench", "cmake", "include", "python", "scripts", "src", "tests")
_PROBE = """
import json, platform, sys, torch
count = torch.cuda.device_count() if sys.argv[1] == "cuda" and torch.cuda.is_available() else 0
names = [torch.cuda.get_device_name(index) for index in range(count)]
print(json.dumps({"python": platform.python_version(), "torch": torch.__version__, "gpus": names}))
"""


def _describe_machine(device: str) -> str:
    probe = subprocess.run(
        [sys.executable, "-B", "-c", _PROBE, device], capture_output=True, text=True
    )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise Failure(f"{sys.executable} cannot use torch: {cause}. PYTHON= names another Python")
    facts: dict[str, Any] = json.loads(probe.stdout.splitlines()[-1])
    if device == "cuda" and not facts["gpus"]:
        raise Failure(f"torch {facts['torch']} finds no GPU. DEVICE=cpu rehearses without one")
    if not shutil.which("cmake"):
        raise Failure("cmake is not on the PATH")
    text = f"Python {facts['python']}, torch {facts['torch']}, {CORES} cores"
    if device == "cpu":
        return f"A rehearsal on the CPU, in which nothing runs on a GPU. {text}."
    alone = " NCCL has one rank, so it sends nothing; several ranks share the GPU, over gloo."
    return f"{', '.join(facts['gpus'])}. {text}.{alone * (len(facts['gpus']) == 1)}"


def _stamp(machine: str) -> str:
    digest = hashlib.sha256(f"{machine} {sys.executable}".encode())
    files = [x for folder in _SOURCES for x in (ROOT / folder).rglob("*")]
    for file in sorted([*files, ROOT / "CMakeLists.txt", ROOT / "pyproject.toml"]):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file) + file.read_bytes())
    digest.update(str(sorted(CARRIED.rglob("*"))).encode())
    return digest.hexdigest()


def _run(device: str, names: list[str]) -> bool:
    steps = steps_for(device)
    known = [step.name for step in steps]
    if unknown := [name for name in names if name not in known]:
        raise Failure(f"there is no step {unknown[0]!r}; the steps are {', '.join(known)}")
    machine, folder = _describe_machine(device), BUILD / f"results-{device}"
    session = Session(steps, folder, _stamp(machine), machine, environment())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # It ends the step too.
    is_good = session.run(names)
    if not names:
        print(f"\n{session.summary()}")
    print(f"{'Passed' if is_good else 'FAILED'}. The summary and the logs are in {folder}")
    return is_good


def main() -> int:
    parser = argparse.ArgumentParser("scripts/test-gpu", description="See docs/gpu.md.")
    parser.add_argument("steps", nargs="*", help="default: all that have not passed yet")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--carry", action="store_true", help="fetch the wheels, and do no step")
    args = parser.parse_args()
    try:
        if args.carry:
            print(packages.carry())
            return 0
        return 0 if _run(args.device, args.steps) else 1
    except Failure as failure:
        print(f"test-gpu: {failure}", file=sys.stderr)
        return 2
