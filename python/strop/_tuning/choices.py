"""A tuning choice: installing it on a part, and carrying it in a file."""

import array
import base64
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from strop import _private
from strop._common.paths import joined
from strop._common.wrappers import plain_trees
from strop._compiler import CompiledCall, reach_children
from strop._native import native
from strop._tuning.backends import OWN, backend_named
from strop._tuning.delegation import Delegate

_LEAST_CHECK = 1e-4  # For a graph's own results, where a user's metric judged the model's.


@dataclass
class Choice:
    backend: str
    layers: dict[str, str] = field(default_factory=dict)  # Precisions, by the weights' plain names.
    delegate: Delegate | None = None
    tolerance: float = 0
    fingerprints: native.Fingerprints | None = None
    checksum: int = 0
    # Whether attention follows the layers in bf16. A file that does not say so was not checked so.
    attends: bool = True
    # From calibration, if any.
    input_rms: dict[str, list[float]] = field(default_factory=dict)
    input_ranges: dict[str, list[float]] = field(default_factory=dict)

    def precisions(self, part: nn.Module) -> list[tuple[nn.Parameter, native.Quantization]]:
        """The layers, as the engine takes them."""
        parameters = plain_parameters(part) if self.layers else {}
        names = {"bf16": "bf16+attention"} if self.attends else {}
        return [
            (
                parameters[key],
                native.Quantization(
                    names.get(name, name),
                    self.input_rms.get(key, ()),
                    self.input_ranges.get(key, ()),
                ),
            )
            for key, name in self.layers.items()
        ]

    def check(self, hook: CompiledCall) -> None:
        """Before each call. A lossy choice was only checked on the weights that it was made for."""
        if self.fingerprints is not None and not self.fingerprints.hold():
            lossy = self.backend
            self.backend, self.layers, self.fingerprints = "strop", {}, None
            hook.cache.set_precisions([])
            module = type(hook.policy.module()).__name__
            warnings.warn(
                f"the weights of a {module} have changed since it was tuned, so it returns from "
                f"{lossy} to fp32 arithmetic",
                stacklevel=5,
            )


def hardware() -> str:
    """The kind of processor, which is what a choice of speed depends on."""
    return f"{native.processor_name()} {torch.backends.cpu.get_cpu_capability()}"


def hardware_of(weights: Iterable[torch.Tensor]) -> str:
    """The kinds of accelerator that they are on, or else the processor's."""
    names = {
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        for device in {x.device for x in weights}
        if device.type not in ("cpu", "meta")
    }
    return ", ".join(sorted(names)) or hardware()


def pins_of(part: nn.Module) -> native.Fingerprints:
    """They hold until a child, at any depth, is replaced."""
    pins = native.Fingerprints(in_turns=True)
    for children in map(_private.children_of, part.modules()):
        for name in children:
            pins.pin(children, name)
    return pins


def fingerprints_of(part: nn.Module) -> native.Fingerprints:
    """Buffers that change as the model runs are not weights, so only parameters count.

    They are checked in turns, which is safe: the engine sees any change to a weight that it copied.
    """
    fingerprints = pins_of(part)
    for parameters in map(_private.parameters_of, part.modules()):
        for name, parameter in parameters.items():
            if parameter is not None:
                fingerprints.add(parameters, name, True)
    return fingerprints


def plain_parameters(part: nn.Module) -> dict[str, nn.Parameter]:
    with plain_trees([part]) as (root,):
        return dict(root.named_parameters())


def hook_for(part: nn.Module, choice: Choice) -> CompiledCall | None:
    """What to call the part through. It is not installed yet."""
    if choice.backend == "eager":
        return None
    hook = CompiledCall(part, delegate=choice.delegate)
    hook.choice = choice
    set_layers(part, hook, choice.layers)
    return hook


def set_layers(part: nn.Module, hook: CompiledCall, layers: Mapping[str, str]) -> None:
    hook.choice.layers = dict(layers)
    hook.cache.set_precisions(hook.choice.precisions(part))


