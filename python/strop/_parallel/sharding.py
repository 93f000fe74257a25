"""`strop.shard`, and the replicated and lone set-ups that `Job` also offers."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from strop import _private
from strop._common.calls import check_module
from strop._common.wrappers import plain_trees, unwrap
from strop._native import native
from strop._parallel import gathering, methods, optimizer_checks, process_group
from strop._parallel.data_parallel import DataParallel, Mesh, UnitCall, parallel_models_in, set_mesh
from strop._parallel.meta_init import Init, initialise, move_each_tensor
from strop._parallel.precision import Precision
from strop._parallel.slice_guard import guard_slices
from strop._private import CALL

Model = TypeVar("Model", bound=nn.Module)
Units = int | nn.Module | type[nn.Module] | Iterable[nn.Module | type[nn.Module]] | None


def _is_callable(module: nn.Module) -> bool:
    containers = (nn.ParameterList, nn.ParameterDict)
    return type(module).forward is not nn.Module.forward and not isinstance(module, containers)


def _is_opaque(module: nn.Module) -> bool:
    """These read their children's parameters without calling them."""
    return isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer) or (
        nn.utils.parametrize.is_parametrized(module)
    )


def _container(module: nn.Module) -> native.Container:
    if isinstance(module, nn.Sequential):
        return native.Container.sequence
    return native.Container.list if isinstance(module, nn.ModuleList) else native.Container.none


