"""Dataclasses and namespaces in a state, and the enums and named tuples in them.

A file has such a record as a dict of its attributes, after the name of its class. The name is only
compared with the classes that the program has defined already: nothing is imported, and no
constructor, property or other method is called.
"""

import argparse
import dataclasses
import enum
import sys
from collections.abc import Callable, Mapping
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

CLASS = "..class"  # No attribute has such a name.


class Record(SimpleNamespace):
    """The attributes of an object whose class this program does not have."""

    __slots__ = ("__of__",)
    __of__: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, (self.__of__, vars(self))


def _stand_in(name: str, attributes: Mapping[str, Any]) -> Record:
    record = Record(**attributes)
    record.__of__ = name
    return record


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _has_attributes(kind: type) -> bool:
    return not issubclass(kind, Mapping | enum.Enum) and (
        dataclasses.is_dataclass(kind) or issubclass(kind, argparse.Namespace | SimpleNamespace)
    )


def is_record(value: Any) -> bool:
    return _has_attributes(type(value))


def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: slot
        for base in kind.__mro__
        for name, slot in vars(base).items()
        if isinstance(slot, MemberDescriptorType) and not name.startswith("__")
    }


def _name_of(kind: type) -> str:
    return f"{kind.__module__.replace('__mp_main__', '__main__')}:{kind.__qualname__}"


def _attributes(record: Any) -> dict[str, Any]:
    """Also those that are no fields, since `__post_init__` will not run again."""
    slots = {name: getattr(record, name) for name in _slots(type(record)) if hasattr(record, name)}
    return slots | getattr(record, "__dict__", {})


def taken_apart(value: Any, is_inside: bool) -> dict[str, Any] | None:
    """None for any other value. Outside a record, what is also a plain value is saved as that."""
    kind = type(value)
    if is_record(value):
        return {CLASS: value.__of__ if kind is Record else _name_of(kind), **_attributes(value)}
    if isinstance(value, enum.Enum) and (is_inside or not isinstance(value, int | float | str)):
        return {CLASS: _name_of(kind), "_value_": value.value}
    if is_inside and _is_named_tuple(kind):
        return {CLASS: _name_of(kind), **dict(zip(value._fields, value, strict=True))}
    return None


def class_named(name: str) -> type | None:
    module, _, path = name.partition(":")
    if "<locals>" in path:  # No module lists it, and its function may have made it many times.
        seen: dict[int, type] = {}
        pending: list[type] = [object]
        while pending:
            below: list[type] = type.__subclasses__(pending.pop())
            new = {id(x): x for x in below if id(x) not in seen}
            seen |= new
            pending += new.values()
        alike = [x for x in seen.values() if x.__qualname__ == path and _name_of(x) == name]
        return alike[0] if len(alike) == 1 else None
    found: Any = sys.modules.get(module)
    for part in path.split("."):  # Past the `__getattr__` of a module that imports lazily.
        if issubclass(type(found), ModuleType):
            found = object.__getattribute__(found, "__dict__").get(part)
        else:
            found = vars(found).get(part) if issubclass(type(found), type) else None
    return found if issubclass(type(found), type) else None


def _made(kind: type, attributes: Mapping[str, Any]) -> Any:
    """None if the class has no room for them."""
    slots = _slots(kind)
    base: Any = SimpleNamespace if issubclass(kind, SimpleNamespace) else object
    try:
        record = base.__new__(kind)
        for name, value in attributes.items():
            if name in slots:
                slots[name].__set__(record, value)
            else:
                object.__getattribute__(record, "__dict__")[name] = value
    except (TypeError, AttributeError):
        return None
    return record


def _lacks_fields(kind: type, attributes: Mapping[str, Any]) -> bool:
    """One that has been added since can do with the default that its class holds."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    slots = _slots(kind)
    return any(
        field.init
        and field.name not in attributes
        and (field.name in slots or field.default is dataclasses.MISSING)
        for field in fields
    )


def _member(kind: type[enum.Enum], value: Any) -> Any:
    return next((x for x in kind.__members__.values() if x._value_ == value), value)


def put_together(parts: dict[Any, Any], find: Callable[[str], type | None]) -> Any:
    """What `taken_apart` was given. Any other dict is returned as it is.

    `find` is `class_named`, or remembers its answers.
    """
    if not (isinstance(parts.get(CLASS), str) and all(isinstance(key, str) for key in parts)):
        return parts
    name, attributes = parts[CLASS], {key: x for key, x in parts.items() if key != CLASS}
    kind: Any = find(name) or object
    if list(attributes) == ["_value_"]:
        value = attributes["_value_"]
        return _member(kind, value) if issubclass(kind, enum.Enum) else value
    if _is_named_tuple(kind) and kind._fields == tuple(attributes):
        return tuple.__new__(kind, attributes.values())
    is_inert = _has_attributes(kind) and not hasattr(kind, "__del__") and kind is not Record
    made = _made(kind, attributes) if is_inert and not _lacks_fields(kind, attributes) else None
    return _stand_in(name, attributes) if made is None else made


def with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a record or a named tuple, with each part changed. Anything else as it is."""
    if _is_named_tuple(type(value)):
        return tuple.__new__(type(value), map(change, value))
    if not is_record(value):
        return value
    attributes = {name: change(part) for name, part in _attributes(value).items()}
    if type(value) is Record:
        return _stand_in(value.__of__, attributes)
    return _made(type(value), attributes)


def like(old: Any, new: Any) -> Any:
    """A stand-in takes the class of the record that it replaces, which has what the file lacks."""
    if _is_named_tuple(type(old)) and type(new) is Record and old._fields == tuple(vars(new)):
        return tuple.__new__(type(old), map(like, old, vars(new).values()))
    if isinstance(old, enum.Enum) and type(new) is type(old._value_):
        return _member(type(old), new)
    if not (is_record(old) and is_record(new)) or type(old) is Record:
        return new
    own = _attributes(old)
    attributes = {name: like(own.get(name), part) for name, part in _attributes(new).items()}
    if type(new) is not Record:
        return _made(type(new), attributes)
    made = _made(type(old), own | attributes)
    return new if made is None else made
