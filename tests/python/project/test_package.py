import importlib.metadata
import re
import subprocess
from pathlib import Path

import pytest
import torch

import strop
from strop._native import native

ROOT = Path(__file__).parents[3]


def test_the_version_and_the_requirement_name_the_torch():
    minor = ".".join(torch.__version__.split(".")[:2])
    assert strop.__version__.endswith(f"+torch{minor}")
    assert f"torch=={minor}.*" in importlib.metadata.requires("strop")


@pytest.mark.parametrize("name", [Path(native.__file__).name, "lib/libstrop_torch.so"])
def test_the_only_openmp_is_torchs(name):
    file = Path(strop.cmake_prefix_path) / name
    listing = subprocess.check_output(
        ["readelf", "--wide", "--dynamic", "--dyn-syms", file], text=True
    )
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", listing)
    assert "libtorch_cpu.so" in needed and not [x for x in needed if "omp" in x]
    assert re.search(r"UND GOMP_parallel\b", listing) and "__kmpc" not in listing


def test_a_folder_without_an_archive_is_refused_by_name(tmp_path):
    options = ["-S", ROOT, "-B", tmp_path / "build", f"-DSTROP_ARCHIVES={tmp_path}"]
    done = subprocess.run(["cmake", *options], capture_output=True, text=True)
    assert done.returncode != 0
    assert 'one archive with "highway" in its name' in " ".join(done.stderr.split())
