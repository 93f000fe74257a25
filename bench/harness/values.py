"""Compares a contestant's output with eager's."""

import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

# Relative to a tensor's largest value. Reordered fp32 sums stay near 1e-6; bf16 gives about 1e-2.
TOLERANCE = 1e-4
# Against float32, which eager's own results in half precision miss by up to a few hundredths.
HALF_TOLERANCE = 1e-1

Values = list[np.ndarray]


def flatten(output: Any) -> Values:
    """Copies the leaves of nested tuples, lists and dicts, as a peer may reuse its buffers."""
    leaves = (leaf for leaf in tree_leaves(output) if leaf is not None)
    widened = (x.float() if getattr(x, "dtype", None) is torch.bfloat16 else x for x in leaves)
    return [np.asarray(x.cpu() if torch.is_tensor(x) else x).copy() for x in widened]


def max_error(actual: Values, expected: Values) -> float:
    """The largest difference, relative to the largest value of the expected tensor it lies in.

    It is infinite if shapes, integers or non-finite values differ.
    """
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    return max(map(_error, actual, expected), default=0.0)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    if not np.issubdtype(expected.dtype, np.inexact):
        return 0.0 if np.array_equal(actual, expected) else math.inf
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    scale = np.abs(expected[finite]).max(initial=0.0) or 1.0
    return float(np.abs(actual[finite] - expected[finite]).max(initial=0.0) / scale)
