"""Turns a recipe, and a graph of Dynamo's, into bytes and back.

Only code and plain values are copied. Anything else must have a name to be found by.
"""

import dataclasses
import enum
import functools
import importlib
import io
import marshal
import pickle
import re
import sys
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx
from torch._dynamo.resume_execution import ContinueExecutionCache, ReenterWith
from torch._dynamo.source import GlobalSource
from torch._guards import Source
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn import functional

from strop._private.layers.repeats import Body, Repeat, repeat_layer, repeat_of
from strop._private.layers.twins import TwinGuard
from strop._private.portable import facts
from strop._private.portable.facts import UnportableError
from strop._private.portable.recipe import Check, Recipe
from strop._private.portable.recorder import Recorder

_NAMED = (type, FunctionType, BuiltinFunctionType, enum.Enum, type(str.join), type(int.__add__))
_COPIED = (
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Size,
    slice,
    complex,
    range,
    type(...),
)
_OWN_MODULES = ("torch", "_operator", "math", "builtins")


@dataclass(frozen=True)
class _Node:
    number: int


@dataclass
class _Resume:
    arguments: tuple[Any, ...]


def _made(kind: Any, fields: dict[str, Any]) -> Any:
    return kind(**fields)


def _code(body: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(body).replace(co_consts=constants)


def _op(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


@dataclass
class _Globals:
    module: str


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, renamed: dict[str, str]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._renamed = renamed

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, CodeType):
            names = tuple(self._renamed.get(name, name) for name in x.co_names)
            return _code, (marshal.dumps(x.replace(co_consts=(), co_names=names)), x.co_consts)
        if type(x) is GlobalSource:
            return GlobalSource, (self._renamed.get(x.global_name, x.global_name),)
        if isinstance(x, Source | Check | Recipe | TwinGuard | ReenterWith | _Node | _Resume):
            fields = {f.name: getattr(x, f.name) for f in dataclasses.fields(x) if f.init}
            return _made, (type(x), fields)
        if isinstance(x, OpOverload | OpOverloadPacket):
            return _op, (str(x),)
        if isinstance(x, ModuleType):
            return importlib.import_module, (x.__name__,)
        if type(x) is BuiltinFunctionType and type(x.__self__).__name__.startswith("pybind11"):
            return getattr, (sys.modules[x.__module__], x.__name__)
        if isinstance(x, FunctionType) and x is vars(functional).get(x.__name__, functional):
            return getattr, (functional, x.__name__)  # Some are made by a decorator.
        if isinstance(x, _Globals):
            return _globals_of, (x.module,)
        if isinstance(x, fx.immutable_collections.immutable_list):
            return list, (list(x),)
        if isinstance(x, _NAMED + _COPIED) or hasattr(x, "cache_info"):
            return NotImplemented
        raise UnportableError(f"it holds a {type(x).__name__}")


def _dumps(value: Any, renamed: dict[str, str]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, renamed).dump(value)
    return file.getvalue()


def _require_torchs_own(target: Any) -> None:
    """Lowering looks inside the others, and no guard says what it found there."""
    if isinstance(target, OpOverloadPacket):
        for name in target.overloads():
            _require_torchs_own(getattr(target, name))
    elif isinstance(target, OpOverload):
        is_composite = target.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        )
        if is_composite and target.namespace not in ("aten", "prims", "strop"):
            raise UnportableError(f"it calls {target}")
    elif not isinstance(target, str) and target is not repeat_layer:
        owner = getattr(target, "__objclass__", target)
        if str(getattr(owner, "__module__", "")).partition(".")[0] not in _OWN_MODULES:
            raise UnportableError(f"it calls {getattr(target, '__name__', target)}")


def _rows(graph: fx.Graph, bodies: dict[Body, Any]) -> list[Any]:
    numbers = {node: _Node(i) for i, node in enumerate(graph.nodes)}
    rows = []
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            raise UnportableError("its graph has a constant or a subgraph")
        _require_torchs_own(node.target)
        if (repeat := repeat_of(node)) and repeat.body not in bodies:
            bodies[repeat.body] = _rows(repeat.body.graph.graph, bodies), repeat.body.module
        args, kwargs = fx.map_arg((node.args, node.kwargs), numbers.__getitem__)  # type: ignore[arg-type]
        stack = [source for source, _ in node.meta.get("nn_module_stack", {}).values()]
        layer = (bodies[repeat.body], repeat.module) if repeat else None
        rows.append((node.op, node.target, args, dict(kwargs), stack, layer))
    return rows


