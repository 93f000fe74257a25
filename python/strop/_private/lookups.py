"""Takes the lookups of parameters and buffers out of a capture's bytecode.

With cold caches, walking a module's dictionaries to each of them takes a twentieth of a small
model's time. While nothing on the way has changed, the results can be handed in instead.
"""

import dis
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from torch._dynamo import bytecode_transformation as bytecode

_TABLES = ("_modules", "_parameters", "_buffers")
_FOUND = "___strop_found"
_UNKNOWN = object()


def _step(value: Any, first: Any, second: Any) -> tuple[Any, int]:
    """What the next instructions look up in `value`, and how many of them that takes."""
    if first.opname == "LOAD_ATTR" and first.argval in _TABLES and isinstance(value, nn.Module):
        kind = type(value)
        if kind.__getattribute__ is object.__getattribute__ and not hasattr(kind, first.argval):
            return vars(value).get(first.argval, _UNKNOWN), 1
    if (first.opname, second.opname) == ("LOAD_CONST", "BINARY_SUBSCR") and type(value) is dict:
        return value.get(first.argval, _UNKNOWN), 2
    return _UNKNOWN, 0


class _Rewriter:
    def __init__(self, module: nn.Module, watch: Callable[[Any], None]) -> None:
        self.found: list[Any] = []
        self._watch = watch
        self._known: dict[str, Any] = {"self": module}

    def __call__(self, instructions: list[Any], options: dict[str, Any]) -> None:
        reads = ("LOAD_FAST", "DELETE_FAST")
        names = [x.argval for x in instructions if "FAST" in x.opname and x.opname not in reads]
        self._writes = Counter(names)
        if "self" in self._writes or "graph_out_0" not in self._writes or tuple in map(type, names):
            return
        # After the graph has run, the code may change the module.
        self._end = next(i for i, x in enumerate(instructions) if x.argval == "graph_out_0")
        self._targets = {id(x.target) for x in instructions}
        rewritten, at = [], 0
        while at < len(instructions):
            first, start = instructions[at], at
            rewritten.append(first)
            at += 1
            if first.opname == "DELETE_FAST" and first.argval in self._known:
                first.opname, first.opcode, first.arg = "NOP", dis.opmap["NOP"], None
            if first.opname != "LOAD_FAST" or first.argval not in self._known:
                continue
            value, at = self._follow(self._known[first.argval], instructions, at)
            if first.argval != "self" or at > start + 1:
                first.argval, first.arg = _FOUND, None
                place = bytecode.create_instruction("LOAD_CONST", argval=len(self.found))
                rewritten += [place, bytecode.create_instruction("BINARY_SUBSCR")]
                self.found.append(value)
        instructions[:] = rewritten
        count, variables = options["co_argcount"], options["co_varnames"]
        options["co_varnames"] = (*variables[:count], _FOUND, "___strop_code", *variables[count:])
        options["co_argcount"] += 2

    def _follow(self, value: Any, instructions: list[Any], at: int) -> tuple[Any, int]:
        while at + 2 <= self._end:
            first, second = instructions[at : at + 2]
            if id(first) in self._targets or id(second) in self._targets:
                break
            copies = first.opname == "DUP_TOP" or (first.opname, first.arg) == ("COPY", 1)
            if copies and second.opname == "STORE_FAST" and self._writes[second.argval] == 1:
                self._known[second.argval] = value
                at += 2
                continue
            self._watch(value)
            reached, count = _step(value, first, second)
            if reached is _UNKNOWN:
                break
            value, at = reached, at + count
        return value, at


def without_lookups(
    code: CodeType, module: nn.Module, watch: Callable[[Any], None]
) -> tuple[CodeType, list[Any]] | None:
    """Code with two more arguments, of which the first is a sequence of the objects in the list.

    `watch` is told of each object before anything is looked up in it.
    """
    if getattr(code, "co_exceptiontable", b""):
        return None
    rewriter = _Rewriter(module, watch)
    rewritten = bytecode.transform_code_object(code, rewriter)[0]
    return (rewritten, rewriter.found) if rewriter.found else None
