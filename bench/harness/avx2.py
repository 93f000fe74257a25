"""Holds a worker's libraries to AVX2 on a processor that has more, and checks that they obey."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from bench.harness.job import Call

ARCHITECTURE = "x86-64-v3"  # AVX2 and FMA, to a compiler.
NOT_HELD = "it cannot be held to AVX2"

# Each is read once, when its library starts.
ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",  # Eager's own kernels, and Inductor's vectors.
    "TORCHINDUCTOR_CPP_MARCH": ARCHITECTURE,  # What the compiler vectorizes by itself.
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # Torch's oneDNN, and OpenVINO's.
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD",
}


class NotHeldError(Exception):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"{NOT_HELD}: {evidence}")


def is_available() -> bool:
    return {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split())


@functools.cache
def _helper() -> ctypes.CDLL:
    """It learns what the processor really has as it is loaded."""
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "avx2.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.marks_are_whole.restype = ctypes.c_bool
    return library


def hold_later_libraries() -> None:
    """ONNX Runtime has no setting, and some of OpenVINO's kernels heed none. So where Linux can
    trap CPUID, they are told that the processor has nothing newer."""
    _helper().hide_newer_instructions()


def hold_strop() -> None:
    """Strop has no setting either, so this tells Highway, which picks its kernels."""
    from strop._native import native

    name, highway_avx2 = "_ZN3hwy26SetSupportedTargetsForTestEl", 1 << 9
    if set_targets := getattr(ctypes.CDLL(native.__file__), name, None):  # If Highway is shared.
        set_targets(ctypes.c_int64(highway_avx2))
    native.use_instructions("widening")  # No VNNI, BF16 or AMX.
    if (found := native.instruction_set()) != "AVX2":
        raise NotHeldError(f"Strop uses {found}")


def require_held(call: Call) -> None:
    """Raises if a warm call runs AVX-512 code on this thread, which shares in its work."""
    if (found := torch.backends.cpu.get_cpu_capability()) != "AVX2":
        raise NotHeldError(f"torch uses {found}")
    _helper().mark_registers()
    for _ in range(3):
        call()
    if not _helper().marks_are_whole():
        raise NotHeldError("its calls write to the registers of AVX-512")
