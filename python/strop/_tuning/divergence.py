"""The gate for a model that generates: its KL divergence from eager along eager's sequences."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from strop._common import generation

_OF_ONE_STEP = {
    "cache",
    "past_key_values",
    "cache_position",
    "use_cache",
    "next_sequence_length",
    "is_first_iteration",
}


@dataclass
class _Run:
    """One call of `generate`, as one call of the model on all that it went through."""

    model: Any
    encoder_call: Any  # Its arguments and keywords, if there is an encoder.
    prompt_length: int
    ids: Tensor
    keywords: dict[str, Any]

    def log_probabilities(self) -> Tensor:
        """A row for each token that was generated before its sequence had ended."""
        keywords = {key: x for key, x in self.keywords.items() if key not in _OF_ONE_STEP}
        steps = self.ids.shape[1] - self.prompt_length + 1
        if "logits_to_keep" in keywords:
            keywords["logits_to_keep"] = steps
        if (encoder := generation.encoder_of(self.model)) is None:
            keywords["input_ids"] = self.ids
        else:
            keywords["decoder_input_ids"] = self.ids
            if self.encoder_call is not None:
                encoded = encoder(*self.encoder_call[0], **self.encoder_call[1])
                beams = len(self.ids) // len(encoded[0])
                states = encoded[0].repeat_interleave(beams, 0)
                keywords["encoder_outputs"] = type(encoded)(last_hidden_state=states)
        logits: Tensor = self.model(**keywords, use_cache=False, return_dict=True).logits
        stop_ids = self.model.generation_config.eos_token_id
        ends = self.ids.new_tensor([] if stop_ids is None else stop_ids)
        stops = torch.isin(self.ids[:, -steps:], ends).to(logits.device)
        stops[:, 0] = False
        return logits[:, -steps:][stops.cumsum(1) == 0].float().log_softmax(-1)


class Divergence:
    """Call `recording` around each eager call, and `expect` once they have all run."""

    def __init__(self) -> None:
        self._runs: list[list[_Run]] = []
        self._expected: list[list[Tensor]] = []

    @contextlib.contextmanager
    def recording(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        runs: list[_Run] = []
        encoder_calls: dict[nn.Module, Any] = {}

        def note_encoder(model: nn.Module, _: nn.Module, args: Any, kwargs: Any) -> None:
            encoder_calls[model] = args, dict(kwargs)

        def note_step(model: nn.Module, ids: Tensor, keywords: dict[str, Any]) -> None:
            if keywords.get("inputs_embeds") is not None:
                raise ValueError("metric='kl' needs prompts as ids, and not as embeddings")
            run = next((each for each in reversed(runs) if each.model is model), None)
            if run is not None and ids.shape[1] == run.ids.shape[1] + 1:
                run.ids, run.keywords = ids, dict(keywords)
            else:
                runs.append(
                    _Run(model, encoder_calls.get(model), ids.shape[1], ids, dict(keywords))
                )

        with contextlib.ExitStack() as stack:
            for model in filter(generation.generates, list(modules)):
                watch = functools.partial(note_step, model)
                stack.enter_context(generation.watching_steps(model, watch))
                if (encoder := generation.encoder_of(model)) is not None:
                    hook = functools.partial(note_encoder, model)
                    stack.enter_context(encoder.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        if not runs:
            raise ValueError(
                "metric='kl' is for a Transformers model that generates: "
                "tune model.generate, or a function that calls it"
            )
        self._runs.append(runs)

    def expect(self) -> None:
        """The modules must be eager meanwhile."""
        for runs in self._runs[len(self._expected) :]:
            self._expected.append([run.log_probabilities() for run in runs])

    def replay(self, call: int) -> list[Tensor]:
        return [run.log_probabilities() for run in self._runs[call]]

    def mean(self, calls: Iterable[int]) -> float:
        """Over all the tokens of these calls, in nats."""
        total, count = 0.0, 0
        for call in calls:
            for actual, expected in zip(self.replay(call), self._expected[call], strict=True):
                p = expected.exp()
                terms = (p * (expected - actual)).masked_fill_(expected == -torch.inf, 0)
                # This adds nothing, but cancels the rounding of the two normalisations.
                total += (terms + (actual.exp() - p)).sum().item()
                count += len(expected)
        return max(total / max(count, 1), 0) if math.isfinite(total) else math.inf
