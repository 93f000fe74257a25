"""The steps, in their order."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import partial

from . import BUILD, CARRIED, INSTALLED, SITE, Failure, packages, results
from .running import Attempt, Skipped, Step

CORES = len(os.sched_getaffinity(0))
WORKERS = min(CORES, 8)  # Of pytest. Each takes its own memory on the GPU.
IS_SMALL = CORES < 8  # Inductor then compiles so slowly that a step has time for one small model.
TESTS = "tests/python"
ON_DEVICE = ("eager", "inductor", "inductor-reduce-overhead", "strop")
ON_CPU = ("eager", "inductor", "onnxruntime", "openvino", "strop")
_WHICH_STROP = f"""
import sys, strop
sys.exit(0 if strop.__file__.startswith({str(INSTALLED)!r}) else f"{{strop}} is in the way")
"""
# The processor's flag is not enough, because the kernel may refuse the tiles.
_HAS_AMX = "import strop._C, sys; sys.exit(0 if 'AMX' in strop._C.instruction_set() else 3)"


def environment() -> dict[str, str]:
    """Nothing is downloaded, and caches go into the build folder."""
    inherited = {key: x for key, x in os.environ.items() if not key.startswith(("MAKE", "MFLAGS"))}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [str(INSTALLED), str(SITE), os.getenv("PYTHONPATH")]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONPYCACHEPREFIX": str(BUILD / "bytecode"),
        "PYTHONUNBUFFERED": "1",
        "CCACHE_BASEDIR": str(BUILD.parents[1]),
        "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "inductor"),
        "HF_HOME": str(BUILD / "hub"),
        "HF_HUB_OFFLINE": "1",
    }


def _unpack(attempt: Attempt) -> str:
    if own := packages.unpack(CARRIED / "wheels", SITE):
        attempt.notes.append(f"The machine's own are used of {', '.join(own)}.")
    attempt.run(sys.executable, "-c", "import numpy, pytest, tqdm, xdist")
    return f"{len(list(SITE.glob('*.dist-info')))} carried, {len(own)} of the machine's own"


def _build(target: str, attempt: Attempt) -> str:
    attempt.run("cmake", "--build", BUILD, "--parallel", str(CORES), "--target", target)
    return f"the target {target}"


def _configure(attempt: Attempt) -> str:
    if not any((archives := CARRIED / "archives").glob("*")):
        raise Failure(f"{archives} has no archives: run `make carry` where there is a network")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_OPTIMIZE_DEPENDENCIES": "ON",  # Make would otherwise build one layer at a time.
        "Python_EXECUTABLE": sys.executable,
        "SKBUILD_SCRIPTS_DIR": "bin",
        "STROP_ARCHIVES": archives,
        "STROP_PYTHON": "ON",
        "STROP_TESTS": "ON",
        "STROP_WERROR": "ON" if os.getenv("CI") else "OFF",
    }
    defined = [f"-D{name}={value}" for name, value in options.items()]
    generator = "Ninja" if shutil.which("ninja") else "Unix Makefiles"  # For a new folder alone.
    attempt.run("cmake", "-S", ".", "-B", BUILD, *defined, CMAKE_GENERATOR=generator)
    return _build("strop_kernels", attempt)


def _build_extension(attempt: Attempt) -> str:
    done = _build("_C", attempt)
    packages.install_strop()
    attempt.run(sys.executable, "-c", _WHICH_STROP)
    return done


def _test(arguments: Sequence[str], attempt: Attempt, workers: int = WORKERS) -> str:
    junit = attempt.log.with_suffix(".xml")
    status = attempt.status_of(
        *(sys.executable, "-m", "pytest", "-v", "--tb=short", f"--junitxml={junit}"),
        *("-p", "no:cacheprovider", "-p", "xdist.plugin", f"-n{workers}", "--dist=worksteal"),
        *arguments,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # The machine's plugins are no part of the tests.
        OMP_WAIT_POLICY="passive",
        OMP_NUM_THREADS="2",
    )
    return results.of_tests(junit, status, attempt.notes)


def _require_amx(attempt: Attempt) -> None:
    """A step that is named runs anyway, on the plain C++ twin of AMX."""
    status = attempt.status_of(sys.executable, "-c", _HAS_AMX)
    if status not in (0, 3):
        raise Failure("Strop could not tell which instructions it uses")
    if status and not attempt.is_named:
        raise Skipped("this machine offers no AMX")
    if status:
        attempt.notes.append("This machine offers no AMX, so only its twin can be tested.")


def _build_for_amx(attempt: Attempt) -> str:
    _require_amx(attempt)
    return _build("strop_tests", attempt)


def _test_amx(attempt: Attempt) -> str:
    _require_amx(attempt)
    _build("strop_tests", attempt)
    attempt.run(BUILD / "tests/cpp/strop_tests", "--gtest_brief=1")
    in_python = _test([f"{TESTS}/engine/test_half.py", "-k", "test_the_zoo and own"], attempt)
    return f"the engine's tests; in Python, {in_python}"


def _bench(
    arguments: Sequence[str], contestants: Sequence[str], required: Sequence[str], attempt: Attempt
) -> str:
    file = attempt.log.with_suffix(".json")
    try:
        attempt.run(
            *(sys.executable, "-m", "bench", *arguments, "--only", ",".join(contestants)),
            *("--rounds", "5", "--seconds", "5", "--json", file),
        )
    finally:
        attempt.notes += attempt.log.read_text(errors="replace").splitlines()[1:]
    return results.of_benchmark(file, required)


def steps_for(device: str) -> list[Step]:
    def test(name: str, *arguments: str, workers: int = WORKERS) -> Step:
        action = partial(_test, [f"--device={device}", *arguments], workers=workers)
        return Step(f"test-{name}", action, "build-extension")

    def on_device(name: str, *arguments: str) -> Step:
        action = partial(_bench, ["--device", device, *arguments], ON_DEVICE, ON_DEVICE)
        return Step(f"bench-{name}", action, "build-extension")

    def on_cpu(threads: int) -> Step:
        models = ["ranker-b128"] if IS_SMALL else ["minilm-1x128", "resnet18-b1"]
        # With too few cores the figures mean little, and are not worth Inductor's minute.
        field = [name for name in ON_CPU if name != "inductor" or threads <= CORES]
        action = partial(_bench, [*models, "--threads", str(threads)], field, ("eager", "strop"))
        return Step(f"bench-cpu-{threads}", action, "build-extension")

    compiler, zoo, tuning, job, parallel = (
        f"{TESTS}/{x}" for x in ("compiler", "engine/test_zoo.py", "tuning", "job", "parallel")
    )
    taken = [f"--ignore={x}" for x in (compiler, zoo, tuning, job, parallel)]
    models = ["minilm-1x16"] if IS_SMALL else ["minilm-1x16", "resnet18-b1", "gpt2-1x32"]
    return [
        Step("packages", _unpack),
        Step("build-kernels", _configure, "packages"),
        Step("build-engine", partial(_build, "engine"), "build-kernels"),
        Step("build-extension", _build_extension, "build-engine"),
        test("contract", compiler, "-k", "test_contract_"),
        test("training", compiler, "-k", "not test_contract_"),
        test("zoo", zoo, "-k", "not gradients"),
        test("zoo-training", zoo, "-k", "gradients"),
        test("tuning", tuning),
        test("checkpoints", TESTS, *taken),  # And any other test that takes a device.
        # Jobs that share a GPU with other jobs may wait for each other for ever.
        test("job", job, parallel, workers=0),
        on_device("inference", *models),
        on_device("training", "--train", "ranker-b128" if IS_SMALL else "minilm-8x64"),
        *map(on_cpu, (1, 4, 16)),
        Step("build-amx", _build_for_amx, "build-extension"),
        Step("test-amx", _test_amx, "build-amx"),
    ]
