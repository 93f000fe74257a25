"""`strop.export`: finds the programs that cover a model's sizes, checks them, and writes the file.

Python can branch on a size, most often on whether it is 1, and a trace follows one branch. So the
model is tried at other sizes, and traced again wherever no program so far gives eager's results.
"""

import contextlib
import inspect
import itertools
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from strop import _choice, _private, _shipping, _structure
from strop._backend import first_line
from strop._explain import Report
from strop._native import native
from strop._opened import LAYOUT_KEY, PROGRAM_KEY, Opened, Part, exported_by, is_lossy, tree_for
from strop._save import Collector, PathLike
from strop._symbols import UntranslatableError
from strop._wrappers import plain_trees, unwrap

_MOST_PROGRAMS = 8
_TOLERANCE = 1e-3  # Of a result's largest value. It only has to tell one branch from another.

Sizes = list[list[int]]


class _Contents:
    """A file in the making."""

    def __init__(self, root: nn.Module) -> None:
        self.collector = Collector({"": root})
        self.tree = self.collector.add(root)
        state = root.state_dict(keep_vars=True)
        self.layout: dict[str, Any] = {
            "parameters": [key for key, x in state.items() if isinstance(x, nn.Parameter)]
        }
        self._names = {id(x): key for key, x in reversed(state.items())}
        self._kept: list[Any] = [state]
        self.programs: list[_shipping.Shipped] = []  # The most general last.

    def name_of(self, known_as: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            same = self.collector.tensors.get(known_as)
            if same is not None and same.is_set_to(tensor):
                return known_as
            self._kept.append(tensor)
            name = f"strop.tensor.{len(self.collector.tensors)}"
            self._names[id(tensor)] = self.collector.keep(name, tensor.detach())
        return self._names[id(tensor)]

    def encode(self) -> tuple[str, dict[str, Tensor]]:
        structure = self.programs[-1].structure
        results = structure["outputs"]
        is_named = results.get("kind") in ("dict", "ordered", "record", "namedtuple")
        return native.encode_package(
            list(_structure.names(structure["inputs"])),
            list(_structure.names(results, "" if is_named else "output")),
            json.dumps(structure),
            [(each.executable, each.sources) for each in self.programs],
        )

    def narrow(self, precisions: Mapping[int, str]) -> None:
        """By the identity of the parameters."""
        by_name = {
            self._names[key]: precision
            for key, precision in precisions.items()
            if key in self._names
        }
        self.layout["lossy"] = bool(by_name)
        for each in self.programs if by_name else ():
            each.executable = each.executable.narrowed(
                [
                    by_name.get(str(x), "fp32") if isinstance(x, str) else "fp32"
                    for x in each.sources
                ]
            )

    def write(self, path: PathLike, text: str, constants: Mapping[str, Tensor]) -> None:
        self.collector.tensors.update(constants)
        self.collector.write(
            path, self.tree, {PROGRAM_KEY: text, LAYOUT_KEY: json.dumps(self.layout)}
        )


def _resized(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """A new tensor of the same elements, repeated or cut short."""
    for dim, size in enumerate(sizes):
        if size != x.shape[dim]:
            x = x.index_select(dim, torch.arange(size) % x.shape[dim])
    return x.detach().clone(memory_format=torch.contiguous_format)


def _agree(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return not isinstance(expected, Tensor) and bool(actual == expected)
    if actual.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(actual, expected)
    finite = expected[expected.isfinite()].abs()
    tolerance = max(_TOLERANCE, 8 * torch.finfo(expected.dtype).eps)
    scale = max(finite.max().item(), 1e-3) if finite.numel() else 1
    return torch.allclose(actual, expected, 0, tolerance * scale, equal_nan=True)


class _Search:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.contents = _Contents(model)
        self._model = model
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
            [next(fresh) if isinstance(x, Tensor) else x for x in self._leaves]
        )

    def _eager(self, sizes: Sizes) -> list[Any] | None:
        """The results that are not constants of the structure; None if it cannot take these sizes."""
        backups = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            args, kwargs = self._call(self._inputs(sizes))
            torch.manual_seed(0)
            return _private.tree_flatten(self._model(*args, **kwargs))[0]
        except Exception:
            if sizes == self._given:
                raise
            return None
        finally:
            for buffer, backup in backups:
                if not torch.equal(buffer, backup):
                    buffer.copy_(backup)

    def _trace(self, sizes: Sizes, dynamic_shapes: Any = None, fixed: int | None = None) -> None:
        tensors = self._inputs(sizes)
        args, kwargs = self._call(tensors)
        if dynamic_shapes is None:
            dynamic_shapes = torch.export.ShapesCollection()
            for x in tensors:
                dynamic_shapes[x] = {d: Dim.AUTO for d, size in enumerate(x.shape) if size != fixed}
        with _shipping.tracing(any_size=True):
            program = torch.export.export(
                self._model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
            shipped = _shipping.ship(program, self._positional, self.contents.name_of)
        programs = self.contents.programs
        if programs and shipped.structure != programs[-1].structure:
            raise ValueError("its results are nested differently")
        programs.insert(0, shipped)
        try:
            self._package = native.Package(*self.contents.encode())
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
        general = self.contents.programs[-1]
        symbols = list(general.examples)
        counts = range(1, len(symbols) + 1) if len(symbols) <= 4 else (1, len(symbols))
        trials = [
            dict.fromkeys(ones, 1) for n in counts for ones in itertools.combinations(symbols, n)
        ]
        for changes in (*trials, {symbol: n + 1 for symbol, n in general.examples.items()}):
            values = general.examples | changes
            with contextlib.suppress(TypeError):  # A size depends on a symbol that no input shows.
                yield [
                    [n if isinstance(n, int) else int(n.subs(values)) for n in shape]
                    for shape in general.sizes
                ]

    def _is_right(self, sizes: Sizes, expected: list[Any]) -> bool:
        tensors = self.contents.collector.tensors
        weights = [tensors[name].contiguous() for name in self._package.weights]
        torch.manual_seed(0)
        try:
            results = self._package.run(native.Ledger(), self._inputs(sizes), weights)
        except native.Failure:
            return False
        built = _structure.build(self.contents.programs[-1].structure["outputs"], results)
        actual = _private.tree_flatten(built)[0]
        return len(actual) == len(expected) and all(map(_agree, actual, expected))

    def _cover(self, sizes: Sizes, may_trace: bool) -> None:
        expected = self._eager(sizes)
        # Offsets that are cut short are not valid, though their sizes are.
        if expected is None and not self.contents.programs[-1].takes_lists:
            return
        if expected is None and not (may_trace and all(x.numel() for x in self._examples)):
            return
        is_taken = self._package.accepts(self._inputs(sizes))
        if is_taken and (expected is None or self._is_right(sizes, expected)):
            return
        if not is_taken and not may_trace:
            return
        try:
            if len(self.contents.programs) >= _MOST_PROGRAMS:
                raise ValueError(f"it would take more than {_MOST_PROGRAMS} programs")
            self._trace(sizes, fixed=1)
            if expected is not None and not self._is_right(sizes, expected):
                del self.contents.programs[0]
                self._package = native.Package(*self.contents.encode())
                raise ValueError("its trace gives other results")
        except Exception as error:
            if expected is not None:
                outcome = "differs from eager on" if is_taken else "will refuse"
                warnings.warn(
                    f"the exported model {outcome} inputs of the sizes {sizes}: {first_line(error)}",
                    stacklevel=4,
                )

    def _tell_of_fixed_sizes(self, sizes: Sizes) -> None:
        traced = self.contents.programs[-1].sizes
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

    def run(self, dynamic_shapes: Any) -> _Contents:
        self._eager(self._given)
        grown = self._grown() if dynamic_shapes is None else self._given
        try:
            self._trace(grown, dynamic_shapes)
        except Exception:
            if grown == self._given:
                raise
            self._trace(self._given)
        for sizes in (self._given, *self._probes()):
            self._cover(sizes, may_trace=dynamic_shapes is None)
        if dynamic_shapes is None:
            self._tell_of_fixed_sizes(grown)
        return self.contents


@contextlib.contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if (hook := _private.call_hook(module)) is not None:
                stack.callback(_private.set_call_hook, module, hook)
                _private.set_call_hook(module, None)
        yield


def _tuned_precisions(model: nn.Module) -> dict[int, str]:
    """Warns of the choices that a file cannot hold."""
    precisions = {}
    for path, choice in _choice.choices_in(model):
        parameters = dict(model.get_submodule(path).named_parameters())
        precisions |= {id(parameters[name]): precision for name, precision in choice.layers.items()}
        if choice.delegate is not None:
            warnings.warn(
                f"'{path or '(root)'}' was tuned to run on {choice.backend}, which cannot be shipped; it will run on the engine in fp32",
                stacklevel=4,
            )
    return precisions


def _from_module(
    given: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> _Contents:
    with plain_trees([given]) as (model,):
        if isinstance(model, Opened):
            contents = _Contents(model)
            contents.layout["lossy"] = is_lossy(model)
            return contents
        precisions = _tuned_precisions(model)
        with _uncompiled(model), torch.random.fork_rng([]), torch.no_grad():
            contents = _Search(model, args, kwargs).run(dynamic_shapes)
        contents.narrow(precisions)
        return contents


def _from_program(program: ExportedProgram) -> _Contents:
    parameters = set(program.graph_signature.parameters)
    contents = _Contents(tree_for(Part(), program.state_dict, parameters))
    positional = _private.argument_names(program)
    with _shipping.tracing(any_size=False):
        contents.programs.append(_shipping.ship(program, positional, contents.name_of))
    return contents


def _report(package: native.Package, programs: list[_shipping.Shipped]) -> Report:
    report = Report()
    ops: Counter[str] = Counter()
    for executable in package.executables():
        report.programs.append(executable.text())
        report.fallbacks += [
            node for node in executable.foreign_nodes() if node not in report.fallbacks
        ]
        ops |= Counter(op for op, _, _ in executable.foreign_nodes())
    report.torch_ops = dict(ops)
    report.fusions = programs[-1].executable.fusions() if programs else {}
    return report


def export(
    model: nn.Module | ExportedProgram,
    args: Any = None,
    path: PathLike | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Report:
    """Writes the model's program and weights as one file, which runs without its source.

    `args` and `kwargs` are an example call. Every size that can vary does, unless `dynamic_shapes`,
    in the form of `torch.export`'s, says otherwise. An `ExportedProgram` needs no example. The
    report's `torch_ops` are the ops that will need libtorch.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if path is None or not isinstance(model, nn.Module | ExportedProgram):
        raise TypeError(
            "strop.export takes a module or an ExportedProgram, example arguments, and a path"
        )
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    args = () if args is None else (args,) if isinstance(args, Tensor) else tuple(args)
    try:
        if isinstance(model, ExportedProgram):
            contents = _from_program(model)
        else:
            contents, model = (
                _from_module(model, args, dict(kwargs or {}), dynamic_shapes),
                unwrap(model),
            )
        text, constants = exported_by(model) if isinstance(model, Opened) else contents.encode()
        report = _report(native.Package(text, constants), contents.programs)
    except (native.Failure, UntranslatableError) as error:
        raise ValueError(f"the model cannot be exported: {error}") from None
    contents.write(os.fspath(path), text, constants)
    if report.torch_ops:
        warnings.warn(
            f"the exported model needs libtorch for {', '.join(report.torch_ops)}", stacklevel=2
        )
    return report
