"""How far a model's outputs are from eager's."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from strop._native import native


def _leaves(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Rational):
        yield path, float(value.real)
        yield from [] if isinstance(value, numbers.Real) else [(path, float(value.imag))]
    elif isinstance(value, Tensor | numbers.Number | str | bytes) or value is None:
        yield path, value
    elif hasattr(value, "__array_interface__"):  # Arrays and images.
        import numpy

        array = numpy.array(value)
        yield path, torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        parts = (
            value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        )
        yield path, len(parts)
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _leaves(part, f"{path}[{key!r}]", seen)


def _outputs_of(result: Any) -> list[tuple[str, Any]]:
    """Each tensor and array is an output, and so are all the lone floats together."""
    leaves = list(_leaves(result, "output", set()))
    floats = [(path, x) for path, x in leaves if isinstance(x, float)]
    name = floats[0][0] + " and the other floats" * (len(floats) > 1) if floats else "output"
    together = torch.tensor([x for _, x in floats], dtype=torch.float64)
    return [(path, x) for path, x in leaves if not isinstance(x, float)] + [(name, together)]


def _error(actual: Any, expected: Any) -> float:
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return 0 if type(actual) is type(expected) and actual == expected else math.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if expected.is_complex():
        return native.relative_error(torch.view_as_real(actual), torch.view_as_real(expected))
    if expected.is_floating_point():
        return native.relative_error(actual, expected)
    return 0 if torch.equal(actual, expected) else math.inf  # One id is no nearer than another.


def worst_output(actual: Any, expected: Any) -> tuple[float, str]:
    """The largest relative L2 error of any output, and its name. Only floats may differ at all."""
    found, wanted = _outputs_of(actual), _outputs_of(expected)
    errors = [(_error(a, b), name) for (_, a), (name, b) in zip(found, wanted, strict=False)]
    errors += [(math.inf, "the number of outputs")] * (len(found) != len(wanted))
    return max(errors, key=lambda each: math.inf if math.isnan(each[0]) else each[0])


def rounding_noise(modules: Iterable[nn.Module]) -> float:
    """How far apart two right answers may lie, if the modules compute in half precision; else 0."""
    parameters = [p for module in modules for p in module.parameters(recurse=False)]
    dtypes = {p.dtype for p in parameters}
    for kind in {p.device.type for p in parameters} or {"cpu"}:
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            dtypes.add(torch.get_autocast_dtype(kind))
    halves = dtypes & {torch.bfloat16, torch.float16}
    return 4 * max((torch.finfo(dtype).eps for dtype in halves), default=0)


def is_discrete(result: Any) -> bool:
    tensors = [x for _, x in _outputs_of(result) if isinstance(x, Tensor) and x.numel()]
    return not any(x.is_floating_point() or x.is_complex() for x in tensors)


def has_outputs(result: Any) -> bool:
    parts = [x for _, x in _leaves(result, "", set())]
    return any(not isinstance(x, int | None) for x in parts) or isinstance(
        result, int | list | tuple
    )
