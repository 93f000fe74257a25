"""Makes Transformers' logits processors that ban a few ids cheap, for compiled models.

They search the whole vocabulary for those ids at every step. For Whisper that takes longer than
the engine takes for the decoder. The processors, and all other models, stay as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# What each processor bans, in a sequence of some length.
_BANS: dict[str, Callable[[Any, int], Tensor | None]] = {
    "SuppressTokensLogitsProcessor": lambda p, _: p.suppress_tokens,
    "SuppressTokensAtBeginLogitsProcessor": lambda p, length: (
        p.begin_suppress_tokens if length == p.begin_index else None
    ),
    "MinLengthLogitsProcessor": lambda p, length: p.eos_token_id if length < p.min_length else None,
    "MinNewTokensLengthLogitsProcessor": lambda p, length: (
        p.eos_token_id if length - p.prompt_length_to_skip < p.min_new_tokens else None
    ),
}


def _banned(processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor | None:
    """What the processor would give, if it is one of those."""
    kind = type(processor)
    if kind.__name__ not in _BANS or not kind.__module__.startswith("transformers."):
        return None
    try:
        ids = _BANS[kind.__name__](processor, input_ids.shape[-1])
        if ids is None:
            return scores.clone()
        # A negative id bans nothing, and would count from the end here.
        return scores.index_fill(-1, ids.flatten(), -torch.inf) if ids.min() >= 0 else None
    except (AttributeError, IndexError, RuntimeError):
        return None


@functools.cache
def quicken_bans(is_compiled: Callable[[nn.Module], bool]) -> None:
    from transformers import GenerationMixin, LogitsProcessorList

    class Processors(LogitsProcessorList):  # type: ignore[misc,unused-ignore]
        def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
            for processor in self:
                banned = _banned(processor, input_ids, scores) if scores.is_cpu else None
                if banned is None:
                    banned = LogitsProcessorList([processor])(input_ids, scores, **kwargs)
                scores = banned
            return scores

    if (original := getattr(GenerationMixin, "_get_logits_processor", None)) is None:
        return

    @functools.wraps(original)
    def get_processors(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = original(model, *args, **kwargs)
        return (
            Processors(found)
            if type(found) is LogitsProcessorList and is_compiled(model)
            else found
        )

    GenerationMixin._get_logits_processor = get_processors  # type: ignore[method-assign,assignment,unused-ignore]
