"""Watches one capture, and writes its recipe."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any
from unittest import mock

from torch._dynamo import convert_frame, guards
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.variables import functions
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from strop._private import compatibility
from strop._private.missing_guards import is_lazy
from strop._private.portable import facts
from strop._private.portable.facts import UnportableError
from strop._private.portable.recipe import Check, Question, Recipe, Values, answers_to, thread_state


def _check_for(guard: Any) -> Check:
    given = getattr(guard.create_fn, "keywords", {})
    keywords = {name: x for name, x in given.items() if name not in ("value", "recompile_hint")}
    if getattr(guard.create_fn, "args", ()) or (
        "value" in given and guard.create_fn_name() != "TENSOR_MATCH"
    ):
        raise UnportableError("a guard holds a value")
    return Check(
        guard.originating_source, guard.create_fn_name(), guard.inner_create_fn(), keywords
    )


def _constants(given: Any) -> Any:
    """None unless all are known to be constants already."""
    if any(is_lazy(x) or not x.is_python_constant() for x in given):
        return None
    return tuple(x.as_python_constant() for x in given)


def _subject(guard: Any) -> Any:
    """In older versions of torch, the source of a `hasattr` is the attribute that may be absent."""
    keywords = getattr(guard.create_fn, "keywords", {})
    is_of_attribute = guard.create_fn_name() == "HASATTR" and "attr" not in keywords
    return guard.originating_source.base if is_of_attribute else guard.originating_source


def _guarded_by(output: Any) -> tuple[list[Any], list[Any]]:
    values = Values(output.local_scope, output.global_scope)
    named = [x for x in output.guards if x.name]
    identified = [x for x in named if x.create_fn_name() in facts.OF_IDENTITY]
    return [values[_subject(x)] for x in named], [values[_subject(x)] for x in identified]


class Recorder:
    def __init__(self, on_guards: Callable[[list[Any], list[Any]], None] | None = None) -> None:
        """`on_guards` gets the objects that are guarded, and those whose identity is."""
        self._on_guards = on_guards
        self.recipe: Recipe | None = None
        self.why_not = "this version of torch has no recipes"
        self.installed: dict[str, Any] = {}  # The globals that Dynamo added for this capture.
        self.resumes: dict[int, tuple[Any, ...]] = {}  # How code for after a graph break was made.
        self.traced: list[CodeType] = []
        self.classes: set[type] = set()
        self.guarded: list[Any] = []  # The objects whose identity is guarded.
        self._questions: list[Question] = []

    @staticmethod
    def is_available() -> bool:
        return compatibility.HAS_SHORT_CUTS

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        build = convert_frame.CheckFunctionManager

        def built(code: CodeType, output: Any, *args: Any, **kwargs: Any) -> Any:
            manager = build(code, output, *args, **kwargs)
            if self._on_guards is not None:
                self._on_guards(*_guarded_by(output))
            try:
                self.recipe = self._written(code, output) if self.is_available() else None
            except Exception as error:
                self.why_not = str(error)
            return manager

        with (
            mock.patch.object(convert_frame, "CheckFunctionManager", built),
            self._watching_trace() if self.is_available() else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def _watching_trace(self) -> Iterator[None]:
        look_up, invoke = ContinueExecutionCache.lookup, functions.invoke_and_store_as_constant
        call = TorchInGraphFunctionVariable.call_function

        def looked_up(*args: Any) -> CodeType:
            code = look_up(*args)
            self.resumes[id(code)] = args
            return code

        def invoked(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
            def noted(*args: Any, **kwargs: Any) -> Any:
                self._ask((function, args, kwargs))
                return function(*args, **kwargs)

            return invoke(tx, noted, name, args, kwargs)

        def called(function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            result = call(function, tx, args, kwargs)
            given, named = _constants(args), _constants(kwargs.values())
            if (
                given is not None
                and named is not None
                and _constants([result]) not in (None, (None,))
            ):
                self._ask((function.value, given, dict(zip(kwargs, named, strict=True))))
            return result

        with (
            mock.patch.object(ContinueExecutionCache, "lookup", looked_up),
            mock.patch.object(functions, "invoke_and_store_as_constant", invoked),
            mock.patch.object(TorchInGraphFunctionVariable, "call_function", called),
        ):
            yield

    def _ask(self, question: Question) -> None:
        if not any(x[0] is question[0] and repr(x) == repr(question) for x in self._questions):
            self._questions.append(question)

    def _written(self, code: CodeType, output: Any) -> Recipe:
        is_annotated = getattr(output, "fx_annotation", None)
        if output.aotautograd_guards or output.functorch_layers or is_annotated:
            raise UnportableError("its inputs overlap, or are wrapped")
        shapes = [x for x in output.guards if x.create_fn is guards.GuardBuilder.SHAPE_ENV]
        checks = [_check_for(x) for x in output.guards if x not in shapes]
        checks.sort(key=lambda x: "L['self']" in x.source.name or "L[" not in x.source.name)
        values = Values(output.local_scope, output.global_scope)
        found = list(values.facts_of(checks))
        tensors = [x.source for x in checks if x.guard == "TENSOR_MATCH"]
        self.installed = {name: output.global_scope[name] for name in output.installed_globals}
        self.traced = list({id(x): x for x in output.traced_code}.values())
        self.classes = set(values.classes)
        self.guarded = [values[x.source] for x in checks if x.guard in facts.OF_IDENTITY]
        names = frozenset(
            x
            for each in self.traced
            for x in (each.co_name, *each.co_names, *each.co_consts)
            if type(x) is str and x.isidentifier()
        )
        return Recipe(
            code,
            checks,
            found,
            {
                source: {
                    name: list(guards.convert_to_concrete_values(numbers))
                    for name, numbers in output.input_source_to_sizes_strides[source].items()
                }
                for source in tensors
            },
            [condition for x in shapes for condition in x.code_list or ()],
            set(output.guard_on_key_order),
            None,
            self._questions,
            [],
            output.name_of_builtins_dict_key_in_fglobals,
            names,
            values.members(names),
            list(values.identified),
        )

    def finish(self, outcome: Any) -> Recipe:
        """Once Dynamo has put back the thread's state. It may raise `UnportableError`."""
        if self.recipe is None:
            raise UnportableError(self.why_not)
        self.recipe.code, self.recipe.state = outcome.guarded_code.code, thread_state()
        if self.recipe.state[1] != [0, -1, False, "None"]:
            raise UnportableError("a mode is active")
        self.recipe.answers = answers_to(self.recipe.questions)
        outcome.guarded_code.guard_manager.strop_recipe = self.recipe
        return self.recipe

    def sources(self) -> tuple[dict[str, Any], dict[tuple[str, str], Any]]:
        """Describes the files and the named functions behind the trace, since Dynamo takes much
        of those for granted."""
        modules = {
            vars(x).get("__file__"): name
            for name, x in sys.modules.copy().items()
            if type(x) is type(sys)
        }
        guarded = {id(getattr(getattr(x, "__func__", x), "__code__", None)) for x in self.guarded}
        names = {}
        files = {base.__module__ for kind in self.classes for base in kind.__mro__}
        for code in self.traced:
            guarded |= set(map(id, code.co_consts))
            if (module := modules.get(code.co_filename)) is not None:
                name = getattr(code, "co_qualname", code.co_name)
                names[module, name] = facts.describe_name(module, name)
                files.add(module)
        for code in self.traced[1:]:
            is_pythons = code.co_filename == "<string>" and code.co_name.startswith("__")
            is_pythons = is_pythons or code.co_filename.startswith("<frozen ")
            if code.co_filename not in modules and id(code) not in guarded and not is_pythons:
                raise UnportableError(f"nothing vouches for the function {code.co_name}")
        others = (x for x in files if x in sys.modules and x.partition(".")[0] != "torch")
        return {x: facts.digest_of_source(x) for x in others}, names
