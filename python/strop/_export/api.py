"""`strop.export`"""

import contextlib
import copy
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from strop import _parallel, _private, _tuning
from strop._common.errors import first_line
from strop._common.paths import PathLike
from strop._common.wrappers import plain_trees, unwrap
from strop._compiler import Report, UntranslatableError
from strop._export import program_export, pytrees
from strop._export.file_contents import Contents
from strop._export.generation import add_generation
from strop._export.opened import (
    EVAL_KEY,
    PROGRAM_KEY,
    TRAIN_KEY,
    Opened,
    Part,
    exported_by,
    is_lossy,
    is_trainable,
    tree_for,
)
from strop._export.opened_generator import OpenedGenerator
from strop._export.size_search import Search
from strop._export.size_search_training import SearchWithGradients
from strop._native import native
from strop._parallel import gathered, ranks_sharing


@contextlib.contextmanager
def _uncompiled(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if (hook := _private.call_hook(module)) is not None:
                stack.callback(_private.set_call_hook, module, hook)
                _private.set_call_hook(module, None)
        yield


def _tuned_precisions(model: nn.Module) -> dict[int, native.Quantization]:
    """Warns of the choices that a file cannot hold."""
    precisions: dict[int, native.Quantization] = {}
    for path, choice in _tuning.choices_in(model):
        precisions |= {id(p): name for p, name in choice.precisions(model.get_submodule(path))}
        if choice.delegate is not None:
            warnings.warn(
                f"'{path or '(root)'}' was tuned to run on {choice.backend}, which cannot be "
                f"shipped; it will run on the engine in fp32",
                stacklevel=5,
            )
    return precisions


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """A model that is in the mode already may have parts that are not, such as frozen norms."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        if not (training and model.training):
            model.train(training)
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _from_module(
    given: nn.Module, call: tuple[Any, ...], dynamic_shapes: Any, train: bool, generate: bool
) -> Contents:
    with plain_trees([given]) as (model,):
        if isinstance(model, Opened):
            if train and not is_trainable(model):
                raise ValueError("the opened model was exported without train=True")
            if generate and not isinstance(model, OpenedGenerator):
                raise ValueError("the opened model was exported without generate=True")
            contents = Contents(model, train)
            contents.layout["lossy"] = is_lossy(model)
            return contents
        precisions = _tuned_precisions(model)
        contents = Contents(model, train)
        with _uncompiled(model), torch.random.fork_rng([]), torch.no_grad():
            for key in (TRAIN_KEY, EVAL_KEY) if train else ():
                with _in_mode(model, key == TRAIN_KEY):
                    SearchWithGradients(contents, key, model, *call).run(dynamic_shapes)
            with _in_mode(model, False) if train or generate else contextlib.nullcontext():
                if generate:
                    add_generation(contents, model, *call)
                else:
                    Search(contents, PROGRAM_KEY, model, *call).run(dynamic_shapes)
        contents.quantize(precisions)
        return contents


def _from_program(program: ExportedProgram) -> Contents:
    parameters = set(program.graph_signature.parameters)
    contents = Contents(tree_for(Part(), program.state_dict, parameters))
    positional = _private.argument_names(program)
    with program_export.tracing(any_size=False):
        contents.programs[PROGRAM_KEY] = [
            program_export.translate_program(program, positional, contents.name_of)
        ]
    return contents


def _report(package: native.Package, contents: Contents) -> Report:
    report = Report()
    ops: Counter[str] = Counter()
    for executable in package.executables():
        report.programs.append(executable.text())
        report.fallbacks += [
            node for node in executable.foreign_nodes() if node not in report.fallbacks
        ]
        ops |= Counter(op for op, _, _ in executable.foreign_nodes())
    report.torch_ops = dict(ops)
    for general in contents.programs.get(PROGRAM_KEY, [])[-1:]:
        assert isinstance(general.program, native.Executable)
        report.fusions = general.program.fusions()
    return report


def export(
    model: nn.Module | ExportedProgram,
    args: Any = None,
    path: PathLike | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    train: bool = False,
    dynamic_shapes: Any = None,
    generate: bool = False,
    keep_originals: bool = True,
) -> Report:
    """Writes the model's program and weights as one file, which runs without its source.

    `args` and `kwargs` are an example call. Every size that can vary does, unless `dynamic_shapes`,
    in the form of `torch.export`'s, says otherwise. An `ExportedProgram` needs no example. The
    report's `torch_ops` are the ops that will need libtorch for inference.

    With `train`, the file also holds the programs for calls with gradients, in both modes.
    With `generate`, it holds what a Transformers model needs to generate, and takes no example.
    Without `keep_originals`, a weight that is only read in fewer bits is stored only so; the file
    then runs as it is, and cannot be loaded as a checkpoint or be given other weights.
    If the model is sharded, every rank must call this.
    """
    if path is None and isinstance(args, str | os.PathLike):
        args, path = None, args
    if path is None or not isinstance(model, nn.Module | ExportedProgram):
        raise TypeError(
            "strop.export takes a module or an ExportedProgram, example arguments, and a path"
        )
    if train and isinstance(model, ExportedProgram):
        raise TypeError("train=True takes the module itself: an ExportedProgram has only one mode")
    if generate and (train or dynamic_shapes is not None or isinstance(model, ExportedProgram)):
        raise TypeError("generate=True takes the module itself, without train or dynamic_shapes")
    if train and not keep_originals:
        raise TypeError("train=True needs the original weights, so keep_originals must be True")
    group = ranks_sharing(model)
    if group is not None and isinstance(model, nn.Module):
        with gathered(model):
            model = copy.deepcopy(unwrap(model))
    with _parallel.together(group, "exporting a model"):
        written = path if group is None or group.rank == 0 else None
        return _export(
            model, args, kwargs, dynamic_shapes, train, generate, keep_originals, written
        )


def _export(
    model: nn.Module | ExportedProgram,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    train: bool,
    generate: bool,
    keep_originals: bool,
    path: PathLike | None,
) -> Report:
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    args = () if args is None else (args,) if isinstance(args, Tensor) else tuple(args)
    if isinstance(model, nn.Module):  # Tracing would take long to find this out.
        weights = [x for x in model.parameters() if not x.is_meta]
        program_export.require_cpu((weights, args, dict(kwargs or {})))
    try:
        if isinstance(model, ExportedProgram):
            contents = _from_program(model)
        else:
            call = pytrees.with_dicts((args, dict(kwargs or {})), dynamic_shapes is None)
            contents = _from_module(model, call, dynamic_shapes, train, generate)
            model = unwrap(model)
        texts, constants = (
            exported_by(model, train) if isinstance(model, Opened) else contents.encode_all()
        )
        if not keep_originals:
            texts, constants = contents.omit_originals(texts, constants)
        report = _report(native.Package(texts[PROGRAM_KEY], constants), contents)
    except (native.Failure, UntranslatableError, NotImplementedError) as error:
        raise ValueError(f"the model cannot be exported: {error}") from None
    except RuntimeError as error:
        if "Cache" not in first_line(error):
            raise
        raise ValueError(
            "a model that returns a key-value cache cannot be exported; give it use_cache=False, "
            "or export it with generate=True"
        ) from error
    if path is not None:
        contents.write(os.fspath(path), texts, constants)
    if report.torch_ops:
        warnings.warn(
            f"the exported model needs libtorch for {', '.join(report.torch_ops)}", stacklevel=3
        )
    return report
