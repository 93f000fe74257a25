"""Dotted module paths: from Dynamo's descriptions, and from tracebacks."""

import re
from types import TracebackType

from torch import fx, nn

_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\[['\"]([^'\"]*)['\"]\]|, ['\"]([^'\"]*)['\"]\)")
_PLUMBING = {"self", "_modules", "_parameters", "_buffers", "__dict__", "args", "kwargs"}


def dotted(source: str) -> str:
    """Turns `L['self']._modules['layers'][0].weight` into `layers.0.weight`."""
    steps = ["".join(groups) for groups in _STEP.findall(source)]
    return ".".join(step for step in steps if step not in _PLUMBING)


def module_sources(node: fx.Node) -> list[tuple[str, type]]:
    """The modules that were being called when `node` was made, outermost first."""
    return list(node.meta.get("nn_module_stack", {}).values())


def path_of(node: fx.Node) -> str:
    """Relative to the module whose code was captured."""
    sources = module_sources(node)
    return dotted(sources[-1][0]) if sources else ""


def joined(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def innermost_path(root: nn.Module, traceback: TracebackType | None) -> str:
    """The path of the last of `root`'s modules whose method the traceback passes through."""
    paths = {id(module): path for path, module in root.named_modules()}
    path = ""
    while traceback is not None:
        path = paths.get(id(traceback.tb_frame.f_locals.get("self")), path)
        traceback = traceback.tb_next
    return path


def name_module(error: Exception, path: str) -> None:
    """Adds the path to the error's message, in place of one that an inner call has added."""
    if len(error.args) != 1 or not isinstance(error.args[0], str) or isinstance(error, KeyError):
        return
    message = error.args[0].removesuffix(error.__dict__.get("_strop_suffix", ""))
    error.__dict__["_strop_suffix"] = suffix = f" (in module '{path}')" if path else ""
    error.args = (message + suffix,)
