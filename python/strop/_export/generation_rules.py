"""A model's `generation_config`, as src/engine/sampler.cpp reads it."""

from typing import Any

from torch import Tensor

from strop._common import generation

# What the engine's sampler cannot do, with the values that ask for nothing. None never does.
UNSHIPPABLE: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "typical_p": 1,
    "min_p": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "token_healing": False,
    "return_timestamps": False,
    **dict.fromkeys(
        [
            "top_h",
            "bad_words_ids",
            "force_words_ids",
            "sequence_bias",
            "constraints",
            "dola_layers",
            "exponential_decay_length_penalty",
            "watermarking_config",
            "stop_strings",
            "max_time",
            "no_speech_threshold",
            "logprob_threshold",
            "compression_ratio_threshold",
        ]
    ),
}
# Transformers' own.
_DEFAULTS = {
    "min_new_tokens": 0,
    "min_length": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
}
_NEW_TOKENS = 20


def ids_of(given: Any) -> list[int]:
    """From one id, or several, or none."""
    given = given.tolist() if isinstance(given, Tensor) else given
    return [] if given is None else [given] if isinstance(given, int) else list(given)


def require_shippable(config: Any) -> None:
    found = [
        f"{name}={value!r}"
        for name, neutral in UNSHIPPABLE.items()
        if (value := getattr(config, name, None)) not in (None, neutral)
    ]
    if found:
        raise ValueError(
            f"a file cannot generate with {', '.join(found)}; set that to None in "
            "model.generation_config to export the model without it"
        )


def _start_of(model: Any, source: Tensor) -> tuple[list[list[int]], bool]:
    """What the decoder starts with, as seen in one step, and whether `generate` returns that too.

    If the model was called before that step, it was to detect a language.
    """
    seen: list[Tensor | None] = []
    with (
        generation.watching_steps(model, lambda ids, _: seen.append(ids)),
        model.register_forward_pre_hook(lambda *_: seen.append(None)),
    ):
        result = model.generate(
            source, max_new_tokens=1, do_sample=False, return_dict_in_generate=False
        )
    start = next(ids for ids in seen if ids is not None)[0].tolist()
    languages = sorted(getattr(model.generation_config, "lang_to_id", {}).values())
    choices = [languages if seen[0] is None and x in languages else [x] for x in start]
    return choices, result.shape[1] == len(start) + 1 and result[0, :-1].tolist() == start


def rules_of(model: Any, source: Tensor | None, vocabulary: int) -> dict[str, Any]:
    """`source` is an example for the encoder, if there is one."""
    config, sizes = model.generation_config, model.config.get_text_config(decoder=True)

    def ids(name: str) -> list[int]:
        return [x for x in ids_of(getattr(config, name, None)) if 0 <= x < vocabulary]

    start, returns_prompt = ([], True) if source is None else _start_of(model, source)
    positions = getattr(sizes, "max_position_embeddings", None) or 0
    rules = {
        name: default if (value := getattr(config, name, None)) is None else value
        for name, default in _DEFAULTS.items()
    }
    has_length = config.max_new_tokens is not None or config.max_length is not None
    return rules | {
        "max_new_tokens": config.max_new_tokens if has_length else _NEW_TOKENS,
        "max_length": (config.max_length or 0) + (0 if returns_prompt else len(start)),
        "stop_ids": ids("eos_token_id"),
        "vocabulary": vocabulary,
        "positions": getattr(sizes, "max_target_positions", None) or positions,
        "source_positions": 0 if source is None else positions,
        "start": start,
        "suppressed": ids("suppress_tokens"),
        "suppressed_first": ids("begin_suppress_tokens"),
        "forced_second": ids("forced_bos_token_id"),
        "forced_last": ids("forced_eos_token_id"),
        # Only Python reads these two.
        "pad_id": config.pad_token_id,
        "returns_prompt": returns_prompt,
    }