def finish_choice(part: nn.Module, choice: Choice) -> None:
    """Ends the tuning of a part."""
    if choice.layers:
        choice.fingerprints = fingerprints_of(part)
        choice.checksum = choice.fingerprints.checksum()
    if choice.delegate is not None:
        choice.delegate.is_open = False


def choices_in(root: nn.Module) -> Iterator[tuple[str, Choice]]:
    """Those that still hold, by dotted path."""
    for path, module in root.named_modules():
        hook = _private.call_hook(module)
        if isinstance(hook, CompiledCall) and hook.choice is not None:
            hook.choice.check(hook)
            yield path, hook.choice


def _encoded(measured: Mapping[str, list[float]], layers: Mapping[str, str]) -> dict[str, str]:
    return {
        key: base64.b64encode(array.array("f", numbers)).decode()
        for key, numbers in measured.items()
        if key in layers
    }


def _decoded(saved: Mapping[str, str]) -> dict[str, list[float]]:
    return {
        key: array.array("f", base64.b64decode(text)).tolist() for key, text in dict(saved).items()
    }


def describe_choices(root: nn.Module) -> dict[str, Any]:
    return {
        path: {
            "backend": choice.backend,
            "layers": choice.layers,
            "attends": choice.attends,
            "input_rms": _encoded(choice.input_rms, choice.layers),
            "input_ranges": _encoded(choice.input_ranges, choice.layers),
            "checksum": choice.checksum,
            "builds": choice.delegate.builds if choice.delegate is not None else 0,
            "tolerance": choice.tolerance,
            "hardware": hardware_of(root.get_submodule(path).parameters()),
        }
        for path, choice in choices_in(root)
    }


def _restored(part: nn.Module, saved: Mapping[str, Any]) -> tuple[Choice, str]:
    """The choice, or the nearest that is right here and the reason."""
    name, layers, plain = saved["backend"], dict(saved["layers"]), Choice("strop")
    there, here = saved["hardware"], hardware_of(part.parameters())
    moved = "" if there == here else f"it was tuned on {there}, and this is {here}"
    if name in OWN:
        if layers and not all(p.is_cpu for p in part.parameters()):
            return plain, f"{name} needs the whole part on the CPU"
        choice = Choice(
            name, layers, tolerance=saved["tolerance"], attends=saved.get("attends", False)
        )
        choice.input_rms = _decoded(saved.get("input_rms", {}))
        choice.input_ranges = _decoded(saved.get("input_ranges", {}))
        finish_choice(part, choice)
        if layers and (
            choice.checksum != saved["checksum"]
            or not layers.keys() <= plain_parameters(part).keys()
        ):
            return plain, f"{name} was checked on other weights"
        return choice, moved and f"{moved}, so another choice may be faster"
    backend = backend_named(name)
    if backend is None or moved:
        return plain, moved or f"there is no backend '{name}' here; see strop.register_backend"
    delegate = Delegate(backend, saved["builds"], max(saved["tolerance"], _LEAST_CHECK))
    return Choice(name, delegate=delegate, tolerance=saved["tolerance"]), ""


def restore_choices(root: nn.Module, prefix: str, saved: Mapping[str, Any]) -> None:
    """After the weights have been loaded. It never fails: plain eager is right too."""
    modules = dict(root.named_modules(remove_duplicate=False))
    for path, facts in saved.items():
        part = modules.get(path)
        if part is None or any(p.is_meta for p in part.parameters()):
            continue
        try:
            choice, remark = _restored(part, facts)
            if (hook := hook_for(part, choice)) is not None:
                hook.inherit(_private.call_hook(part))
            _private.set_call_hook(part, hook)
            reach_children(part)
        except (KeyError, TypeError, ValueError, native.Failure) as error:
            choice, remark = Choice("eager"), f"its saved choice is not valid: {error!r}"
        if remark:
            warnings.warn(
                f"'{joined(prefix, path) or '(root)'}' runs on {choice.backend}: {remark}",
                stacklevel=4,
            )
