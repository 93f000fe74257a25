"""Whole calls of `generate()` against llama.cpp and CTranslate2: `python -m bench.generate`.

It needs the dependency group `peers`, builds llama.cpp the first time, and downloads models.
"""

import argparse
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import strop
from bench.harness import limits
from bench.harness.sheet import Sheet
from bench.peers import ctranslate, llama_cpp

# Width, layers, heads, key heads, MLP width and vocabulary.
LLAMAS = {"llama-135m": (576, 30, 9, 3, 1536, 49152), "llama-500m": (896, 24, 14, 2, 4864, 151936)}
PUBLISHED = {
    "t5-small": "google-t5/t5-small",
    "whisper-tiny": "openai/whisper-tiny",
    "whisper-base": "openai/whisper-base",
}
BITS = {"bf16": 16, "int8": 8, "int4": 4.5}
BATCHES = {"short": (1, 64), "long": (1, 1024), "batch": (8, 64)}
SENTENCE = (
    "translate English to German: A razor stays sharp for years if you draw it along a leather "
    "strop before each shave, and dry it well afterwards."
)
COLUMNS = [
    "Generation",
    "Peer (ms)",
    "Strop",
    "Against the peer",
    "From a file",
    "First token (ms): Strop / peer",
    "Tokens a second: Strop / peer",
    "Share of the bandwidth",
]

# Gives the seconds to the first token and to the last.
Timer = Callable[[], list[float]]


@dataclass
class Race:
    name: str
    sequences: int
    tokens: int
    step_bytes: float  # Of the weights and the cache that a step has to read.
    peer: Timer
    strop: Timer
    opened: Timer | None = None


def _timer(generate: Callable[[int], Any], tokens: int) -> Timer:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        generate(count)
        return time.perf_counter() - start

    return lambda: [seconds(1), seconds(tokens)]


def _exactly(model: Any, source: torch.Tensor, count: int, **settings: Any) -> torch.Tensor:
    return model.generate(source, min_new_tokens=count, max_new_tokens=count, **settings)


