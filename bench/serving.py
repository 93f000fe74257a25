"""How long a server's requests stall for captures: `python -m bench.serving`.

Each start is a new process. It answers every request eagerly, then compiles the model and answers
them again; a stall is what a request takes beyond eager's time. With `background=True` the requests
go round without a pause until a whole round is on the engine, and each is compared with the median
of eager's times for it. With `--rounds`, the figures are medians over that many starts.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import transformers

from bench.harness.sheet import Sheet

Request = Callable[[], object]


def minilm() -> tuple[torch.nn.Module, list[Request]]:
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=12, num_attention_heads=12, intermediate_size=1536
    )
    model = transformers.BertModel(config).eval()

    def ask(lengths: list[int], mode: Callable[[], object]) -> object:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        with mode():
            return model(input_ids=mask * 7, attention_mask=mask)

    plain, inference = torch.no_grad, torch.inference_mode
    traffic = (
        ([12], plain),
        ([20], plain),
        ([9, 30, 16], plain),
        ([14, 14], inference),
        ([7], inference),
    )
    return model, [partial(ask, *each) for each in traffic]


def llama() -> tuple[torch.nn.Module, list[Request]]:
    config = transformers.LlamaConfig(
        hidden_size=576,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=1536,
        vocab_size=49152,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).eval()

    def ask(batch: int, length: int) -> object:
        ids = torch.arange(3, 3 + batch * length).view(batch, length)
        settings = {"max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)

    return model, [partial(ask, *sizes) for sizes in ((1, 8), (1, 20), (2, 12))]


MODELS = {"MiniLM, 12 layers": minilm, "Llama, 30 layers": llama}
ROUNDS = {"MiniLM, 12 layers": 100, "Llama, 30 layers": 10}  # Of eager's, for its own worst.


def seconds(requests: list[Request]) -> list[float]:
    times = []
    for request in requests:
        start = time.perf_counter()
        request()
        times.append(time.perf_counter() - start)
    return times


def one_start(name: str, cache: str, background: bool) -> dict[str, float]:
    os.environ["STROP_CACHE_DIR"] = cache
    import strop

    model, requests = MODELS[name]()
    rounds = [seconds(requests) for _ in range(ROUNDS[name] if background else 3)]
    eager = [statistics.median(each) for each in zip(*rounds, strict=True)]
    strop.compile(model, background=background)
    if not background:
        stalls = [max(t - e, 0) for t, e in zip(seconds(requests), eager, strict=True)]
        report = strop.explain(model)
        assert report.eager_calls == 0, report
        return {"worst": max(stalls), "all": sum(stalls), "captures": report.captures}
    start, ratios, eager_calls = time.perf_counter(), [], -1
    while eager_calls != (eager_calls := strop.explain(model).eager_calls):
        ratios += [t / e for t, e in zip(seconds(requests), eager, strict=True)]
    return {
        "worst": max(ratios),
        "eager": max(t / e for times in rounds[1:] for t, e in zip(times, eager, strict=True)),
        "usual": statistics.median(ratios),
        "until": time.perf_counter() - start,
    }


def starts(name: str) -> list[dict[str, float]]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as new,
    ):
        return list(new.map(partial(one_start, name), (cache, cache, ""), (False, False, True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    sheet = Sheet(parser)
    stalls, backgrounds = [], []
    for name in MODELS:
        rounds = [starts(name) for _ in range(sheet.options.rounds)]
        first, second, behind = (
            {key: statistics.median(x[key] for x in each) for key in each[0]}
            for each in zip(*rounds, strict=True)
        )
        assert second["captures"] == 0
        figures = (
            f"**{first['worst']:.1f}**",
            f"{first['all']:.1f}",
            f"**{second['worst']:.2f}**",
            f"{second['all']:.2f}",
        )
        stalls.append([name, f"{first['captures']:.0f}", *figures])
        backgrounds.append(
            [
                name,
                f"**{behind['worst']:.1f}x**",
                f"{behind['usual']:.1f}x",
                f"{behind['eager']:.1f}x",
                f"{behind['until']:.0f}",
            ]
        )
    columns = ["First start: worst", "All requests", "Second start: worst", "All requests"]
    sheet.add(["Stalls (s)", "Captures", *columns], stalls)
    columns = [
        "Worst request, over eager's median",
        "Median",
        "Eager's own worst",
        "Seconds until all are on the engine",
    ]
    sheet.add(["With `background=True`", *columns], backgrounds)


if __name__ == "__main__":
    main()
