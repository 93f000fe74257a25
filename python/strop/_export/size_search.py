"""Finds the programs that cover a model's sizes, and checks them against eager.

Python can branch on a size, most often on whether it is 1, and a trace follows one branch. So the
model is tried at other sizes, and traced again wherever no program so far gives eager's results.
"""

import contextlib
import copy
import inspect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim

from strop import _compiler, _private, _tuning
from strop._common import buffers
from strop._common.errors import first_line
from strop._export import program_export, pytrees
from strop._export.file_contents import Contents
from strop._native import native

_MOST_PROGRAMS = 8
_LARGEST_PROBE = 1025  # Of the sizes that are tried because a condition names them.
_TOLERANCE = 1e-3  # Of a result's largest value. It only has to tell one branch from another.

Sizes = list[list[int]]


def _preserved(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Some models adapt themselves for good to the sizes that they see, and these are made up."""
    return buffers.preserved(model, every_attribute=True)


def _resized(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """A new tensor of the same elements, repeated or cut short."""
    for dim, size in enumerate(sizes):
        if size != x.shape[dim]:
            x = x.index_select(dim, torch.arange(size) % x.shape[dim])
    return x.detach().clone(memory_format=torch.contiguous_format)


def _agree(actual: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return not isinstance(expected, Tensor) and bool(actual == expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    finite = expected[expected.isfinite()].abs()
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    scale = max(finite.max().item(), 1e-3) if finite.numel() else 1
    return torch.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)


def _alike_sizes(program: program_export.TracedProgram) -> list[list[Any]]:
    """Sizes that are equal in the example, such as a mask's and its ids', change together."""
    alike: dict[tuple[int, int], list[Any]] = {}
    for dim, size in (each for shape in program.sizes for each in enumerate(shape)):
        if size in program.examples:
            alike.setdefault((dim, program.examples[size]), []).append(size)
    return list(alike.values())


def _sizes_with(program: program_export.TracedProgram, changes: dict[Any, int]) -> Iterator[Sizes]:
    values = program.examples | changes
    with contextlib.suppress(TypeError):  # A size depends on a symbol that no input shows.
        yield [
            [n if isinstance(n, int) else int(n.subs(values)) for n in shape]
            for shape in program.sizes
        ]


def _sizes_against(program: program_export.TracedProgram, condition: Any) -> Iterator[Sizes]:
    """For each size in a comparison, a call in which just that size makes it false."""
    if not (condition.atoms(sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt) or "Max" in str(condition)):
        return
    marks = {abs(int(n)) for n in condition.atoms(sympy.Integer)} | set(program.examples.values())
    near = sorted(
        {n + step for n in marks for step in (-1, 0, 1) if 1 < n + step <= _LARGEST_PROBE}
    )
    singles = [[symbol] for symbol in program.examples]
    for symbols in (*(x for x in _alike_sizes(program) if len(set(x)) > 1), *singles):
        trials = (dict.fromkeys(symbols, n) for n in near if condition.has(*symbols))
        for changes in trials:
            if condition.xreplace(program.examples | changes) in (False, sympy.false):
                yield from _sizes_with(program, changes)
                break


class Search:
    """Adds the programs for calls without gradients to `contents`, under `key`."""

    has_gradients = False

    def __init__(
        self,
        contents: Contents,
        key: str,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.contents, self._key = contents, key
        self._programs = contents.programs.setdefault(key, [])
        self._model = model
        self._tolerance = max(_TOLERANCE, 4 * _tuning.rounding_noise(model.modules()))
        self._leaves, self._spec = _private.tree_flatten((args, kwargs))
        self._examples = [x for x in self._leaves if isinstance(x, Tensor)]
        self._given = [list(x.shape) for x in self._examples]
        parameters = inspect.signature(model.forward).parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]

    def _inputs(self, sizes: Sizes) -> list[Tensor]:
        return [_resized(x, shape) for x, shape in zip(self._examples, sizes, strict=True)]

    def _call(self, tensors: list[Tensor]) -> Any:
        fresh = iter(tensors)
        return self._spec.unflatten(
            [next(fresh) if isinstance(x, Tensor) else copy.deepcopy(x) for x in self._leaves]
        )

    def _expected(self, inputs: list[Tensor]) -> list[Any]:
        args, kwargs = self._call(inputs)
        return _private.tree_flatten(self._model(*args, **kwargs))[0]

    def _actual(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Any]:
        results = self._package.run(native.ModuleCache(), inputs, weights)
        built = pytrees.build(self._programs[-1].structure["outputs"], results)
        return _private.tree_flatten(built)[0]

    def _agree(self, actual: list[Any], expected: list[Any]) -> bool:
        return len(actual) == len(expected) and all(
            _agree(*pair, self._tolerance) for pair in zip(actual, expected, strict=True)
        )

    def _eager(self, sizes: Sizes) -> list[Any] | None:
        """The leaves of the result; None if the model cannot take these sizes."""
        try:
            torch.default_generator.manual_seed(0)
            with _preserved(self._model):
                return self._expected(self._inputs(sizes))
        except Exception:
            if sizes == self._given:
                raise
            return None

    def _dynamic_shapes(self, tensors: list[Tensor], fixed: int | None) -> Any:
        shapes = torch.export.ShapesCollection()
        for x in tensors:
            shapes[x] = {d: Dim.AUTO for d, size in enumerate(x.shape) if size != fixed}
        return shapes

    def _trace(self, sizes: Sizes, dynamic_shapes: Any = None, fixed: int | None = None) -> None:
        tensors = self._inputs(sizes)
        args, kwargs = self._call(tensors)
        if dynamic_shapes is None:
            dynamic_shapes = self._dynamic_shapes(tensors, fixed)
        with (
            _preserved(self._model),
            program_export.tracing(any_size=True, gradients=self.has_gradients),
            _compiler.as_fast_path([] if self.has_gradients else self._model.modules()),
        ):
            program = torch.export.export(
                self._model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
            shipped = program_export.translate_program(
                program, self._positional, self.contents.name_of
            )
        programs = self._programs
        if programs and shipped.structure != programs[-1].structure:
            raise ValueError("its results are nested differently")
        programs.insert(0, shipped)
        try:
            self._package = native.Package(*self.contents.encode(self._key))
        except Exception:
            del programs[0]
            raise

    def _grown(self) -> Sizes:
        """The example, with 2 for as many of its sizes of 1 as the model allows."""
        sizes = self._given
        for dim in (None, *range(max(map(len, sizes), default=0))):
            trial = [
                [2 if n == 1 and dim in (None, d) else n for d, n in enumerate(shape)]
                for shape in sizes
            ]
            if trial != sizes and self._eager(trial) is not None:
                sizes = trial
        return sizes

    def _probes(self) -> Iterator[Sizes]:
        general = self._programs[-1]
        groups = _alike_sizes(general)
        counts = range(1, len(groups) + 1) if len(groups) <= 4 else (1, len(groups))
        subsets = (ones for n in counts for ones in itertools.combinations(groups, n))
        trials = [dict.fromkeys(itertools.chain(*ones), 1) for ones in subsets]
        for changes in (*trials, {symbol: n + 1 for symbol, n in general.examples.items()}):
            yield from _sizes_with(general, changes)

    def _probes_past_conditions(self) -> Iterator[Sizes]:
        """Sizes on the other side of each comparison that a trace made, as for Python's `max`."""
        done: list[program_export.TracedProgram] = []
        while left := [x for x in self._programs if not any(x is each for each in done)]:
            done.append(program := left[-1])
            for condition in program.conditions:
                for sizes in _sizes_against(program, condition):
                    if self._package.accepts(self._inputs(sizes)):
                        break
                    if self._eager(sizes) is not None:
                        yield sizes
                        break

    def _is_right(self, sizes: Sizes, expected: list[Any]) -> bool:
        tensors = self.contents.collector.tensors
        weights = [tensors[name].contiguous() for name in self._package.weights]
        torch.default_generator.manual_seed(0)
        try:
            return self._agree(self._actual(self._inputs(sizes), weights), expected)
        except native.Failure:
            return False

    def _cover(self, sizes: Sizes, may_trace: bool) -> None:
        expected = self._eager(sizes)
        # Offsets that are cut short are not valid, though their sizes are.
        if expected is None and not self._programs[-1].takes_lists:
            return
        if expected is None and not (may_trace and all(x.numel() for x in self._examples)):
            return
        is_taken = self._package.accepts(self._inputs(sizes))
        if is_taken and (expected is None or self._is_right(sizes, expected)):
            return
        if not is_taken and not may_trace:
            return
        try:
            if len(self._programs) >= _MOST_PROGRAMS:
                raise ValueError(f"it would take more than {_MOST_PROGRAMS} programs")
            with _private.tracing_quietly():
                self._trace(sizes, fixed=1)
            if expected is not None and not self._is_right(sizes, expected):
                del self._programs[0]
                self._package = native.Package(*self.contents.encode(self._key))
                raise ValueError("its trace gives other results")
        except Exception as error:
            if expected is not None:
                outcome = "differs from eager on" if is_taken else "will refuse"
                warnings.warn(
                    f"the exported model {outcome} inputs of the sizes {sizes}: "
                    f"{first_line(error)}",
                    stacklevel=4,
                )

    def _tell_of_fixed_sizes(self, sizes: Sizes) -> None:
        traced = self._programs[-1].sizes
        for dim, size in {
            each for shape in traced for each in enumerate(shape) if isinstance(each[1], int)
        }:
            trial = [[n + ((d, n) == (dim, size)) for d, n in enumerate(shape)] for shape in sizes]
            if (
                size > 1
                and not self._package.accepts(self._inputs(trial))
                and self._eager(trial) is not None
            ):
                warnings.warn(
                    f"the exported model takes only the size {size} in dimension {dim}, "
                    "because its Python uses that as a plain number",
                    stacklevel=4,
                )

    def _trace_first(self, grown: Sizes) -> None:
        """A size of 1 that is broadcast, as a mask's are, cannot be symbolic."""
        tries = [(grown, None), (grown, 1)] if grown != self._given else []
        for sizes, fixed in (*tries, (self._given, None)):
            with contextlib.suppress(Exception), _private.tracing_quietly():
                return self._trace(sizes, fixed=fixed)
        self._trace(self._given, fixed=1)

    def run(self, dynamic_shapes: Any) -> None:
        self._eager(self._given)
        grown = self._grown() if dynamic_shapes is None else self._given
        if dynamic_shapes is None:
            self._trace_first(grown)
        else:
            self._trace(grown, dynamic_shapes)
        for sizes in (self._given, *self._probes()):
            self._cover(sizes, may_trace=dynamic_shapes is None)
        if dynamic_shapes is None:
            for sizes in self._probes_past_conditions():
                self._cover(sizes, may_trace=True)
            self._tell_of_fixed_sizes(grown)
