"""What `strop.export` writes."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from strop._checkpoint import Collector
from strop._common.paths import PathLike
from strop._export import program_export, pytrees
from strop._export.opened import GENERATION_KEY, INFERENCE_KEYS, LAYOUT_KEY, PROGRAM_KEY
from strop._native import native


def _prefix_of(key: str) -> str:
    """Of the names of a package's constants."""
    return "strop" if key == PROGRAM_KEY else key


class Contents:
    """A file in the making."""

    def __init__(self, root: nn.Module, trains: bool = False) -> None:
        self.collector = Collector({"": root})
        self.tree = self.collector.add(root)
        state = root.state_dict(keep_vars=True)
        self.layout: dict[str, Any] = {
            "parameters": [key for key, x in state.items() if isinstance(x, nn.Parameter)]
        }
        if trains:
            self.layout["training"] = root.training
            self.layout["trainable"] = [
                key for key in self.layout["parameters"] if state[key].requires_grad
            ]
        self._names = {id(x): key for key, x in reversed(state.items())}
        self._first_names = {key: self._names[id(x)] for key, x in state.items()}
        self._kept: list[Any] = [state]
        self.rules: dict[str, Any] | None = None  # If it generates.
        # By key; the most general last.
        self.programs: dict[str, list[program_export.TracedProgram]] = {}

    def name_of(self, known_as: str, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            same = self.collector.tensors.get(known_as)
            if same is not None and same.is_set_to(tensor):
                return known_as
            self._kept.append(tensor)
            name = f"strop.tensor.{len(self.collector.tensors)}"
            self._names[id(tensor)] = self.collector.keep(name, tensor.detach())
        return self._names[id(tensor)]

    def encode(self, key: str) -> tuple[str, dict[str, Tensor]]:
        structure = self.programs[key][-1].structure
        results = structure["outputs"]
        is_named = results.get("kind") in ("dict", "ordered", "record", "namedtuple")
        return native.encode_package(
            list(pytrees.names(structure["inputs"])),
            list(pytrees.names(results, "" if is_named else "output")),
            json.dumps(structure),
            [(each.program, each.sources) for each in self.programs[key]],
            _prefix_of(key),
        )

    def encode_all(self) -> tuple[dict[str, str], dict[str, Tensor]]:
        texts = {} if self.rules is None else {GENERATION_KEY: json.dumps(self.rules)}
        constants: dict[str, Tensor] = {}
        for key in self.programs:
            texts[key], own = self.encode(key)
            constants |= own
        return texts, constants

    def quantize(self, precisions: Mapping[int, native.Quantization]) -> None:
        """By the identity of the parameters."""
        by_name = {
            self._names[key]: precision
            for key, precision in precisions.items()
            if key in self._names
        }
        self.layout["lossy"] = bool(by_name)
        full = native.Quantization("fp32")
        for key in INFERENCE_KEYS if by_name else ():
            for each in self.programs.get(key, ()):
                assert isinstance(each.program, native.Executable)
                each.program = each.program.quantized(
                    [by_name.get(x, full) if isinstance(x, str) else full for x in each.sources]
                )

    def omit_originals(
        self, texts: dict[str, str], constants: dict[str, Tensor]
    ) -> tuple[dict[str, str], dict[str, Tensor]]:
        """Gives the texts and constants with which to write it then."""
        keys, tensors = [key for key in INFERENCE_KEYS if key in texts], self.collector.tensors
        narrowed, added, originals = native.omit_originals(
            [(_prefix_of(key), texts[key]) for key in keys], {**tensors, **constants}
        )
        if not originals:
            return texts, constants
        read = {name for text in narrowed for name in native.Package(text, added).weights}
        tied = {key for key, first in self._first_names.items() if first in originals}
        omitted = originals | (tied - read)
        for name in omitted:
            tensors.pop(name, None)
        record = self.tree.module
        assert record is not None
        # They keep their places among the keys.
        nothing = native.StateNode.of_scalar(native.StateKind.plain, None, False)
        values = record.values | {key: nothing for key in record.keys if key in omitted}
        self.tree = native.StateNode.of_module(
            record.path, record.keys, values, record.versions, record.choices
        )
        return (
            {
                **texts,
                **dict(zip(keys, narrowed, strict=True)),
                native.OMITTED_KEY: json.dumps(sorted(omitted)),
            },
            {name: x for name, x in constants.items() if name in read} | added,
        )

    def write(
        self, path: PathLike, texts: Mapping[str, str], constants: Mapping[str, Tensor]
    ) -> None:
        self.collector.tensors.update(constants)
        self.collector.write(path, self.tree, {**texts, LAYOUT_KEY: json.dumps(self.layout)})
