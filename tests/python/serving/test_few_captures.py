"""One capture serves a batch of one, inference mode and any number of threads, if that is right."""

import pytest
import torch
import torch.nn.functional as F

import strop
import versions
from oracle import Function, check_call


def captures_for(function, batches):
    model = strop.compile(Function(function))
    for i, batch in enumerate(batches):
        x = torch.randn(batch, 3 + i, 4)
        found, expected = check_call(model, x), function(x)
        assert found.squeeze().stride() == expected.squeeze().stride()
        assert (found.data_ptr() == x.data_ptr()) == (expected.data_ptr() == x.data_ptr())
    return strop.explain(model).captures


@versions.needs_short_cuts
@pytest.mark.parametrize("batches", [(1, 1, 3, 1), (2, 3, 1)])
def test_a_batch_of_one_needs_no_capture_of_its_own(batches):
    assert captures_for(lambda x: F.scaled_dot_product_attention(x, x, x).mean(0), batches) == 2


def writes_through_a_copy(x):
    y = x + 1
    y.transpose(0, 1).contiguous().mul_(2)
    return y


@pytest.mark.parametrize("batches", [(1, 1, 3), (2, 3, 1)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda x: x * 2 if len(x) // 2 else x * 3,
        lambda x: (x + 1).squeeze().sum(0),
        lambda x: x.transpose(0, 1).contiguous(),
        writes_through_a_copy,
    ],
)
def test_a_batch_of_one_that_behaves_otherwise_gets_its_own(function, batches):
    assert captures_for(function, batches) == 3


@versions.needs_short_cuts
def test_modes_and_threads_share_a_capture():
    model, threads = strop.compile(torch.nn.Linear(4, 4).eval()), torch.get_num_threads()
    x = torch.randn(2, 4)
    check_call(model, x)
    with torch.inference_mode():
        assert check_call(model, x).is_inference() and check_call(model, x + 1).is_inference()
    try:
        torch.set_num_threads(threads + 1)
        assert not check_call(model, x).is_inference()
    finally:
        torch.set_num_threads(threads)
    assert strop.explain(model).captures == 1
    with torch.autocast("cpu"):
        check_call(model, x, tolerance=2e-2)
    assert strop.explain(model).captures == 2


def test_a_model_that_asks_for_the_number_of_threads_gets_it():
    model, threads = (
        strop.compile(Function(lambda x: x * torch.get_num_threads())),
        torch.get_num_threads(),
    )
    try:
        for count in (threads + 1, threads):
            torch.set_num_threads(count)
            check_call(model, torch.ones(2))
    finally:
        torch.set_num_threads(threads)
