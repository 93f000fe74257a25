"""Faults of older versions of torch that Strop mends. Newer ones must pass too."""

import subprocess
import sys

import pytest
import torch

import strop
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


@pytest.mark.parametrize("member", ["scale", "shift", "act"])
@pytest.mark.parametrize("owner", [lambda x: x, type], ids=["instance", "class"])
def test_a_class_may_override_what_it_inherited(member, owner):
    class Base(torch.nn.Module):
        scale, shift, act = 2.0, classmethod(lambda _: 1.0), staticmethod(torch.sin)

    class Model(Base):
        def forward(self, x):
            return owner(self).act(x) * owner(self).scale + owner(self).shift()

    model, x = strop.compile(Model()), torch.randn(3)
    before = model(x)
    new = {"scale": 7.0, "shift": classmethod(lambda _: 5.0), "act": staticmethod(torch.cos)}
    setattr(Model, member, new[member])
    torch.testing.assert_close(model(x), model.forward(x))
    assert not torch.allclose(model(x), before)
    assert strop.explain(model).engine_calls == 3


def test_a_capture_may_follow_one_by_a_thread_that_has_ended():
    assert subprocess.check_output([sys.executable, "-c", AFTER_A_THREAD]).split() == [b"1", b"1"]
