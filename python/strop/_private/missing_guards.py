"""Adds guards that Dynamo leaves out, so that a change to a dict, object or class ends a capture.

It changes Dynamo for the whole process.
"""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeDictSource, is_constant_source
from torch._dynamo.variables import ConstantVariable

from strop._private import compatibility

_READ_ALL_KEYS = (operator.not_, operator.or_, bool, set, frozenset, str, repr, format, str.format)
_METHODS_THAT_READ_ALL_KEYS = {"extend", "fromkeys", *(x for x in vars(set) if x[0] != "_")}


def _guard_membership(source: Any, key: Any, is_present: bool) -> None:
    builder: Any = GuardBuilder
    if hasattr(builder, "DICT_NOT_CONTAINS"):
        check = builder.DICT_CONTAINS if is_present else builder.DICT_NOT_CONTAINS
        install_guard(source.make_guard(functools.partial(check, key=key)))
    else:
        check = functools.partial(builder.DICT_CONTAINS, key=key, invert=not is_present)
        install_guard(source.make_guard(check))


def is_lazy(variable: Any) -> bool:
    """`isinstance` would make it real, and so add guards."""
    return issubclass(type(variable), variables.LazyVariableTracker) and not variable.is_realized()


def _has_place(variable: Any) -> bool:
    return variable.source is not None and not is_constant_source(variable.source)


def _guard_keys(given: Iterable[Any]) -> None:
    for variable in given:
        if is_lazy(variable) and not issubclass(variable.peek_type(), dict):
            continue  # To look closer would guard its value.
        variable = variable.realize()
        for inner in ("dv_dict", "_base_vt"):  # Of a view, and of an instance of a subclass.
            variable = vars(variable).get(inner) or variable
        if isinstance(variable, variables.ConstDictVariable) and _has_place(variable):
            variable.install_dict_keys_match_guard()


def _before(owner: Any, method: str) -> Callable[[Callable[..., None]], None]:
    """The decorated function is called first, with the method's positional arguments."""

    def install(first: Callable[..., None]) -> None:
        original = getattr(owner, method)

        @functools.wraps(original)
        def both(*args: Any, **kwargs: Any) -> Any:
            first(*args)
            return original(*args, **kwargs)

        setattr(owner, method, both)

    return install


@compatibility.or_give_up()
def _guard_keys_where_all_are_read() -> None:
    @_before(variables.BuiltinVariable, "call_function")
    def _(self: Any, _tx: Any, args: Any = (), *_: Any) -> None:
        if self.fn in _READ_ALL_KEYS:
            _guard_keys(args)

    dict_class = getattr(variables, "DictBuiltinVariable", variables.BuiltinVariable)
    containers = variables.ListVariable, variables.SetVariable, variables.FrozensetVariable
    for owner in (*containers, dict_class, variables.UserDefinedClassVariable):

        @_before(owner, "call_method")
        def _(_self: Any, _tx: Any, name: str, args: Any = (), *_: Any) -> None:
            if name in _METHODS_THAT_READ_ALL_KEYS:
                _guard_keys(args)

    @_before(variables.DefaultDictVariable, "call_method")
    def _(self: Any, _tx: Any, name: str, *_: Any) -> None:
        if name == "copy":
            _guard_keys([self])

    if compatibility.VERSION < (2, 16):
        plain = variables.ConstDictVariable
        for kind in {plain, *plain.__subclasses__(), variables.DefaultDictVariable}:
            for method in {"as_python_constant", "tp_repr_impl"} & vars(kind).keys():
                _before(kind, method)(lambda self, *_: _guard_keys([self]))


@compatibility.or_give_up()
def _guard_keys_that_were_missed() -> None:
    if compatibility.VERSION < (2, 16):

        @_before(variables.ConstDictVariable, "getitem_const_raise_exception_if_absent")
        def _(self: Any, tx: Any, key: Any) -> None:
            if _has_place(self) and key not in self:
                variables.BuiltinVariable(operator.contains).call_function(tx, [self, key], {})


@compatibility.or_give_up()
def _guard_the_environment() -> None:
    """Dynamo takes the globals of Python's own modules for constants, `os.environ` among them."""
    is_constant = symbolic_convert.is_stdlib
    symbolic_convert.is_stdlib = lambda mod: mod is not os and is_constant(mod)