def _graph(rows: list[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for op, target, args, kwargs, stack, layer in rows:
        given: Any = fx.node.map_aggregate(
            (args, kwargs), lambda x: nodes[x.number] if isinstance(x, _Node) else x
        )
        nodes.append(graph.create_node(op, target, *given))
        nodes[-1].meta["nn_module_stack"] = {source: (source, object) for source in stack}
        if layer is not None:
            (body, template), module = layer
            nodes[-1].meta["repeat"] = Repeat(Body(_graph(body), template, ()), module)
    return fx.GraphModule({}, graph)


def pack_graph(module: fx.GraphModule) -> bytes:
    """Enough for torch to run it."""
    return _dumps(_rows(module.graph, {}), {})


def unpack_graph(data: bytes) -> fx.GraphModule:
    return _graph(pickle.loads(data))


def _portable_global(name: str, value: Any, recorder: Recorder, frame: Any) -> Any:
    if name.startswith("__compiled_fn"):
        return None
    if name.startswith("__resume_at"):
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        code = next((x for x in cells if isinstance(x, CodeType)), value.__code__)
        origin, *arguments = recorder.resumes[id(code)]
        if origin is not frame.f_code:
            raise UnportableError("its graph breaks inside another function")
        return _Resume(tuple(arguments))
    for module in sys.modules.copy().items() if type(value) is dict else ():
        if type(module[1]) is ModuleType and vars(module[1]) is value:
            return _Globals(module[0])
    if not isinstance(value, (*_NAMED, ModuleType)):
        raise UnportableError(f"its code holds a {type(value).__name__}")
    return value


def pack_recipe(recipe: Recipe, recorder: Recorder, frame: Any) -> bytes:
    """Dynamo's names for its globals are unique only in one process, so they are changed."""
    suffix = f"_{uuid.uuid4().hex}"
    renamed = {name: name + suffix for name in recorder.installed}
    used = [*recipe.code.co_names, *recipe.conditions, *(x.source.name for x in recipe.checks)]
    used += [x.keywords["source_b"].name for x in recipe.checks if "source_b" in x.keywords]
    aliases = {x: frame.f_globals[x] for x in set(re.findall(r"\b__import_\w+", " ".join(used)))}
    added = {
        renamed[name]: _portable_global(name, value, recorder, frame)
        for name, value in recorder.installed.items()
    }
    conditions = [re.sub(r"\w+", lambda x: renamed.get(x[0], x[0]), x) for x in recipe.conditions]
    recipe = dataclasses.replace(
        recipe, conditions=conditions, builtins=renamed[recipe.builtins], addresses=[]
    )
    return _dumps((recipe, aliases, added, *recorder.sources()), renamed)


def _resume_function(name: str, resume: _Resume, frame: Any) -> Any:
    code, names = ContinueExecutionCache.lookup(frame.f_code, *resume.arguments), frame.f_globals

    def with_cells(cells: tuple[CellType, ...]) -> FunctionType:
        return FunctionType(code, names, name, None, cells)

    return with_cells if code.co_freevars else FunctionType(code, names, name)


def unpack_recipe(
    data: bytes, frame: Any, program: Callable[[], Callable[..., Any]]
) -> Recipe | None:
    """If it fits the frame, whose globals then get what its code needs. `program` gives what is to
    run in place of its graph."""
    loaded: tuple[Recipe, Any, Any, Any, Any] = pickle.loads(data)
    recipe, aliases, added, files, names = loaded
    addresses = recipe.fits(frame.f_locals, frame.f_globals | aliases | added)
    if (
        addresses is None
        or any(facts.digest_of_source(module) != digest for module, digest in files.items())
        or any(facts.describe_name(*name) != known for name, known in names.items())
    ):
        return None
    recipe.addresses = addresses
    frame.f_globals.update(aliases)
    for name, value in added.items():
        if value is None:
            added[name] = torch._dynamo.disable(program())
        elif isinstance(value, _Resume):
            added[name] = _resume_function(name, value, frame)
    frame.f_globals.update(added)
    weakref.finalize(
        recipe.code, _forget, frame.f_globals, {k: id(x) for k, x in added.items()}
    ).atexit = False
    return recipe


def _forget(scope: dict[str, Any], added: dict[str, int]) -> None:
    """Unless the same entry has been loaded again."""
    if all(id(scope.get(name)) == address for name, address in added.items()):
        for name in added:
            del scope[name]
