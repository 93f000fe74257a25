"""What quantizing costs the published gpt2, which it downloads: `python -m bench.divergence`.

The text is English prose that comes with Python: the topics of its `help()`.
"""

import argparse
import copy
import functools
import math
import re
from collections import Counter
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import strop
from bench.harness.sheet import Sheet

PROMPT, NEW, WINDOW = 48, 32, 256
CALIBRATION_CALLS, TEST_WINDOWS = 8, 12


def _windows(name: str) -> Tensor:
    paragraphs = (each for _, text in sorted(topics.items()) for each in text.split("\n\n"))
    prose = dict.fromkeys(" ".join(x.split()) for x in paragraphs if re.match(r"[A-Z][^=]{200}", x))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("\n".join(prose), return_tensors="pt").input_ids[0]
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def round_to_nearest(model: Any, bits: int) -> Any:
    """A copy, in which each 32 weights of a linear layer are rounded between their extremes."""
    model = copy.deepcopy(model)
    for module in model.modules():
        is_transposed = type(module).__name__ == "Conv1D"
        if is_transposed or isinstance(module, torch.nn.Linear):
            weight = module.weight.detach().T if is_transposed else module.weight.detach()
            groups = weight.unflatten(1, (-1, 32))
            low, high = groups.aminmax(dim=-1, keepdim=True)
            step = ((high - low) / (2**bits - 1)).clamp(min=1e-30)
            rounded = (((groups - low) / step).round() * step + low).flatten(1)
            module.weight = torch.nn.Parameter(rounded.T if is_transposed else rounded)
    return model


def _log_probabilities(model: Any, ids: Tensor) -> Tensor:
    return model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(-1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tolerance", type=float, default=0.05, help="for the row that is gated")
    sheet = Sheet(parser)
    transformers.logging.set_verbosity_error()
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        sheet.options.model, dtype=torch.float32
    )
    windows = _windows(sheet.options.model)
    prompts = [x[None, :PROMPT] for x in windows[:CALIBRATION_CALLS]]
    texts = windows[CALIBRATION_CALLS:][:TEST_WINDOWS]
    lengths = {"min_new_tokens": NEW, "max_new_tokens": NEW}
    own = [eager.generate(x[None, :PROMPT], **lengths)[0] for x in texts]
    expected = [[_log_probabilities(eager, ids) for ids in each] for each in (own, texts)]

    def row(name: str, model: Any, layers: str) -> list[str]:
        actual = [[_log_probabilities(model, ids) for ids in each] for each in (own, texts)]
        own_kl, text_kl = (
            torch.stack([(p.exp() * (p - q)).sum(-1)[first:] for p, q in zip(ps, qs, strict=True)])
            for ps, qs, first in zip(expected, actual, (PROMPT - 1, 0), strict=True)
        )
        loss = -torch.stack(actual[1]).gather(-1, texts[:, 1:, None]).mean()
        return [name, layers, f"{own_kl.mean():.4f}", f"{text_kl.mean():.4f}", f"{loss.exp():.2f}"]

    def tuned(backend: str, tolerance: float) -> list[str]:
        model = copy.deepcopy(eager)
        generate = functools.partial(model.generate, **lengths)
        (part,) = strop.tune(generate, prompts, tolerance, backend, 600, metric="kl").parts.values()
        assert part.backend == backend, part
        counts = Counter(part.candidates[-1].layers.values())
        layers = ", ".join(f"{count} in {name}" for name, count in sorted(counts.items()))
        return row(
            f"`{backend}`" + f", within {tolerance}" * math.isfinite(tolerance), model, layers
        )

    sheet.add(
        [
            sheet.options.model.rpartition("/")[2],
            "Weights",
            "KL along its own sequences",
            "KL on text",
            "Perplexity",
        ],
        [
            row("Eager", eager, ""),
            row("Round-to-nearest, 8 bits in groups of 32", round_to_nearest(eager, 8), "all"),
            tuned("strop-int8", math.inf),
            row("Round-to-nearest, 4 bits in groups of 32", round_to_nearest(eager, 4), "all"),
            tuned("strop-int4", math.inf),
            tuned("strop-int4", sheet.options.tolerance),
        ],
    )


if __name__ == "__main__":
    main()
