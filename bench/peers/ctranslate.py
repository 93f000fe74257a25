"""CTranslate2, in float32. Each function returns one that generates a given number of ids."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer


def _load(name: str, kind: Callable[..., Any]) -> Any:
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name).convert(folder, force=True)
        return kind(folder, compute_type="float32", intra_threads=torch.get_num_threads())


def translator(name: str, ids: Tensor, beams: int) -> Callable[[int], list[int]]:
    import ctranslate2

    model, tokenizer = _load(name, ctranslate2.Translator), AutoTokenizer.from_pretrained(name)
    source = [tokenizer.convert_ids_to_tokens(ids[0].tolist())]

    def generate(count: int) -> list[int]:
        lengths = {"min_decoding_length": count, "max_decoding_length": count}
        result = model.translate_batch(source, beam_size=beams, **lengths)[0]
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    return generate


def transcriber(
    name: str, features: Tensor, start: list[int], suppressed: list[int]
) -> Callable[[int], list[int]]:
    import ctranslate2

    model = _load(name, ctranslate2.models.Whisper)
    source = ctranslate2.StorageView.from_array(features.numpy())

    def generate(count: int) -> list[int]:
        # It gives at most half of this length, and counts the start in it.
        length = max(2 * count, count + len(start) - 1)
        options = {"beam_size": 1, "max_length": length, "suppress_tokens": suppressed}
        return model.generate(source, [start], **options)[0].sequences_ids[0]

    return generate
