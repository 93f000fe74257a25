"""Exports the programs that generate: a decoder's step, and its encoder if it has one."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from strop import _private
from strop._common import generation
from strop._export import generation_rules
from strop._export.file_contents import Contents
from strop._export.opened import ENCODER_KEY, PROGRAM_KEY
from strop._export.size_search import Search, Sizes

# Of the examples. They differ, so that a trace cannot take one for another.
_NEW, _PAST, _SOURCE = 3, 5, 7


def _cache_name(model: Any) -> str:
    names = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values"):
        if name in names:
            return name
    raise ValueError(
        f"{type(model).__name__} has no KV cache, so it cannot be exported to generate"
    )


def _cache_of(tensors: Sequence[Tensor]) -> Any:
    """Its layers keep every position. A sliding window is then left to the model's own masks."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    cache: Any = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        layer: Any = DynamicLayer()
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        layer.dtype, layer.device = keys.dtype, keys.device
        # Its own asks whether there are any, which a trace would then assume.
        layer.get_seq_length = lambda layer=layer: layer.keys.shape[2]
        cache.layers.append(layer)
    return cache


def _tensors_in(cache: Any) -> list[Tensor]:
    for layer in getattr(cache, "layers", [cache]):
        if type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
            raise ValueError(
                f"a file can only keep keys and values, and not a {type(layer).__name__}"
            )
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def _require_equal(sizes: Sequence[Any]) -> None:
    for size in sizes[1:]:
        _private.assume(size == sizes[0])


class _Encoder(nn.Module):
    """Gives the encoder's states, and the keys and values that the decoder makes of them."""

    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name

    def run(self, source: Tensor) -> Any:
        ids = torch.zeros(1, 1, dtype=torch.int64)
        return self.model(**{self._name: source}, decoder_input_ids=ids, use_cache=True)

    def forward(self, source: Tensor) -> list[Tensor]:
        results = self.run(source)
        cache = results[_cache_name(self.model)].cross_attention_cache
        return [results.encoder_last_hidden_state, *_tensors_in(cache)]


class _Step(nn.Module):
    """See src/engine/decoder.h."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._keywords = {"use_cache": True, **({"logits_to_keep": 1} if keeps_logits else {})}

    def forward(self, input_ids: Tensor, encoded: list[Tensor], past: list[Tensor]) -> list[Tensor]:
        from transformers.cache_utils import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        _require_equal([x.shape[2] for x in past])
        _require_equal([x.shape[-2] for x in encoded])
        own = cache = _cache_of(past)
        keywords: dict[str, Any] = {"input_ids": input_ids}
        if encoded:
            states: Any = encoded[0]
            keywords = {"decoder_input_ids": input_ids, "encoder_outputs": BaseModelOutput(states)}
            cache = EncoderDecoderCache(own, _cache_of([]))
            cache.cross_attention_cache = _cache_of(encoded[1:])
            cache.is_updated = dict.fromkeys(range(len(encoded) // 2), True)
        logits = self.model(**keywords, **self._keywords, **{_cache_name(self.model): cache}).logits
        return [logits[0, -1].float().clone(), *_tensors_in(own)]


class _LengthSearch(Search):
    """Only one dimension of each input varies."""

    def _dynamic_shapes(self, tensors: list[Tensor], fixed: int | None) -> Any:
        shapes = torch.export.ShapesCollection()
        for x, dim in zip(tensors, self._dims, strict=True):
            shapes[x] = {dim: Dim.AUTO} if dim is not None and x.shape[dim] > 1 else {}
        return shapes

    def cover_lengths(self, dims: Sequence[int | None], required: Sequence[Sequence[int]]) -> None:
        """Each of `required` has a length for each input."""
        self._dims = dims
        self._eager(self._given)
        self._trace(self._given)
        for lengths in required:
            sizes: Sizes = [
                [length if d == dim else n for d, n in enumerate(shape)]
                for shape, dim, length in zip(self._given, dims, lengths, strict=True)
            ]
            self._cover(sizes, may_trace=True)
            if (expected := self._eager(sizes)) is not None and not self._is_right(sizes, expected):
                raise ValueError(
                    f"its trace does not give eager's results for the sizes {sizes[:3]}"
                )
        for sizes in self._probes_past_conditions():
            self._cover(sizes, may_trace=True)
        left = {op for each in self._package.executables() for op, _, _ in each.foreign_nodes()}
        if left:
            raise ValueError(
                "a file generates without libtorch, and this model needs it for "
                + ", ".join(sorted(left))
            )


def _example_source(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    name, config = model.main_input_name, model.config
    if name == "input_ids":
        return torch.arange(_SOURCE).unsqueeze(0)
    if isinstance(given := args[0] if args else kwargs.get(name), Tensor):
        return given[:1]
    if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
        raise ValueError(f"give an example of the encoder's {name} as args")
    # Convolutions halve the frames.
    return torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)


def add_generation(
    contents: Contents, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    if not generation.generates(model):
        raise TypeError(
            "generate=True takes a Transformers model that has generate(), "
            f"not a {type(model).__name__}"
        )
    generation_rules.require_shippable(model.generation_config)
    cache_name, ids = _cache_name(model), torch.arange(_NEW).unsqueeze(0)
    source, encoded = None, []
    if generation.encoder_of(model) is None:
        results = model(input_ids=ids, use_cache=True)
        cache = results[cache_name]
    else:
        source, encoder = (
            _example_source(model, args, kwargs),
            _Encoder(model, model.main_input_name),
        )
        results, encoded = encoder.run(source), encoder(source)
        cache = results[cache_name].self_attention_cache
        search = _LengthSearch(contents, ENCODER_KEY, encoder, (source,), {})
        search.cover_lengths([1 if source.dim() == 2 else None], [[source.shape[1]], [1]])
    past = [x[:, :, torch.arange(_PAST) % x.shape[2]].contiguous() for x in _tensors_in(cache)]
    contents.rules = generation_rules.rules_of(model, source, results.logits.shape[-1])

    varies = source is not None and source.dim() == 2
    dims = [1, *(x.dim() - 2 if varies else None for x in encoded), *[2] * len(past)]
    length = encoded[0].shape[1] if encoded else 0
    cases = [(new, length, old) for new in (_NEW, 1) for old in (_PAST, 1, 0)]
    cases += [(1, 1, _PAST), (1, 1, 0)] * varies
    _LengthSearch(contents, PROGRAM_KEY, _Step(model), (ids, encoded, past), {}).cover_lengths(
        dims, [[new, *[n] * len(encoded), *[old] * len(past)] for new, n, old in cases]
    )
