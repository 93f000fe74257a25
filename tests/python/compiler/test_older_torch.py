"""Faults of older versions of torch that Strop mends. Newer ones must pass too."""

import subprocess
import sys

import pytest
import torch

from oracle import check

AFTER_A_THREAD = """
import threading, torch, strop

def call(width):
    model = strop.compile(torch.nn.Linear(width, 2))
    model(torch.ones(width))
    print(strop.explain(model).engine_calls)

(thread := threading.Thread(target=call, args=[3])).start()
thread.join()
call(4)
"""


@pytest.mark.parametrize("dim", [-1, (-1, 0), (-1, -3)])
def test_a_norm_drops_a_dimension_of_size_one(dim):
    check(
        lambda x: torch.linalg.vector_norm(x, 1, dim) + x.norm(2, dim).dim(), torch.randn(1, 3, 1)
    )


def test_a_capture_may_follow_one_by_a_thread_that_has_ended():
    assert subprocess.check_output([sys.executable, "-c", AFTER_A_THREAD]).split() == [b"1", b"1"]
