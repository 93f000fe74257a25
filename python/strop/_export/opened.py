"""An exported file as a module."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from strop import _private
from strop._compiler import EngineModule
from strop._export import pytrees
from strop._native import native
from strop._tuning import fingerprints_of, pins_of

PROGRAM_KEY = "strop.program"
TRAIN_KEY = "strop.train"  # The programs with gradients, in each mode.
EVAL_KEY = "strop.eval"
ENCODER_KEY = (
    "strop.encoder"  # Of a model that generates, whose program is then its decoder's step.
)
GENERATION_KEY = "strop.generation"
INFERENCE_KEYS = (PROGRAM_KEY, ENCODER_KEY)
LAYOUT_KEY = "strop.layout"

Root = TypeVar("Root", bound=nn.Module)


def _without_originals(what: str) -> str:
    return f"{what}: the model was exported with keep_originals=False, which left out weights"


def _refuse_state_dict(*_: Any) -> None:
    raise RuntimeError(_without_originals("its state can be neither saved nor loaded"))


class Part(nn.Module):
    """Holds the state of one of the original's modules. Only the whole model can be called."""

    _strop_omitted: frozenset[str] = frozenset()  # Its parameters that are not in the file.

    def __getattr__(self, name: str) -> Any:
        if name in self._strop_omitted:
            raise AttributeError(_without_originals(f"'{name}' cannot be read"))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_omitted(name)
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._refuse_omitted(name)
        super().register_parameter(name, param)

    def _refuse_omitted(self, name: str) -> None:
        if name in self._strop_omitted:
            raise RuntimeError(_without_originals(f"'{name}' cannot be replaced"))

    def __getitem__(self, key: int | str) -> nn.Module:
        """By the original's number or name. Children that had no state are absent."""
        if isinstance(key, int) and str(key) not in _private.children_of(self):
            raise IndexError(
                f"there is no child {key}; only those with state are in the file, so count from "
                f"the start: {', '.join(_private.children_of(self))}"
            )
        return self.get_submodule(str(key))

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()


class PartWithExtraState(Part):
    def get_extra_state(self) -> Any:
        return self._strop_extra

    def set_extra_state(self, state: Any) -> None:
        self._strop_extra = state


def tree_for(
    root: Root, state: Mapping[str, Any], parameters: Collection[str], omitted: Collection[str] = ()
) -> Root:
    """Gives `root` the children, parameters and buffers that make this its state dict."""
    made: dict[int, nn.Parameter] = {}
    for key, value in state.items():
        *parents, name = key.split(".")
        owner: nn.Module = root
        for parent in parents:
            children = _private.children_of(owner)
            owner = children.get(parent) or children.setdefault(parent, Part())  # type: ignore[assignment]
        if key in omitted and isinstance(owner, Part):
            owner._strop_omitted |= {name}
            continue
        if name == _private.EXTRA_STATE and isinstance(owner, Part):
            owner.__class__ = (
                OpenedWithExtraState if isinstance(owner, Opened) else PartWithExtraState
            )
            owner.set_extra_state(value)
            continue
        if key in parameters:
            value = made.setdefault(id(value), nn.Parameter(value, requires_grad=False))
        _private.adopt_state(owner, name, value)
    # From the root down, so that a load is refused before it has changed anything.
    for module in root.modules() if omitted else ():
        if any(getattr(part, "_strop_omitted", None) for part in module.modules()):
            module.register_state_dict_pre_hook(_refuse_state_dict)
            module.register_load_state_dict_pre_hook(_refuse_state_dict)
    return root