def _opened(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        strop.export(model, path=Path(folder, "model"), generate=True)
        return strop.open(Path(folder, "model"))


def llama(name: str) -> Any:
    width, layers, heads, key_heads, inner, vocabulary = LLAMAS[name]
    config = transformers.LlamaConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=inner,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        eos_token_id=None,  # As for the peer, nothing ends a sequence.
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _llama_races(name: str, options: argparse.Namespace) -> Iterator[Race]:
    model, tokens = llama(name), 64
    config = model.config
    weights = sum(p.numel() for p in model.parameters())
    position_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    for width in options.widths:
        strop.compile(strop.restore(model))
        if width != "bf16":
            generate = functools.partial(_exactly, model, count=4)
            calls = [torch.randint(3, 1000, (1, 64))]
            backend = f"strop-{width}"
            report = strop.tune(generate, calls, math.inf, backend, 600, metric="kl")
            assert [part.backend for part in report.parts.values()] == [backend], report
        opened = None
        with llama_cpp.serving(model, width) as peer:
            for sequences, prompt in (BATCHES[each] for each in options.batches):
                ids = torch.arange(sequences * prompt).view(sequences, prompt) + 100
                peers = [functools.partial(peer, sequences, prompt, tokens, x) for x in (0, 1)]
                race = Race(
                    f"`{name}`, {width}, {sequences} x ({prompt:,} + {tokens})",
                    sequences,
                    tokens,
                    weights * BITS[width] / 8 + sequences * (prompt + tokens / 2) * position_bytes,
                    min(peers, key=lambda timer: timer()[1]),
                    _timer(functools.partial(_exactly, model, ids), tokens),
                )
                if options.files and sequences == 1:
                    opened = opened or _opened(model)
                    race.opened = _timer(functools.partial(_exactly, opened, ids), tokens)
                yield race
        assert strop.explain(model).eager_calls == 0


def _decoder_bytes(model: Any, source_length: int) -> float:
    named = model.get_decoder().named_parameters()
    once = (
        "EncDecAttention.k",
        "EncDecAttention.v",
        "encoder_attn.k",
        "encoder_attn.v",
        "positions",
    )
    weights = sum(p.nbytes for name, p in named if not any(part in name for part in once))
    layers = getattr(model.config, "decoder_layers", None) or model.config.num_decoder_layers
    return weights + 2 * layers * source_length * model.config.d_model * 4


def _t5_races(name: str, options: argparse.Namespace) -> Iterator[Race]:
    model, tokens = transformers.AutoModelForSeq2SeqLM.from_pretrained(PUBLISHED[name]), 24
    tokenizer = transformers.AutoTokenizer.from_pretrained(PUBLISHED[name])
    ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
    for beams in (1, 4):
        generate = functools.partial(_exactly, model, ids, num_beams=beams)
        strop.restore(model)
        expected = generate(tokens)
        strop.compile(model)
        peer = ctranslate.translator(PUBLISHED[name], ids, beams)
        assert torch.equal(generate(tokens), expected) and len(peer(tokens)) == tokens
        race = Race(
            f"`{name}`, fp32, {ids.shape[1]} to {tokens}, {'greedy' if beams == 1 else '4 beams'}",
            1,
            tokens,
            _decoder_bytes(model, beams * ids.shape[1]),
            _timer(peer, tokens),
            _timer(generate, tokens),
        )
        if options.files and beams == 1:
            race.opened = _timer(functools.partial(_exactly, _opened(model), ids), tokens)
        yield race


def _whisper_races(name: str, options: argparse.Namespace) -> Iterator[Race]:
    model, tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(PUBLISHED[name]), 48
    config, features = model.generation_config, torch.randn(1, model.config.num_mel_bins, 3000)
    config.language, config.task = "en", "transcribe"
    start = [config.decoder_start_token_id, config.lang_to_id["<|en|>"]]
    start += [config.task_to_id["transcribe"], config.no_timestamps_token_id]
    # The input is noise. Without the end, each side gives all the tokens.
    config.suppress_tokens = [*config.suppress_tokens, config.eos_token_id]
    generate = functools.partial(_exactly, model, features)
    expected = generate(tokens)
    strop.compile(model)
    peer = ctranslate.transcriber(PUBLISHED[name], features, start, config.suppress_tokens)
    assert torch.equal(generate(tokens), expected) and len(peer(tokens)) == tokens
    yield Race(
        f"`{name}`, fp32, 30 s to {tokens}",
        1,
        tokens,
        _decoder_bytes(model, model.config.max_source_positions),
        _timer(peer, tokens),
        _timer(generate, tokens),
        _timer(functools.partial(_exactly, _opened(model), features), tokens)
        if options.files
        else None,
    )


def _row(race: Race, rounds: int, bandwidth: float) -> list[str]:
    timers = [race.peer, race.strop, *filter(None, [race.opened])]
    for timer in timers[1:] * 2:  # Capturing and planning.
        timer()

    def turn(timer: Timer) -> list[float]:
        time.sleep(0.25)  # The last one's threads stop spinning.
        return timer()

    turns = [[turn(timer) for timer in timers] for _ in range(rounds)]

    def median(of: Callable[..., float], who: int) -> float:
        return statistics.median(of(*each[who]) for each in turns)

    def lead(who: int) -> str:
        return f"{statistics.median(each[0][1] / each[who][1] for each in turns):.2f}x"

    steps = [median(lambda first, last: (race.tokens - 1) / (last - first), who) for who in (1, 0)]
    return [
        race.name,
        *(f"{median(lambda _, last: last, who) * 1e3:,.0f}" for who in (0, 1)),
        f"**{lead(1)}**",
        lead(2) if race.opened else "",
        " / ".join(f"{median(lambda first, _: first, who) * 1e3:,.0f}" for who in (1, 0)),
        " / ".join(f"{rate * race.sequences:,.0f}" for rate in steps),
        f"{steps[0] * race.step_bytes / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*LLAMAS, *PUBLISHED]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--widths", nargs="+", choices=BITS, default=list(BITS))
    parser.add_argument("--batches", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-files", dest="files", action="store_false", help="skip exporting")
    sheet = Sheet(parser)
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    bandwidth, rows = limits.of_machine(torch.get_num_threads()).bytes, []
    for name in sheet.options.models:
        races = _llama_races if name in LLAMAS else _t5_races if "t5" in name else _whisper_races
        for race in races(name, sheet.options):
            rows.append(_row(race, sheet.options.rounds, bandwidth))
            print(*rows[-1], sep=" | ", flush=True)
    sheet.add(COLUMNS, rows)


if __name__ == "__main__":
    main()
