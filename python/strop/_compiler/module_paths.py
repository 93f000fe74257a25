"""Dotted module paths: from Dynamo's descriptions, and from tracebacks."""

import ast
import functools
import re
import traceback
from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from strop import _private
from strop._common.paths import joined

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_STEP = re.compile(rf"\.(\w+)|\[(\d+)\]|\[({_QUOTED})\]|, ({_QUOTED})\)")
_PLUMBING = {"self", "_modules", "_parameters", "_buffers", "__dict__", "args", "kwargs"}


def _unquoted(literal: str) -> str:
    try:
        return str(ast.literal_eval(literal))
    except (SyntaxError, ValueError):  # Not all of Dynamo's descriptions escape their names.
        return literal[1:-1]


def _steps(source: str) -> list[str]:
    found = _STEP.findall(source)
    return [name or number or _unquoted(key or attribute) for name, number, key, attribute in found]


@functools.lru_cache(maxsize=256)
def dotted(source: str) -> str:
    """Turns `L['self']._modules['layers'][0].weight` into `layers.0.weight`."""
    return ".".join(step for step in _steps(source) if step not in _PLUMBING)


def resolve(source: str, scope: dict[str, Any]) -> Any:
    """The object that Dynamo describes as `L['self'].layers.0`."""
    found = scope["G" if "G[" in source else "L"]
    for step in _steps(source):
        if isinstance(found, list | tuple):
            found = found[int(step)]
        else:
            found = found[step] if isinstance(found, Mapping) else getattr(found, step)
    return found


def module_sources(node: fx.Node) -> list[tuple[str, type]]:
    """The modules that were being called when `node` was made, outermost first."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return list(stack.values())


def path_of(node: fx.Node, repeat: _private.Repeat | None = None) -> str:
    """Relative to the module whose code was captured."""
    # A module that is a global, such as a shared function, has no path of its own.
    source = next((x for x, _ in module_sources(node)[::-1] if "G[" not in x), "")
    source = source if repeat is None else repeat.renamed(source)
    return dotted(source) if "L['" in source else source  # torch.export's are dotted already.


def quote_odd_names(graph: fx.Graph, root: nn.Module) -> None:
    """Dynamo writes a module's name as an attribute, so one that is no word cannot be read back."""
    sources = {
        str(id(module)): "L['self']" + "".join(f"[{name!r}]" for name in path.split("."))
        for path, module in root.named_modules()
        if not re.fullmatch(r"[\w.]*", path)
    }
    for node in graph.nodes if sources else ():
        stack = node.meta.get("nn_module_stack", {})
        for key, (source, kind) in stack.items():
            stack[key] = sources.get(key.partition("@")[0], source), kind


def name_node(error: Exception, node: fx.Node) -> None:
    """Adds to the error's message the path of the module that `node` came from."""
    error.__dict__["_strop_node_path"] = path_of(node)
    _add_path(error, path_of(node))


def name_module(error: Exception, root: nn.Module) -> None:
    """Adds the path, from `root`, of the innermost module that the error passed through."""
    paths = {id(module): path for path, module in root.named_modules()}
    path = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        path = paths.get(id(frame.f_locals.get("self")), path)
    _add_path(error, joined(path, error.__dict__.get("_strop_node_path", "")))


def _add_path(error: Exception, path: str) -> None:
    """It takes the place of one that an inner call has added."""
    if len(error.args) != 1 or not isinstance(error.args[0], str) or isinstance(error, KeyError):
        return
    message = error.args[0].removesuffix(error.__dict__.get("_strop_suffix", ""))
    error.__dict__["_strop_suffix"] = suffix = f" (in module '{path}')" if path else ""
    error.args = (message + suffix,)