def _listed(units: Any) -> list[Any]:
    if isinstance(units, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return list(units.children())
    is_list = isinstance(units, Iterable) and not isinstance(units, nn.Module | type | str)
    return list(units) if is_list else [units]


def _matches(root: nn.Module, unit: Any) -> list[nn.Module]:
    if isinstance(unit, type) and issubclass(unit, nn.Module):
        return [module for module in root.modules() if isinstance(module, unit)]
    if isinstance(unit, nn.Module):
        plain = unwrap(unit)
        return [module for module in root.modules() if module is plain]
    raise TypeError(
        f"units must be modules, classes of modules or a number of elements, not {unit!r}"
    )


def units_among(root: nn.Module, units: Units) -> Units:
    """Without those that this model lacks, since a job's units are for all its models."""
    if units is None or isinstance(units, int):
        return units
    return [unit for unit in _listed(units) if _matches(root, unit)]


def _chosen(root: nn.Module, units: Any) -> list[nn.Module]:
    chosen = []
    for unit in _listed(units):
        found = _matches(root, unit)
        name = (unit if isinstance(unit, type) else type(unit)).__name__
        if not found:
            raise ValueError(f"units: the model has no such {name}")
        if not all(map(_is_callable, found)):
            raise ValueError(f"units: a {name} is never called, so choose its members")
        chosen += found
    return chosen


def _divide(
    root: nn.Module, parameters: list[nn.Parameter], units: Units
) -> list[tuple[nn.Module, native.Unit]]:
    modules = list(root.modules())
    numbers = {id(x): i for listed in (modules, parameters) for i, x in enumerate(listed)}
    tree, unreachable = native.Tree(), set()
    tree.counts = [p.numel() for p in parameters]

    def add(module: nn.Module, path: str, parent: int, is_hidden: bool) -> None:
        own = _private.parameters_of(module).items()
        place = tree.add(
            path,
            parent,
            numbers[id(module)],
            _is_callable(module) and not is_hidden,
            [(name, numbers[id(p)]) for name, p in own if p is not None],
            _container(module),
        )
        if is_hidden:
            unreachable.add(module)
        for name, child in _private.children_of(module).items():
            if child is not None:
                add(child, f"{path}.{name}".lstrip("."), place, is_hidden or _is_opaque(module))

    add(root, "", -1, False)
    if isinstance(units, int) and not isinstance(units, bool):
        if units < 1:
            raise ValueError(f"units must be at least one element, not {units}")
        chosen = tree.modules_of_size(units)
    else:
        found = (
            [modules[i] for i in tree.default_modules()] if units is None else _chosen(root, units)
        )
        chosen = [numbers[id(each)] for each in found if each not in unreachable]
    return [(modules[unit.module], unit) for unit in tree.divide(chosen)]


def _check(root: nn.Module) -> None:
    if parallel_models_in(root):
        raise ValueError("the model, or a part of it, has already been sharded or set up")
    for name, tensor in (*root.named_parameters(), *root.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{name}' is lazy; call the model once before it is set up")


def _share_buffers(root: nn.Module, group: native.Group) -> None:
    buffers = dict(root.named_buffers())
    lines = "".join(f"'{name}' of {x.dtype}{list(x.shape)}\n" for name, x in buffers.items())
    group.require_same("setting up a model", lines)
    with torch.no_grad():
        for name, buffer in buffers.items():
            if buffer.layout == torch.strided and group.size > 1:
                value = buffer.clone(memory_format=torch.contiguous_format)
                group.broadcast(f"setting up '{name}'", value, 0)
                if not torch.equal(value, buffer):  # It may be expanded, or mapped from a file.
                    buffer.data = value


def _compute_dtypes(
    root: nn.Module, compute_dtype: torch.dtype | None, is_mixed: bool
) -> Callable[[Tensor], torch.dtype]:
    """Under autocast, only what it would cast anyway is gathered in fewer bits."""
    products = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention)

    def is_lowered(module: nn.Module) -> bool:
        if compute_dtype is not None:
            return not _private.is_running_norm(module)
        return is_mixed and type(module).forward in [kind.forward for kind in products]

    kept = {id(p) for m in root.modules() if not is_lowered(m) for p in m.parameters(False)}
    lowered = compute_dtype or torch.bfloat16
    return lambda p: lowered if p.dtype == torch.float32 and id(p) not in kept else p.dtype


def set_up_model(
    model: nn.Module,
    group: native.Group,
    device: torch.device,
    *,
    splits: bool,
    units: Units = (),
    keep_gathered: bool = False,
    compute_dtype: torch.dtype | None = None,
    autocast: Precision | None = None,
    init: Init | None = None,
) -> None:
    """`device` is for what is on `meta`. Unless it `splits`, every rank keeps the whole model."""
    if isinstance(units, Iterable) and not isinstance(units, nn.Module | type | str):
        units = list(units)
    with plain_trees([model]) as (root,):
        with process_group.together(group, "setting up a model", ValueError):
            _check(root)
            parameters = list(root.parameters())
            parts = _divide(root, parameters, units)
        is_mixed = splits and autocast is not None and autocast.is_mixed
        dtype_of = _compute_dtypes(root, compute_dtype, is_mixed)
        described = [(name, p, dtype_of(p)) for name, p in root.named_parameters()]
        engine: native.DataParallel | None = None
        try:
            if splits and (group.size > 1 or compute_dtype is not None):
                shards = engine = native.Shards(
                    group, described, [unit for _, unit in parts], device, keep_gathered
                )
                numbers = {id(p): i for i, p in enumerate(parameters)}
                holdings = {module: [parameters[i] for i in unit.holds] for module, unit in parts}
                blank = initialise(
                    root, device, init, holdings, lambda p, x: shards.fill(numbers[id(p)], x)
                )
                _share_buffers(root, group)
                for number, parameter in enumerate(parameters):
                    if not parameter.is_meta:
                        shards.fill(number, parameter.detach())
                guard_slices(shards, len(parameters), group)
                shards.adopt()
            else:
                blank = initialise(root, device, init, {}, native.show)
                if group.size > 1:
                    engine = native.Replicas(group, described)
                    engine.enter(0)
                    _share_buffers(root, group)
        except native.Failure as error:
            raise ValueError(str(error)) from None

        parallel = DataParallel(
            weakref.ref(root), group, parameters, engine, autocast, compute_dtype
        )
        parallel.blank = blank
        parallel.again = functools.partial(
            set_up_model,
            group=group,
            device=device,
            splits=splits,
            keep_gathered=keep_gathered,
            compute_dtype=compute_dtype,
            autocast=autocast,
            init=init,
        )
        modules = {module for module, _ in parts}
        for number, (module, unit) in enumerate(parts):
            is_leaf = sum(part in modules for part in module.modules()) == 1
            UnitCall(module, parallel, number, is_leaf).names = unit.names
        holders = {i: number for number, (_, unit) in enumerate(parts) for i in unit.holds}
        methods.serve_methods(root, parallel, holders)
        if parallel.shards is not None:
            gathering.serve_state_dicts(root, parallel)
        if engine is not None:
            optimizer_checks.watch()


def shard(
    model: Model,
    units: Units = None,
    *,
    keep_gathered: bool = False,
    compute_dtype: torch.dtype | None = None,
    init: Init | None = None,
    device: torch.device | str | None = None,
    group: Any = None,
    timeout: process_group.Timeout = None,
    device_mesh: Mesh = None,
) -> Model:
    """Splits the parameters of `model` across the ranks. Works in place, and returns `model`.

    A unit is a module whose parameters are gathered for each of its calls. `units` are modules,
    their classes, or the least number of elements in one; by default, the members of the model's
    lists of layers. Every rank must call this, and all start from rank 0's values.

    The model goes to `device`. What is on `meta` gets its values from `init(module)`, or else from
    each module's own initialiser. With `device_mesh=(replicas, shards)`, each run of `shards` ranks
    has the whole model between them.
    """
    check_module(model, "shard")
    if compute_dtype not in (None, torch.bfloat16, torch.float32):
        raise ValueError(f"compute_dtype must be None or torch.bfloat16, not {compute_dtype!r}")
    real = (p.device for p in model.parameters() if not p.is_meta)
    place = torch.empty(0, device=next(real, "cpu") if device is None else device).device
    ranks = process_group.join_group(group, place, timeout)
    set_mesh(ranks, device_mesh)
    set_up_model(
        model,
        ranks,
        place,
        splits=True,
        units=units,
        keep_gathered=bool(keep_gathered),
        compute_dtype=None if compute_dtype == torch.float32 else compute_dtype,
        init=init,
    )
    if device is not None:  # The slices are there, and no rank has held the whole model there.
        move_each_tensor(model, place)
    return model


def parameter_names(unit: nn.Module) -> list[tuple[str, str, str]]:
    """`(fqn, param_name, module_name)` for each parameter that a unit holds.

    `fqn` starts at the sharded root, and `module_name` at the unit. Further names of shared
    parameters come last. Units inside this one are left out.
    """
    call = vars(unwrap(unit)).get(CALL)
    if not isinstance(call, UnitCall):
        raise ValueError(f"this {type(unit).__name__} is not a unit of a sharded model")
    return list(call.names)