@compatibility.or_give_up()
def _guard_attributes_that_are_asked_for() -> None:
    for kind in (variables.UserFunctionVariable, variables.PythonModuleVariable):

        @_before(kind, "call_obj_hasattr")
        def _(self: Any, _tx: Any, name: str) -> None:
            if not _has_place(self) or name.startswith("__"):
                return
            if compatibility.VERSION < (2, 12):
                install_guard(AttrSource(self.source, name).make_guard(GuardBuilder.HASATTR))
            else:
                install_guard(
                    self.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name))
                )


def _guard_own_name(owner: Any, key: Any) -> None:
    """Whether the name is in the `__dict__` that the object had before the call."""
    is_function = isinstance(owner, variables.UserFunctionVariable)
    value = owner.get_function() if is_function else getattr(owner, "value", None)
    if _has_place(owner) and key.is_python_constant() and hasattr(value, "__dict__"):
        name, is_class = key.as_python_constant(), isinstance(value, type)
        table = TypeDictSource(owner.source) if is_class else AttrSource(owner.source, "__dict__")
        _guard_membership(table, name, name in vars(value))


@compatibility.or_give_up()
def _guard_names_that_are_sought_in_vars() -> None:
    if compatibility.VERSION < (2, 12):

        @_before(variables.GetAttrVariable, "call_method")
        def _(self: Any, _tx: Any, name: str, args: Any = (), *_: Any) -> None:
            if self.name == "__dict__" and name in ("get", "__contains__"):
                _guard_own_name(self.obj, args[0])
    else:

        @_before(variables.dicts.DunderDictVariable, "install_dict_contains_guard")
        def _(self: Any, _tx: Any, asked: Any) -> None:
            _guard_own_name(self.items.item, asked[0] if type(asked) is list else asked.vt)

        @_before(variables.dicts.SideEffectsProxyDict, "__iter__")
        def _(self: Any) -> None:
            owner = self.item
            if _has_place(owner) and not issubclass(owner.python_type(), type):
                table = AttrSource(owner.source, "__dict__")
                install_guard(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _guard_function(member: Any, place: Any) -> None:
    if type(member) is classmethod:
        member, place = member.__func__, AttrSource(place, "__func__")
    if type(member) is FunctionType:
        install_guard(place.make_guard(GuardBuilder.CLOSURE_MATCH))


def _guard_inherited_members(variable: Any, is_class: bool) -> None:
    """Against a change to a method, such as `forward`, and against a subclass's overriding it."""
    find = variable.get_source_by_walking_mro

    @functools.wraps(find)
    def guarded(self: Any, *args: Any) -> Any:
        source, name = find(self, *args), args[-1]
        kind, place = (self.value, self.source) if is_class else (type(self.value), self.cls_source)
        if not is_class:
            _guard_function(inspect.getattr_static(kind, name), source)
        if compatibility.VERSION < (2, 15) and name not in vars(kind):
            _guard_membership(TypeDictSource(place), name, is_present=False)
        return source

    variable.get_source_by_walking_mro = guarded


@compatibility.or_give_up()
def _guard_members_of_classes() -> None:
    if compatibility.VERSION < (2, 16):
        _guard_inherited_members(variables.UserDefinedObjectVariable, is_class=False)
    if (2, 13) <= compatibility.VERSION < (2, 15):
        _guard_inherited_members(variables.UserDefinedClassVariable, is_class=True)
    if compatibility.VERSION < (2, 13):

        @_before(variables.UserDefinedClassVariable, "var_getattr")
        def _(self: Any, _tx: Any, name: str) -> None:
            member = inspect.getattr_static(self.value, name, ...)
            if self.source and type(member) is classmethod:
                _guard_function(member, AttrSource(self.source, name))
            elif self.source and member is not ... and ConstantVariable.is_literal(member):
                install_guard(AttrSource(self.source, name).make_guard(GuardBuilder.CONSTANT_MATCH))


_guard_keys_where_all_are_read()
_guard_keys_that_were_missed()
_guard_the_environment()
_guard_attributes_that_are_asked_for()
_guard_names_that_are_sought_in_vars()
_guard_members_of_classes()
