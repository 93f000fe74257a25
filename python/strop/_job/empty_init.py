"""`init_module(empty_init=True)`: parameters wait on `meta` until `setup` initialises them."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from strop import _private

# As they were when they had been built. A write to a tensor on `meta` changes only its version.
_versions: "weakref.WeakKeyDictionary[nn.Module, dict[int, int]]" = weakref.WeakKeyDictionary()


def _parameter_on_meta(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
    """Only one that its module has just made, and can fill again."""
    if type(parameter) is not nn.Parameter or parameter.is_meta:
        return None
    if _private.parameters_of(module).get(name) is not None or _private.shares_memory(parameter):
        return None
    if _private.own_initialiser(module) is None:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _versions_in(module: nn.Module) -> dict[int, int]:
    own = nn.ParameterList(
        p for p in module.parameters(False) if p.is_meta and not p.is_inference()
    )
    return dict(zip(map(id, own), _private.parameter_versions(own), strict=True))


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    built: list[nn.Module] = []

    def hook(module: nn.Module, name: str, parameter: Any) -> nn.Parameter | None:
        if (empty := _parameter_on_meta(module, name, parameter)) is not None:
            built.append(module)
        return empty

    register: Any = nn.modules.module.register_module_parameter_registration_hook
    with register(hook):
        yield
    _versions.update({module: _versions_in(module) for module in built})


def warn_of_lost_writes(model: nn.Module) -> None:
    """Without FSDP, Fabric's empty parameters are real, so its programs write to them."""
    written = [
        name or "(root)"
        for name, module in model.named_modules()
        if (before := _versions.pop(module, None))
        and any(before.get(key, now) != now for key, now in _versions_in(module).items())
    ]
    if written:
        warnings.warn(
            f"what was written to the parameters of '{written[0]}' is lost, because empty_init "
            "keeps them on meta until setup; load with job.load or load_state_dict(assign=True), "
            "or give the job init=",
            stacklevel=3,
        )
