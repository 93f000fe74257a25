"""Adds guards that Dynamo leaves out, so that a capture ends when a dict or an object changes.

It changes Dynamo for the whole process.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TypeDictSource, is_constant_source

from strop._private import compatibility

_READ_ALL_KEYS = (operator.not_, operator.or_, bool, str, repr, format, str.format)


def guard_membership(source: Any, key: Any, is_present: bool) -> None:
    builder: Any = GuardBuilder
    if hasattr(builder, "DICT_NOT_CONTAINS"):
        check = builder.DICT_CONTAINS if is_present else builder.DICT_NOT_CONTAINS
        install_guard(source.make_guard(functools.partial(check, key=key)))
    else:
        check = functools.partial(builder.DICT_CONTAINS, key=key, invert=not is_present)
        install_guard(source.make_guard(check))


def _has_place(variable: Any) -> bool:
    return variable.source is not None and not is_constant_source(variable.source)


def _guard_keys(given: Iterable[Any]) -> None:
    for variable in given:
        is_lazy = issubclass(type(variable), variables.LazyVariableTracker)
        if is_lazy and not variable.is_realized() and not issubclass(variable.peek_type(), dict):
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

    @_before(variables.ListVariable, "call_method")
    def _(_self: Any, _tx: Any, name: str, args: Any = (), *_: Any) -> None:
        if name == "extend":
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
        guard_membership(table, name, name in vars(value))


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


_guard_keys_where_all_are_read()
_guard_attributes_that_are_asked_for()
_guard_names_that_are_sought_in_vars()
