"""The dtype that a model's calls compute in, and what that does to their arguments and results."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from strop._common.nested import mapped


def cast(value: Any, wanted: torch.dtype, given: torch.dtype) -> Any:
    return mapped(value, lambda x: x.to(wanted) if x.dtype == given else x)


def _floats_as(dtype: torch.dtype, value: Any) -> Any:
    return mapped(value, lambda x: x.to(dtype) if x.is_floating_point() else x)


@dataclass(frozen=True)
class Precision:
    """A mixed one is autocast over float32 parameters. In a true one, everything has `dtype`."""

    dtype: torch.dtype
    is_mixed: bool
    device_type: str

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """For a call of the model, or a loss."""
        with contextlib.ExitStack() as stack:
            if self.is_mixed:
                stack.enter_context(torch.autocast(self.device_type, self.dtype))
            else:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.dtype)
            yield

    def inputs(self, value: Any) -> Any:
        return value if self.is_mixed else _floats_as(self.dtype, value)

    def outputs(self) -> Callable[[Any], Any]:
        """What a call's results go through. Ask before its context changes the default dtype."""
        if self.is_mixed:
            return lambda value: cast(value, torch.float32, self.dtype)
        wanted = torch.get_default_dtype()
        return lambda value: _floats_as(wanted, value)
