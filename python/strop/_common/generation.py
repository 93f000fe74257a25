"""What Transformers' `generate` does with a model. Transformers itself is not imported."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn


def generates(module: nn.Module) -> bool:
    return any(
        base.__name__ == "GenerationMixin" and base.__module__.startswith("transformers.")
        for base in type(module).__mro__
    )


def encoder_of(model: Any) -> nn.Module | None:
    """The child that `generate` calls by itself, before it calls the model."""
    has_one = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    encoder = model.get_encoder() if has_one else None
    return encoder if isinstance(encoder, nn.Module) and encoder is not model else None


@contextlib.contextmanager
def watching_steps(model: Any, watch: Callable[[Tensor, dict[str, Any]], None]) -> Iterator[None]:
    """Before each step, `watch` gets all the decoder's ids so far, and the other arguments."""
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def watched(input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        watch(input_ids, kwargs)
        return prepare(input_ids, *args, **kwargs)

    with mock.patch.object(model, "prepare_inputs_for_generation", watched):
        yield
