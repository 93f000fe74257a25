"""Mends, for the whole process, faults of older versions of torch that would make Strop wrong."""

import collections
import functools
import inspect
import operator
import threading
from typing import Any

import torch
from torch import _meta_registrations
from torch._dynamo.variables import dicts
from torch._refs import linalg
from torch._subclasses import fake_impls

from strop._private.compatibility import VERSION
from strop._private.exporting import sizes_down_to_one


def _keep_the_types_of_constant_dicts() -> None:
    """Each would be taken for a plain one, as in its text."""
    variable: Any = dicts.ConstDictVariable
    convert = variable.as_python_constant

    @functools.wraps(convert)
    def typed(self: Any) -> Any:
        items, kind = convert(self), self.python_type()
        if kind is collections.defaultdict:
            factory = getattr(self, "default_factory", None)
            return kind(factory and factory.as_python_constant(), items)
        return kind(items) if kind is collections.OrderedDict else items

    variable.as_python_constant = typed


def _trace_norms_over_negative_dimensions() -> None:
    """Such a dimension would stay in the result if its size is 1."""
    norm = inspect.unwrap(linalg.vector_norm)

    @functools.wraps(norm)
    def mended(x: torch.Tensor, ord: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dim is not None:
            dims = [dim] if isinstance(dim, int) else dim
            dim = [d + x.ndim if -x.ndim <= d < 0 else d for d in dims]
        return norm(x, ord, dim, *args, **kwargs)

    # Torch's tables and its dispatcher all hold the wrapper.
    (cell,) = (x for x in linalg.vector_norm.__closure__ or () if x.cell_contents is norm)
    cell.cell_contents = mended


def _trace_pooling_without_parity() -> None:
    """Its division would tie a trace to whether each side is even."""
    registrations: Any = _meta_registrations
    registrations.div_rtn = operator.floordiv


def _trace_slices_with_known_sizes() -> None:
    """A slice up to a `min` of sizes would be taken to depend on data. A guard does less harm."""
    op, table = torch.ops.aten.slice.Tensor, fake_impls.op_implementations_dict
    trace = table[op]

    def guarded(*args: Any, **kwargs: Any) -> Any:
        with sizes_down_to_one(False):
            return trace(*args, **kwargs)

    table[op] = guarded


def _keep_fake_cuda_on_the_main_thread() -> None:
    """With no GPU, the first trace gives the process a stand-in for CUDA that belongs to its
    thread. Once that thread has ended, the next trace crashes."""
    install = torch._C._ensureCUDADeviceGuardSet
    torch._C._ensureCUDADeviceGuardSet = lambda: (
        install() if threading.current_thread() is threading.main_thread() else None
    )


if VERSION < (2, 13):
    _keep_the_types_of_constant_dicts()
    _trace_norms_over_negative_dimensions()
    _trace_pooling_without_parity()
if VERSION < (2, 12):
    _trace_slices_with_known_sizes()
    _keep_fake_cuda_on_the_main_thread()
