"""An opened file that generates. The loop and the sampling are those of the C++ API."""

import json
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from strop._export.generation_rules import UNSHIPPABLE, ids_of
from strop._export.opened import ENCODER_KEY, GENERATION_KEY, PROGRAM_KEY, Opened, follow_changes
from strop._native import native

OnToken = Callable[[int], bool | None]

_SAMPLING = ("temperature", "top_k", "top_p")
_KINDS: dict[str, Callable[[Any], Any]] = {
    "max_new_tokens": operator.index,
    "min_new_tokens": operator.index,
    "do_sample": bool,
    "temperature": float,
    "top_k": operator.index,
    "top_p": float,
    "repetition_penalty": float,
    "seed": lambda seed: operator.index(seed) % 2**64,
    "stop_ids": ids_of,
}


def _settings(generator: native.Generator, given: dict[str, Any]) -> native.GenerationSettings:
    settings = generator.settings()
    given = {name: x for name, x in given.items() if x is not None and name != "use_cache"}
    if "eos_token_id" in given:
        given["stop_ids"] = given.pop("eos_token_id")
    if given.keys() & _SAMPLING:
        given.setdefault("do_sample", given.get("temperature") != 0)
    for name, value in given.items():
        if name in _KINDS:
            try:
                setattr(settings, name, _KINDS[name](value))
            except (TypeError, ValueError):
                raise TypeError(f"{name} cannot be {value!r}") from None
        elif name not in UNSHIPPABLE or value != UNSHIPPABLE[name]:
            raise ValueError(
                f"a file cannot generate with {name}; its settings are {', '.join(_KINDS)}"
            )
    if settings.do_sample and settings.seed is None:
        settings.seed = int(torch.randint(2**62, ()))
    return settings


def _as_tensor(given: Any) -> Tensor:
    if isinstance(given, str):
        raise TypeError("a file takes ids, and not text; use the model's tokenizer")
    x = torch.as_tensor(given, device="cpu")
    return x if x.is_floating_point() and x.numel() else x.long()


def _one_sequence(given: Any) -> list[int]:
    ids = _as_tensor(given)
    if ids.is_floating_point() or ids.dim() > 2 or (ids.dim() == 2 and len(ids) != 1):
        raise ValueError(
            f"expected one sequence of ids, got {ids.dtype} of the sizes {list(ids.shape)}"
        )
    return ids.flatten().tolist()


def _tell(on_token: OnToken | None, streamer: Any) -> Callable[[int], bool]:
    def tell(token: int) -> bool:
        if streamer is not None:
            streamer.put(torch.tensor([token]))
        return on_token is None or on_token(token) is not False

    return tell


class Conversation:
    """One sequence, which keeps its KV cache from turn to turn."""

    def __init__(self, generator: native.Generator, source: Tensor | None) -> None:
        self._generator, self._native = generator, generator.start(source)

    @property
    def ids(self) -> list[int]:
        """All that it has been given and has generated."""
        return self._native.ids()

    def generate(
        self, input_ids: Any = (), *, on_token: OnToken | None = None, **settings: Any
    ) -> list[int]:
        """Adds `input_ids`, and returns the ids that follow them."""
        chosen = _settings(self._generator, settings)
        return self._native.generate(_one_sequence(input_ids), chosen, _tell(on_token, None))


class OpenedGenerator(Opened):
    """Calling it runs one step of its decoder."""

    def _attach(self) -> None:
        super()._attach()
        self._strop_generator: native.Generator | None = None
        self._strop_rules = json.loads(self._strop_source[0][GENERATION_KEY])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_strop_generator": None}

    def _generator(self) -> native.Generator:
        follow_changes(self)
        texts, constants = self._strop_source
        weights = {
            key: table[name]
            for bound in self._strop[0].values()
            for key, (table, name) in zip(bound.package.weights, bound.slots, strict=True)
        }
        try:
            if self._strop_generator is None or not self._strop_generator.holds(weights):
                self._strop_generator = native.Generator(
                    texts[GENERATION_KEY],
                    texts[PROGRAM_KEY],
                    texts.get(ENCODER_KEY),
                    constants,
                    weights,
                )
        except native.Failure as error:
            raise ValueError(f"the model cannot generate: {error}") from None
        return self._strop_generator

    def conversation(self, source: Any = None) -> Conversation:
        """A model with an encoder takes one sequence of ids, or of features, as its `source`."""
        return Conversation(self._generator(), None if source is None else _as_tensor(source))

    def _unpadded(
        self, batch: Tensor, mask: Any, pad_id: int | None, stop_ids: list[int]
    ) -> list[Tensor]:
        has_encoder = ENCODER_KEY in self._strop_source[0]
        if mask is None and not has_encoder and pad_id is not None and pad_id not in stop_ids:
            mask = batch != pad_id
        if mask is None or batch.is_floating_point():
            return list(batch)
        mask = torch.atleast_2d(torch.as_tensor(mask, device="cpu")) != 0
        if mask.shape != batch.shape:
            raise ValueError(
                f"attention_mask is {list(mask.shape)}, and the ids are {list(batch.shape)}"
            )
        if (mask[:, 1:] > mask[:, :-1]).any() if has_encoder else not mask[:, -1:].all():
            raise ValueError(
                f"this model's prompts must be padded on the {'right' if has_encoder else 'left'}"
            )
        return [row[real] for row, real in zip(batch, mask, strict=True)]

    @torch.compiler.disable(reason="an opened file runs on the engine already")
    def generate(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        input_features: Any = None,
        max_length: int | None = None,
        pad_token_id: int | None = None,
        streamer: Any = None,
        on_token: OnToken | None = None,
        **settings: Any,
    ) -> Tensor:
        """Returns what the original's `generate` would. docs/generation.md lists the settings.

        `on_token` gets each new id, and cancels by returning False. The rows of a batch are
        generated one after another.
        """
        if (input_ids is None) == (input_features is None):
            raise TypeError("generate takes either input_ids or input_features")
        generator, rules = self._generator(), self._strop_rules
        chosen, has_encoder = _settings(generator, settings), ENCODER_KEY in self._strop_source[0]
        batch = torch.atleast_2d(_as_tensor(input_features if input_ids is None else input_ids))
        if len(batch) != 1 and (streamer is not None or on_token is not None):
            raise ValueError(f"only one sequence can be streamed, and the batch has {len(batch)}")
        pad_id = rules["pad_id"] if pad_token_id is None else pad_token_id
        results = []
        for given, row in zip(
            batch, self._unpadded(batch, attention_mask, pad_id, chosen.stop_ids), strict=True
        ):
            conversation = generator.start(row if has_encoder else None)
            prompt = conversation.ids() if has_encoder else _one_sequence(given)
            if max_length is not None and settings.get("max_new_tokens") is None:
                chosen.max_new_tokens = max_length - len(prompt) * rules["returns_prompt"]
            if streamer is not None:
                streamer.put(torch.tensor([prompt]))
            ids = conversation.generate(
                [] if has_encoder else row.tolist(), chosen, _tell(on_token, streamer)
            )
            if not rules["returns_prompt"]:
                prompt, ids = [], [x for x in ids if x not in chosen.stop_ids]
            results.append(prompt + ids)
            if chosen.seed is not None:
                chosen.seed = (chosen.seed + 1) % 2**64
        if streamer is not None:
            streamer.end()
        filler = next(iter(chosen.stop_ids), 0) if pad_id is None else pad_id
        longest = max(map(len, results), default=0)
        return torch.tensor([x + [filler] * (longest - len(x)) for x in results], dtype=torch.int64)
