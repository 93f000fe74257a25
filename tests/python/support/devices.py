"""The device of the tests that take the fixture `device`. `pytest --device=NAME` chooses it.

"opaque" stands in for one GPU on a machine that has none. Its tensors are the CPU's, but the engine
can address none of them, and the tests go the way that they go on a GPU.
"""

import contextlib
import os

import pytest
import torch

from strop._compiler import translation

NAMES = ("cpu", "cuda", "opaque")
name = "cpu"
_uses_by_ranks = 0


def choose(chosen):
    """Once in each process, before anything has asked about GPUs."""
    global name
    name = chosen
    if name == "cuda":
        # Convolutions would take TF32, whose error is a hundred times what the tests allow.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A `Job` would take any GPU that it finds.


def is_native():
    """Whether the engine's own kernels run. Elsewhere its programs leave every op to torch."""
    return name == "cpu"


def current():
    if name == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def as_default():
    """Every tensor and module is made on the device, in this thread, so none can be forgotten."""
    return contextlib.nullcontext() if is_native() else current()


def cpu_only(reason):
    return pytest.mark.cpu_only(reason=reason)


# The backends that `strop.tune` may hand a graph to, as a test's parameters.
PEERS = [
    *(
        pytest.param(peer, marks=cpu_only("its runtime takes numpy's arrays"))
        for peer in ("openvino", "onnxruntime")
    ),
    "inductor",
]


def count_ranks(wanted):
    """As many of them as NCCL can take, which is one for each GPU."""
    return min(
        wanted, torch.cuda.device_count() if name == "cuda" else wanted if is_native() else 1
    )


def random_state():
    """Of the CPU's generator, and of the device's."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if name == "cuda" else [])]


def set_random_state(state):
    torch.set_rng_state(state[0])
    if name == "cuda":
        torch.cuda.set_rng_state(state[1])


def make_opaque(patch):
    patch.setattr(translation, "_why_opaque", lambda _: "a tensor is on another device")
    patch.setattr("strop._compiler.dropout._is_ours", lambda _: False)


def note_use_by_ranks():
    global _uses_by_ranks
    _uses_by_ranks += 1


def _uses():
    return _uses_by_ranks + torch.cuda.memory_stats().get("allocation.all.allocated", 0)


@contextlib.contextmanager
def in_use():
    """On a GPU, the block's programs must have a tensor there. With none, it must allocate one."""
    with pytest.MonkeyPatch.context() as patch:
        if name == "opaque":
            make_opaque(patch)
        if name != "cuda":
            yield
            return
        before, seen, why_opaque = _uses(), set(), translation._why_opaque
        patch.setattr(
            translation, "_why_opaque", lambda x: seen.add(x.device.type) or why_opaque(x)
        )
        yield
        torch.cuda.synchronize()  # So a kernel's error is blamed on this test.
        assert "cuda" in seen if seen else _uses() > before, "the test ran nothing on the GPU"
