"""Mends, for the whole process, faults of older versions of torch that would make Strop wrong."""

import collections
import functools
import inspect
import operator
import threading
from types import FunctionType
from typing import Any

import torch
from torch import _meta_registrations
from torch._dynamo import guards
from torch._dynamo.source import AttrSource, TypeDictSource
from torch._dynamo.variables import ConstantVariable, dicts, user_defined
from torch._refs import linalg
from torch._subclasses import fake_impls

from strop._private.compatibility import VERSION
from strop._private.exporting import sizes_down_to_one
from strop._private.missing_guards import guard_membership


def _guard_code_of_methods() -> None:
    """A capture would outlive a change to a class's `forward`, or to another of its methods."""
    variable: Any = user_defined.UserDefinedObjectVariable
    find = variable.get_source_by_walking_mro

    @functools.wraps(find)
    def guarded(self: Any, *args: Any) -> Any:
        source = find(self, *args)
        member, place = inspect.getattr_static(type(self.value), args[-1]), source
        if type(member) is classmethod:
            member, place = member.__func__, AttrSource(source, "__func__")
        if type(member) is FunctionType:
            guards.install_guard(place.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
        return source

    variable.get_source_by_walking_mro = guarded


def _guard_against_overriding(variable: Any, is_class: bool) -> None:
    """A capture would go on using an inherited member after the class itself had gained one."""
    find = variable.get_source_by_walking_mro

    @functools.wraps(find)
    def guarded(self: Any, *args: Any) -> Any:
        source, name = find(self, *args), args[-1]
        kind, place = (self.value, self.source) if is_class else (type(self.value), self.cls_source)
        if name not in vars(kind):
            guard_membership(TypeDictSource(place), name, is_present=False)
        return source

    variable.get_source_by_walking_mro = guarded


def _guard_members_of_classes() -> None:
    """A capture would outlive a change to a constant or a class method that it got from a class."""
    variable: Any = user_defined.UserDefinedClassVariable
    get = variable.var_getattr

    @functools.wraps(get)
    def guarded(self: Any, tx: Any, name: str) -> Any:
        member = inspect.getattr_static(self.value, name, ...)
        if self.source and type(member) is classmethod and type(member.__func__) is FunctionType:
            place = AttrSource(AttrSource(self.source, name), "__func__")
            guards.install_guard(place.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
        elif self.source and member is not ... and ConstantVariable.is_literal(member):
            place = AttrSource(self.source, name)
            guards.install_guard(place.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
        return get(self, tx, name)

    variable.var_getattr = guarded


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


if VERSION < (2, 16):
    _guard_code_of_methods()
if VERSION < (2, 15):
    _guard_against_overriding(user_defined.UserDefinedObjectVariable, is_class=False)
if (2, 13) <= VERSION < (2, 15):
    _guard_against_overriding(user_defined.UserDefinedClassVariable, is_class=True)
if VERSION < (2, 13):
    _guard_members_of_classes()
    _keep_the_types_of_constant_dicts()
    _trace_norms_over_negative_dimensions()
    _trace_pooling_without_parity()
if VERSION < (2, 12):
    _trace_slices_with_known_sizes()
    _keep_fake_cuda_on_the_main_thread()
