"""Skips Dynamo's guards for a module in which nothing has changed.

The guards of a capture look at thousands of attributes, which takes a fifth of a small
transformer's time and more than all of a ranker's arithmetic. Most are about objects that can only
change by a write to a dictionary, a class, a function or a tensor's metadata. A `ChangeWatcher`
watches those, and only the remaining guards run: on the arguments, and on whatever this file does
not recognise as settled.
"""

import ast
import inspect
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from torch import Tensor, nn

from strop import _private
from strop._native import native

_MOST_SHORTCUTS = 8
_UNSETTLED = object()
_CONSTANTS = (bool, int, float, str, bytes, type(None))
_CODE_PARTS = {
    "CodeGuardAccessor": "__code__",
    "ClosureGuardAccessor": "__closure__",
    "FuncDefaultsGuardAccessor": "__defaults__",
    "FuncKwDefaultsGuardAccessor": "__kwdefaults__",
}
_SETTLED_CHECKS = {
    "TYPE_MATCH",
    "ID_MATCH",
    "NONE_MATCH",
    "TRUE_MATCH",
    "FALSE_MATCH",
    "NOT_NONE",
    "TENSOR_MATCH",
    "DIMENSION_DYNAMIC_MARKING_GUARD",
    "OBJECT_ALIASING",
}
_SETTLED_FOR_CONTAINERS = {"DICT_CONTAINS", "DICT_LENGTH", "LENGTH_CHECK"}


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


def _is_container(value: Any) -> bool:
    # Reordering an OrderedDict leaves no trace.
    return type(value) in (dict, tuple, MappingProxyType) or (
        type(value) is OrderedDict and not value
    )


def _is_settled(check: str, value: Any) -> bool:
    if check in _SETTLED_FOR_CONTAINERS:
        return _is_container(value)
    return _is_constant(value) if check == "EQUALS_MATCH" else check in _SETTLED_CHECKS


class _Walk:
    """Follows the guards from object to object, as far as the steps are settled."""

    def __init__(self, entry: Callable[..., Any], module: nn.Module) -> None:
        self.watcher = native.ChangeWatcher()
        self.pinned: list[Any] = []
        self.listed: list[tuple[Any, list[Any]]] = []  # What cannot be watched, with its items.
        self.kept: set[str] = set()  # The guards that must still run, by what they are about.
        self.compares_unsettled = False
        self._roots = {"G": entry.__globals__, "L['self']": module}

    def start(self, root: _private.GuardNode, keep_aliasing: bool) -> None:
        self._keep_aliasing = keep_aliasing
        for _, _, child in root.children():
            self._visit(child, self._roots.get(child.source, _UNSETTLED))

    def watch(self, value: Any) -> None:
        if type(value) is not MappingProxyType:  # It is a class's, and the class is watched.
            self.pinned += self.watcher.add(value)

    def _watch_all(self, values: list[Any]) -> None:
        for value in values:
            self.watch(value)
            if type(value) in (list, set) or (type(value) is OrderedDict and value):
                self.listed.append((value, list(value)))

    def _visit(self, node: _private.GuardNode, value: Any) -> bool:
        checks = node.checks()
        if value is _UNSETTLED:
            self.compares_unsettled |= "OBJECT_ALIASING" in checks
            keep = True
        else:
            self.watch(value)
            keep = not all(_is_settled(check, value) for check in checks)
            keep |= self._keep_aliasing and "OBJECT_ALIASING" in checks
            keep |= node.checks_order() and not _is_container(value)
        for step, detail, child in node.children():
            if value is not _UNSETTLED and (twins := child.twin_guard()):
                self._watch_all(twins.objects(value))
                continue
            reached = value if value is _UNSETTLED else self._follow(value, step, detail)
            if type(reached) is MappingProxyType and step != "TypeDictGuardAccessor":
                reached = _UNSETTLED  # Nothing watches the dictionary behind it.
            keep |= self._visit(child, reached)
        if keep:
            self.kept.add(node.source)
        return keep

    def _follow(self, value: Any, step: str, detail: str) -> Any:
        if step in ("key", "value") and type(value) is dict:
            return list(value.items())[int(detail)][step == "value"]
        if step in ("DictGetItemGuardAccessor", "TupleGetItemGuardAccessor") and _is_container(
            value
        ):
            try:
                return value[ast.literal_eval(detail)]
            except (ValueError, SyntaxError):
                return _UNSETTLED
        if step == "TypeGuardAccessor":
            return type(value)
        if step in ("TypeDictGuardAccessor", "TypeMROGuardAccessor") and isinstance(value, type):
            return value.__mro__ if step == "TypeMROGuardAccessor" else vars(value)
        if step == "GetGenericDictGuardAccessor" and not isinstance(value, type | Tensor):
            return object.__getattribute__(value, "__dict__")
        if step in _CODE_PARTS and type(value) is FunctionType:
            return getattr(value, _CODE_PARTS[step])
        if step == "GenericGetAttrGuardAccessor":
            return self._attribute(value, detail)
        if step == "GetAttrGuardAccessor":
            lookup = inspect.getattr_static(type(value), "__getattribute__")
            owners = (object, ModuleType, FunctionType, CellType)
            if getattr(lookup, "__objclass__", None) in owners:
                return self._attribute(value, detail)
        return _UNSETTLED

    def _attribute(self, value: Any, name: str) -> Any:
        """Only one that is stored, not computed."""
        if isinstance(value, type | Tensor):
            return _UNSETTLED
        if type(value) is CellType or (
            type(value) is FunctionType and name in _CODE_PARTS.values()
        ):
            return getattr(value, name)
        for base in (type(value), *type(value).__mro__):
            self.watch(base)
        inherited = next(
            (vars(base)[name] for base in type(value).__mro__ if name in vars(base)), _UNSETTLED
        )
        if inherited is vars(object)["__class__"]:
            return type(value)
        if hasattr(type(inherited), "__get__"):
            return _UNSETTLED
        return getattr(value, "__dict__", {}).get(name, inherited)