class _Bound:
    """A package, and the tables in which its weights are found at each call."""

    def __init__(self, root: nn.Module, text: str, constants: dict[str, Tensor]) -> None:
        self.package = native.Package(text, constants)
        structure = json.loads(self.package.structure)
        self.inputs, self.outputs = structure["inputs"], structure["outputs"]
        self.slots: list[tuple[Mapping[str, Any], str]] = []
        for key in self.package.weights:
            if key in constants:
                self.slots.append((constants, key))
                continue
            *parents, name = key.split(".")
            owner: Any = root
            for parent in parents:
                owner = _private.children_of(owner).get(parent)
                if not isinstance(owner, Part):
                    raise TypeError(
                        f"the module that holds '{key}' has been replaced, but the program of an "
                        "opened file cannot call another; assign to its parameters instead"
                    )
            self.slots.append((_private.table_with(owner, name), name))
        is_flat = self.inputs["positional"] == self.inputs["keys"] and all(
            "leaf" in node for node in self.inputs["items"]
        )
        self._plain_types = [Tensor] * len(self.inputs["keys"]) if is_flat else None

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        if not kwargs and list(map(type, args)) == self._plain_types:
            return args
        inputs = self.inputs
        given = dict(zip(inputs["positional"], args, strict=False), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise TypeError(f"too many arguments, or one twice; the model takes {inputs['keys']}")
        leaves: list[Tensor] = []
        for name, node in zip(inputs["keys"], inputs["items"], strict=True):
            if name in given:
                pytrees.flatten(node, given.pop(name), name, leaves)
            elif next(pytrees.names(node), None) is not None:
                raise TypeError(f"'{name}' is missing; the model takes {inputs['keys']}")
        if any(x is not None for x in given.values()):
            raise TypeError(
                f"the model was exported without {list(given)}; it takes {inputs['keys']}"
            )
        return leaves


class Opened(Part, EngineModule):
    """Runs exported programs on its own parameters, as they are at each call."""

    _strop_has_originals = True

    def __init__(
        self,
        texts: dict[str, str],
        constants: dict[str, Tensor],
        state: Mapping[str, Any],
        layout: Mapping[str, Any],
        omitted: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._strop_source = texts, constants
        self._strop_lossy = bool(layout.get("lossy", False))
        self._strop_has_originals = not omitted
        tree_for(self, state, set(layout["parameters"]), omitted)
        self.train(layout.get("training", False))
        trainable = set(layout.get("trainable", ()))
        for key, parameter in self.named_parameters():
            parameter.requires_grad_(key in trainable)
        self._attach()

    def _attach(self) -> None:
        texts, constants = self._strop_source
        self._strop = (
            {
                key: _Bound(self, text, constants)
                for key, text in texts.items()
                if key != GENERATION_KEY
            },
            native.ModuleCache(),
            list(self.modules())[1:],
            pins_of(self),
            fingerprints_of(self) if self._strop_lossy else None,
        )

    def _strop_cache(self) -> native.ModuleCache:
        return self._strop[1]

    def __getstate__(self) -> dict[str, Any]:
        follow_changes(self)
        return {key: x for key, x in super().__getstate__().items() if key != "_strop"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()

    @torch.compiler.disable(reason="an opened file runs on the engine already")
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        follow_changes(self)
        packages, cache, parts, _, _ = self._strop
        bound = packages[_key_for(self, parts) if TRAIN_KEY in packages else PROGRAM_KEY]
        leaves = bound.leaves_of(args, kwargs)
        try:
            weights = [table[name] for table, name in bound.slots]
            results = bound.package.run(cache, leaves, weights)
        except native.Failure as error:
            raise RuntimeError(
                str(error).replace("the call needs gradients", "it was exported without train=True")
            ) from None
        return pytrees.build(bound.outputs, results)


class OpenedWithExtraState(Opened, PartWithExtraState):
    pass


def _key_for(model: Opened, parts: list[nn.Module]) -> str:
    if any(part.training != model.training for part in parts):
        raise RuntimeError(
            "the parts of an opened model cannot be in modes of their own; set them before export"
        )
    return TRAIN_KEY if model.training else EVAL_KEY if torch.is_grad_enabled() else PROGRAM_KEY


def is_trainable(model: Opened) -> bool:
    return TRAIN_KEY in model._strop_source[0]


def follow_changes(model: Opened) -> None:
    """A lossy program was checked on the weights in its file, and lasts until they change."""
    _, _, _, pins, fingerprints = model._strop
    if fingerprints is not None and not fingerprints.hold():
        if not model._strop_has_originals:
            raise RuntimeError(
                _without_originals("its parameters have changed, and it cannot return to fp32")
            )
        texts, constants = model._strop_source
        for key in texts.keys() & INFERENCE_KEYS:
            text, more = native.dequantize_package(texts[key], constants, f"{key}.widened")
            model._strop_source = texts, constants = texts | {key: text}, constants | more
        model._strop_lossy = False
        model._attach()
        warnings.warn(
            "the weights of an opened model have changed, so it returns to fp32", stacklevel=3
        )
    elif not pins.hold():
        model._attach()


def is_lossy(model: Opened) -> bool:
    follow_changes(model)
    return model._strop_lossy


def exported_by(model: Opened, train: bool) -> tuple[dict[str, str], dict[str, Tensor]]:
    texts, constants = model._strop_source
    kept = {key: x for key, x in texts.items() if train or key not in (TRAIN_KEY, EVAL_KEY)}
    return kept, constants
