"""Fetches Python's packages where there is a network, and lays them out where there is none."""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from . import BUILD, CARRIED, INSTALLED, ROOT, Failure

LIMIT = 64 << 20  # For the sources and all that is carried.
PYTHON, PROCESSOR = "3.12", "x86_64"  # Of the machine that the wheels are for.
WITH_DEPENDENCIES = (
    *("numpy", "tqdm", "safetensors", "pytest", "pytest-xdist", "cloudpickle"),
    *("transformers", "lightning-utilities"),
)
ALONE = ("lightning", "torchmetrics")  # Their dependencies would bring torch.
# Torch brings the first three, and the last only downloads.
LEFT_BEHIND = ("filelock", "fsspec", "typing_extensions", "hf_xet")


def _distribution(file_name: str) -> str:
    return file_name.partition("-")[0].lower().replace(".", "_")


def check_size(sources: list[Path], carried: list[Path], limit: int = LIMIT) -> str:
    sizes = [sum(file.stat().st_size for file in files) for files in (sources, carried)]
    text = (
        f"{sizes[0] / 2**20:.1f} MiB of sources and {sizes[1] / 2**20:.1f} MiB of carried "
        f"files, where the limit is {limit >> 20} MiB"
    )
    if sum(sizes) >= limit:
        largest = sorted(sources + carried, key=lambda file: -file.stat().st_size)[:3]
        raise Failure(f"too much: {text}. The largest are {', '.join(x.name for x in largest)}")
    return text


def carry() -> str:
    """Replaces the carried wheels, unless the new ones would pass the limit."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")
    sources = [ROOT / x for x in names if (ROOT / x).is_file() and not x.startswith("carried/")]
    wheels = CARRIED / "wheels"
    others = [x for x in CARRIED.rglob("*") if x.is_file() and wheels not in x.parents]
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder]
        download += ["--only-binary=:all:", "--python-version", PYTHON]
        for tag in ("2014", *(f"_2_{glibc}" for glibc in range(17, 29))):
            download += ["--platform", f"manylinux{tag}_{PROCESSOR}"]
        for wanted in (WITH_DEPENDENCIES, ("--no-deps", *ALONE)):
            if subprocess.run([*download, *wanted]).returncode:
                raise Failure("pip could not download the packages")
        kept = [x for x in Path(folder).iterdir() if _distribution(x.name) not in LEFT_BEHIND]
        text = check_size(sources, others + kept)
        shutil.rmtree(wheels, ignore_errors=True)
        wheels.mkdir(parents=True)
        for wheel in kept:
            shutil.move(wheel, wheels)
    return text


def _requirements(archive: zipfile.ZipFile) -> list[str]:
    (name,) = (x for x in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", x))
    lines = re.findall(r"^Requires-Dist: ([\w.-]+)(.*)", archive.read(name).decode(), re.MULTILINE)
    return [required for required, rest in lines if "extra" not in rest]


def unpack(
    wheels: Path, site: Path, wanted: Sequence[str] = (*WITH_DEPENDENCIES, *ALONE)
) -> list[str]:
    """Unpacks those that this Python lacks. Returns the others, with the versions that it has.

    What only those others need stays packed: an older one might import it, and fail.
    """
    if not (files := {_distribution(x.name): x for x in wheels.glob("*.whl")}):
        raise Failure(f"{wheels} has no wheels: run `make carry` where there is a network")
    shutil.rmtree(site, ignore_errors=True)
    site.mkdir(parents=True)
    suitable = ("none", "abi3", f"cp{sys.version_info.major}{sys.version_info.minor}")
    own, pending = [], list(wanted)
    while pending:
        name = _distribution(pending.pop().replace("-", "_"))
        if (wheel := files.pop(name, None)) is None:
            continue
        try:
            own.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            if wheel.stem.split("-")[-2] not in suitable:
                raise Failure(f"{wheel.name} is for another Python than {sys.executable}") from None
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
                pending += _requirements(archive)
    return sorted(own)


def install_strop() -> None:
    """As a wheel would, less the command and the C++ libraries, which no step needs."""
    import tomllib  # Python 3.10 has none, and needs none to carry.

    shutil.rmtree(INSTALLED, ignore_errors=True)
    shutil.copytree(ROOT / "python/strop", INSTALLED / "strop")
    for file in (*BUILD.glob("_C.*.so"), BUILD / "_built_for.py"):
        shutil.copy(file, INSTALLED / "strop")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    version = _cached("CMAKE_PROJECT_VERSION")
    (facts := INSTALLED / f"strop-{version}.dist-info").mkdir()
    (facts / "METADATA").write_text(f"Metadata-Version: 2.1\nName: strop\nVersion: {version}\n")
    (facts / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )


def _cached(variable: str) -> str:
    lines = (BUILD / "CMakeCache.txt").read_text().splitlines()
    return next(line.partition("=")[2] for line in lines if line.startswith(f"{variable}:"))
