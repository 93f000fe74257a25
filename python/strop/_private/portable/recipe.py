"""A capture's code, and all that is needed to tell whether it fits a call, and to guard it anew."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame, guards, output_graph
from torch._dynamo.source import ShapeEnvSource
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._guards import Guard, GuardsSet
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._ordered_set import OrderedSet

from strop._private.portable import facts

Question = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def thread_state() -> Any:
    """What Dynamo's guards on the thread ask, but for the number of threads, which no graph has."""
    state = json.loads(str(convert_frame.GlobalStateGuard().__getstate__())) | {"num_threads": 0}
    return state, [
        torch._C._len_torch_function_stack(),
        torch.autograd.forward_ad._current_level,
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
        str(torch.utils._device.CURRENT_DEVICE),
    ]


def answers_to(questions: list[Question]) -> list[Any]:
    return [facts.describe(function(*args, **kwargs)) for function, args, kwargs in questions]


@dataclass
class Check:
    source: Any
    guard: str
    function: Callable[..., Any]
    keywords: dict[str, Any]


class Values:
    """Finds what sources lead to in one frame."""

    def __init__(self, local_names: Any, global_names: Any) -> None:
        self.scope = {**SYMPY_INTERP, **guards._get_closure_vars()}
        self.scope |= {"L": local_names, "G": global_names}
        self._known: dict[Any, Any] = {}
        self.classes: dict[type, None] = {}
        self.identified: dict[int, int] = {}  # Numbers the objects whose identity counts.

    def __getitem__(self, source: Any) -> Any:
        return source.get_value(self.scope, {}, self._known)

    def facts_of(self, checks: list[Check]) -> Iterator[Any]:
        for check in checks:
            if check.guard in facts.OF_THE_THREAD:
                yield None
                continue
            value = self[check.source]
            fact = facts.fact_of(check.guard, value, check.keywords)
            if check.guard in facts.OF_IDENTITY or check.guard == "TYPE_MATCH":
                thing = type(value) if check.guard == "TYPE_MATCH" else value
                thing = getattr(thing, "__func__", thing)
                thing = (
                    getattr(thing, "__code__", thing) if check.guard == "CLOSURE_MATCH" else thing
                )
                if isinstance(thing, type):
                    self.classes[thing] = None
                fact = fact, self.identified.setdefault(id(thing), len(self.identified))
            yield fact

    def members(self, names: frozenset[str]) -> str:
        """Of the classes that `facts_of` has come across."""
        return facts.digest_of([facts.describe_members(x, names) for x in self.classes])


def _guard_sizes(builder: Any, _guard: Any, conditions: list[str]) -> None:
    names = {**SYMPY_INTERP, **guards._get_closure_vars()}
    builder.add_python_lambda_leaf_guard_to_root(conditions, conditions, closure_vars=names)


@dataclass
class Recipe:
    code: CodeType
    checks: list[Check]  # Those on the call's arguments come first.
    facts: list[Any]
    layouts: dict[Any, dict[str, list[int | None]]]  # Of tensors; a symbolic number is None.
    conditions: list[str]  # On the symbolic sizes.
    ordered: set[Any]  # The dictionaries whose order counts.
    state: Any
    questions: list[Question]  # Calls whose results Dynamo took for constants, with no guard.
    answers: list[Any]
    builtins: str  # Their name among the globals.
    names: frozenset[str]  # All that the traced code mentions.
    members: str
    # In the process that made or last guarded it, identity is better than a description.
    addresses: list[int] = field(default_factory=list)

    def _has_sizes(self, values: Values) -> bool:
        for source, layout in self.layouts.items():
            x = values[source]
            found, wanted = (*x.shape, *x.stride()), layout["size"] + layout["stride"]
            if len(found) != len(wanted) or any(
                n not in (m, None) for m, n in zip(found, wanted, strict=True)
            ):
                return False
        return all(eval(condition, values.scope) for condition in self.conditions)

    def fits(self, local_names: Any, global_names: Any) -> list[int] | None:
        """The addresses of the objects that it would be guarded by, if it seems to fit."""
        values = Values(local_names, global_names)
        try:
            is_fit = (
                thread_state() == self.state
                and self._has_sizes(values)
                and all(
                    a == b for a, b in zip(values.facts_of(self.checks), self.facts, strict=True)
                )
                and values.members(self.names) == self.members
                and answers_to(self.questions) == self.answers
            )
        except Exception:  # Something that it reads is not there.
            return None
        found = list(values.identified)
        return found if is_fit and self.addresses in ([], found) else None

    def guarded(self, frame: Any, frame_state: Any) -> Any:
        """What a frame handler returns, or None if the guards do not hold after all."""
        made = [
            Guard(
                x.source, functools.partial(x.function, **x.keywords) if x.keywords else x.function
            )
            for x in self.checks
        ]
        if self.conditions:
            made.append(
                Guard(ShapeEnvSource(), functools.partial(_guard_sizes, conditions=self.conditions))
            )
        state = output_graph.OutputGraphGuardsState(
            local_scope=frame.f_locals,
            global_scope=frame.f_globals,
            torch_function_mode_stack=[],
            guard_on_key_order=self.ordered,
            input_source_to_sizes_strides=self.layouts,  # type: ignore[arg-type]
            dual_level=-1,
            functorch_layers=[],
            current_device=None,
            global_state_guard=convert_frame.GlobalStateGuard(),
            _guards=GuardsSet(OrderedSet(made)),
            _aotautograd_guards=[],
            skip_guards_check=True,
            name_of_builtins_dict_key_in_fglobals=self.builtins,
        )
        if hasattr(state, "fx_annotation"):
            state.fx_annotation = torch.fx.traceback._get_current_annotation()
        common = output_graph.OutputGraphCommon(state)
        manager: Any = guards.CheckFunctionManager(frame.f_code, common).guard_manager
        if not manager.check(frame.f_locals):
            return None
        manager.strop_recipe = self
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(self.code)
        convert_frame.orig_code_map[self.code] = frame.f_code
        number = convert_frame.get_compile_id(frame_state)
        return wrap_guarded_code(GuardedCode(self.code, manager, number))


def recipe_of(capture: Any) -> Recipe | None:
    """It lives as long as the capture's guards."""
    recipe: Recipe | None = getattr(capture.guard_manager, "strop_recipe", None)
    return recipe
