"""Dynamo's guards: reading, pruning and adding to them."""

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch._C._dynamo import eval_frame
from torch._dynamo.guards import (
    GuardBuilder,
    _get_closure_vars,
    install_guard,
)
from torch._dynamo.source import DictGetItemSource, GetItemSource, TypeDictSource, TypeMROSource
from torch._dynamo.symbolic_convert import InstructionTranslator

from strop._native import native
from strop._private.calls import skip_code
from strop._private.layers import TwinGuard
from strop._private.lookups import without_lookups


class GuardNode:
    """The guards on one object, and the steps from it to other objects."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.source: str = manager.get_source()

    def checks(self) -> list[str]:
        return [type(guard).__name__ for guard in self._manager.get_leaf_guards()]

    def twin_guard(self) -> TwinGuard | None:
        """If that is all that this node is for. It is about the parent's object."""
        return TwinGuard.labelled(self.source)

    def checks_order(self) -> bool:
        return hasattr(self._manager, "get_key_value_managers")

    def children(self) -> Iterator[tuple[str, str, "GuardNode"]]:
        """The kind of each step, its key, index or name as text, and where it leads."""
        manager = self._manager
        for accessor, child in zip(
            manager.get_accessors(), manager.get_child_managers(), strict=True
        ):
            kind, _, detail = accessor.repr().partition("(")
            yield kind, detail.removesuffix(")"), GuardNode(child)
        for index, pair in manager.get_key_value_managers().items() if self.checks_order() else ():
            for kind, child in zip(("key", "value"), pair, strict=True):
                if child is not None:
                    yield kind, str(index), GuardNode(child)


class CapturedCode:
    """What Dynamo runs in place of a function, when its guards hold."""

    def __init__(self, function: Callable[..., Any], entry: Any) -> None:
        self._globals, self._code, self._guards = (
            function.__globals__,
            entry.code,
            entry.guard_manager,
        )
        self.fits: Callable[[dict[str, Any]], bool] = self._guards.check

    @property
    def guards(self) -> GuardNode:
        return GuardNode(self._guards.root)

    def pruned(self, sources: set[str]) -> Callable[[dict[str, Any]], bool]:
        """The global guards, and those on `sources`, each of which comes with its parents."""
        original = self._guards
        root = original.root.clone_manager(
            lambda m: m is original.root or m.get_source() in sources
        )
        return lambda names: original is not None and root.check(names)  # The copy needs it alive.

    def weak_function(
        self, module: nn.Module, watcher: native.ChangeWatcher, watch: Callable[[Any], None]
    ) -> Callable[[], Callable[..., Any] | None]:
        """Gives the code as a function, while Dynamo keeps it and `watcher` holds.

        `watch` adds to that watcher, which then has the module's tensors at hand for the code.
        """
        shorter, found = without_lookups(self._code, module, watch) or (None, [])
        skip_code(shorter or self._code)
        watcher.remember(found)
        reference, names, recall = weakref.ref(self._code), self._globals, watcher.recall

        def function() -> Callable[..., Any] | None:
            if (objects := recall()) is None or (code := reference()) is None:
                return None
            if shorter is None:
                return FunctionType(code, names)
            return FunctionType(shorter, names, None, (objects, code))  # Its globals die with it.

        return function


def captures_of(function: Callable[..., Any]) -> list[CapturedCode]:
    entries = eval_frame._debug_get_cache_entry_list(function.__code__)
    return [CapturedCode(function, entry) for entry in entries if entry.code is not None]


def tighten_guards() -> None:
    """Makes the capture in progress notice three changes that Dynamo would not.

    They are a hook that is added, a list inside a tuple that changes, and an OrderedDict's order.
    """
    output = InstructionTranslator.current_tx().output
    for guard in list(output.guards):
        if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
            install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif guard.create_fn in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH):
            install_guard(guard.originating_source.make_guard(_guard_contents))
    for source in output.guard_on_key_order:
        install_guard(source.make_guard(_guard_contents))
    if not hasattr(GuardBuilder, "DICT_NOT_CONTAINS"):
        for source in {guard.originating_source for guard in output.guards}:
            _guard_unshadowed(source)


def _guard_unshadowed(source: Any) -> None:
    """Torch 2.11 misses an inherited attribute that the object's own class comes to define."""
    while source is not None:
        match source:
            case DictGetItemSource(
                base=TypeDictSource(base=GetItemSource(base=TypeMROSource(base=kind), index=depth)),
                index=name,
            ) if depth != 0:
                contains: Any = GuardBuilder.DICT_CONTAINS
                absent = functools.partial(contains, key=name, invert=True)
                install_guard(TypeDictSource(kind).make_guard(absent))
        source = getattr(source, "base", None)


def _guard_contents(builder: GuardBuilder, guard: Any) -> None:
    value = builder.get(guard)
    if isinstance(value, OrderedDict) and len(value) > 1 and all(type(key) is str for key in value):
        contents: list[Any] = list(value)
    elif isinstance(value, tuple) and any(isinstance(x, list | set | dict) for x in _nested(value)):
        contents = copy.deepcopy(list(value))
    else:
        return
    builder.add_python_lambda_leaf_guard_to_root(
        [f"list({builder.arg_ref(guard)}) == ___contents"],
        [f"list({guard.name}) == {contents}"],
        closure_vars={**_get_closure_vars(), "___contents": contents},
    )


def _nested(items: tuple[Any, ...]) -> Iterator[Any]:
    for item in items:
        yield from _nested(item) if isinstance(item, tuple) else [item]