@dataclass
class _Shortcut:
    module: "weakref.ref[nn.Module]"
    listed: list[tuple[Any, list[Any]]]
    fits: Callable[[dict[str, Any]], bool]
    function: Callable[[], Callable[..., Any] | None]
    pinned: list[Any]

    def lists_hold(self) -> bool:
        return all(len(x) == len(was) and all(map(operator.is_, x, was)) for x, was in self.listed)


class GuardCache:
    """One module's ways straight into its captures."""

    def __init__(self, entry: Callable[..., Any]) -> None:
        self._entry = entry
        self._shortcuts: list[_Shortcut] = []
        # Making one takes milliseconds, so a module that keeps changing tries ever more rarely.
        self._hits = self._misses = 0
        self._patience = 2

    def find(self, module: nn.Module, args: Any, kwargs: Any) -> Callable[..., Any]:
        """The code to run this call with: a capture that fits, or else Dynamo's entry."""
        names = {"self": module, "args": args, "kwargs": kwargs}
        for shortcut in self._shortcuts:
            if shortcut.module() is module and (not shortcut.listed or shortcut.lists_hold()):
                function = shortcut.function()
                if function is not None and shortcut.fits(names):
                    self._hits += 1
                    if shortcut is not self._shortcuts[0]:  # A run of steps follows each prompt.
                        others = [each for each in self._shortcuts if each is not shortcut]
                        self._shortcuts = [shortcut, *others]
                    return function
        self._misses += 1
        if self._hits >= 256:  # The last one paid for itself.
            self._hits, self._patience = 0, 2
        if self._misses >= self._patience:
            self._misses, self._patience = 0, min(2 * self._patience, 4096)
            self._learn(module, names)
        return self._entry

    def _learn(self, module: nn.Module, names: dict[str, Any]) -> None:
        for capture in _private.captures_of(self._entry):
            if not capture.fits(names):
                continue
            try:
                walk = _Walk(self._entry, module)
                walk.start(capture.guards, keep_aliasing=False)
                if walk.compares_unsettled:
                    walk.start(capture.guards, keep_aliasing=True)
                fits = capture.pruned(walk.kept)
                function = capture.weak_function(module, walk.watcher, walk.watch)
            except Exception:  # Another thread changed the module, or torch its guards.
                return
            made = _Shortcut(weakref.ref(module), walk.listed, fits, function, walk.pinned)
            # The guards must hold for the very state that the watcher saw.
            if capture.fits(names) and made.lists_hold() and function() is not None:
                self._shortcuts = [made, *self._shortcuts[: _MOST_SHORTCUTS - 1]]
            return
