"""Notes what Dynamo's trace of one layer touches, changes, and does with the layer's indices."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import fx, nn
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.base import MutationType

from strop._private.layers.operands import Variable, items_of
from strop._private.layers.twins import UnlikeError
from strop._private.missing_guards import is_lazy

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass
class IndexUse:
    """A comparison of an index with a constant, or `container.method(index, *rest)`."""

    index: str  # Its source.
    test: Callable[[Any], bool] | None = None
    container: Variable = None
    method: str = ""
    rest: tuple[Variable, ...] = ()
    result: Variable = None


def _is_constant(variable: Variable) -> bool:
    return not is_lazy(variable) and issubclass(type(variable.unwrap()), variables.ConstantVariable)


class Recording:
    """The trace of one layer. `refusal` is set once it has done what a repeat could not."""

    def __init__(
        self, indices: Collection[str] = (), on_use: Callable[[IndexUse], None] = lambda _: None
    ) -> None:
        self.nodes: list[fx.Node] = []
        self.touched: set[int] = set()  # The addresses of variables.
        self.loads: Counter[int] = Counter()  # How often each was an instruction's result.
        self.generators: set[int] = set()  # Dynamo does not count their steps as writes.
        self.refusal: str | None = None
        self.misused: set[str] = set()  # The indices that it computed with.
        self.end = 0  # In the capture's list of mutations.
        self._indices, self._on_use = indices, on_use
        self._pushed: list[Variable] = []
        self._loaded: list[Variable] = []
        self._made: dict[int, MutationType] = {}
        self._read: set[str] = set()  # By the instruction in progress.

    def has_made(self, variable: Variable) -> bool:
        return id(variable.mutation_type) in self._made

    def _index_in(self, variable: Variable) -> str | None:
        source = vars(variable).get("source")
        return source.name if source is not None and source.name in self._indices else None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        step, push = InstructionTranslatorBase.step, InstructionTranslatorBase.push
        init = MutationType.__init__

        def watched_push(tx: Any, variable: Variable) -> None:
            if self._indices and self._index_in(variable):
                variable = variable.realize()  # A lazy one can be read without a trace.
                if not _is_constant(variable):
                    self.refusal = "an index is symbolic"
            self._pushed.append(variable)
            push(tx, variable)

        def watched_init(made: MutationType, kind: Any) -> None:
            init(made, kind)
            if kind.name == "New":
                self._made[id(made)] = made

        def read(constant: Variable) -> Any:
            if index := self._index_in(constant):
                self._read.add(index)
            return vars(constant)["value"]

        value = property(read, lambda constant, new: vars(constant).update(value=new))
        with (
            mock.patch.object(InstructionTranslatorBase, "step", lambda tx: self._step(tx, step)),
            mock.patch.object(InstructionTranslatorBase, "push", watched_push),
            mock.patch.object(MutationType, "__init__", watched_init),
            mock.patch.object(variables.ConstantVariable, "value", value, create=True),
        ):
            yield
        self.loads.update(id(x.unwrap()) for x in self._loaded)
        self._touch(self._pushed, is_pushed=True)
        self.generators = {id(x) for x in self._pushed if "GeneratorObject" in type(x).__name__}

    def _touch(self, found: list[Variable], is_pushed: bool) -> None:
        """An item that is itself a container can be read without being pushed."""
        for variable in (x.unwrap() for x in found if not is_lazy(x)):
            if (is_pushed or "items" in vars(variable)) and id(variable) not in self.touched:
                self.touched.add(id(variable))
                self._touch(items_of(variable), is_pushed=False)

    def _step(self, tx: Any, step: Callable[[Any], bool]) -> bool:
        if tx.instruction_pointer is None:
            return step(tx)
        instruction, stack = tx.instructions[tx.instruction_pointer], tx.stack[-4:]
        if instruction.opname == "LOAD_DEREF":
            self._pushed.append(tx.symbolic_locals[instruction.argval])
        elif instruction.opname == "CONTAINS_OP" and isinstance(
            vars(stack[-2].unwrap()).get("value"), nn.Module
        ):
            self.refusal = "it looks for a module in a collection"
        outer, self._read, pushes = self._read, set(), len(self._pushed)
        try:
            goes_on = step(tx)
            if (
                tx.stack
                and self._pushed
                and tx.stack[-1] is self._pushed[-1]
                and len(self._pushed) > pushes
            ):
                self._loaded.append(tx.stack[-1])
            if self._read:
                self._explain(instruction, stack, tx.stack[-1] if tx.stack else None)
            return goes_on
        except UnlikeError as error:
            self.refusal = str(error)
            return True
        except BaseException:
            self.misused |= self._read
            raise
        finally:
            self._read = outer

    def _explain(self, instruction: Any, stack: list[Variable], result: Variable) -> None:
        """Finds what an instruction did with the index whose value it read."""
        name = instruction.opname
        places = [i - len(stack) for i, x in enumerate(stack) if self._index_in(x)]
        index = next(iter(self._read))
        use = None
        if len(self._read) > 1:
            pass
        elif (
            (name in ("LOAD_ATTR", "LOAD_METHOD") and self._index_in(result) == index)
            or name.endswith("_NONE")
            or (name == "IS_OP" and self._others(stack) == [None])
        ):
            return
        elif name == "COMPARE_OP" and (others := self._others(stack)):
            compare = _COMPARISONS[instruction.argval]
            is_left = -2 in places
            use = IndexUse(index, lambda x: compare(*(x, others[0])[:: 1 if is_left else -1]))
        elif name == "BINARY_SUBSCR" and places[-1:] == [-1]:
            use = IndexUse(index, None, stack[-2], "__getitem__", (), result)
        elif name == "STORE_SUBSCR" and places[-1:] == [-1]:
            use = IndexUse(index, None, stack[-2], "__setitem__", (stack[-3],))
        elif name == "CALL" and instruction.arg in (1, 2) and -instruction.arg in places:
            method, _, *rest = stack[-instruction.arg - 1 :]
            if type(method).__name__ == "CallMethodVariable" and method.method_name == "get":
                use = IndexUse(index, None, method.obj, "get", tuple(rest), result)
        if use is None:
            self.misused |= self._read
        else:
            self._on_use(use)

    def _others(self, stack: list[Variable]) -> list[Any]:
        """The constant among the two operands of which the other is an index."""
        others = [x for x in stack[-2:] if not self._index_in(x)]
        return [x.unwrap().value for x in others if len(others) == 1 and _is_constant(x)]
