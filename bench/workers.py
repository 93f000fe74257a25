"""What a server's workers get from more callers, and cost in memory: `python -m bench.workers`.

One and two callers take turns, and the ratio is the median over rounds. Private memory is the
anonymous memory of a new process that has loaded distilgpt2 and answered prompts of three lengths.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from bench.harness.runner import memory
from bench.harness.sheet import Sheet
from bench.workloads import Ranker, clicks, prompt

SECONDS = 0.5  # Of a turn.


def command_rate(file: Path, inputs: Path, callers: int) -> float:
    command = [Path(sysconfig.get_path("scripts"), "strop"), "bench", file, "--input", inputs]
    command += ["--json", f"--seconds={SECONDS}", f"--callers={callers}"]
    answer = subprocess.run(command, check=True, capture_output=True).stdout
    return json.loads(answer)["calls_per_second"]


def python_rate(call: Callable[[], object], callers: int) -> float:
    @torch.no_grad()
    def keep_calling(_: int) -> int:
        count = 0
        while time.perf_counter() < start + SECONDS:
            call()
            count += 1
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(keep_calling, range(callers))) / (time.perf_counter() - start)


def caller_row(name: str, rate: Callable[[int], float], rounds: int) -> list[str]:
    turns = [(rate(1), rate(2)) for _ in range(rounds)]
    rates = [f"{statistics.median(each):,.0f}" for each in zip(*turns, strict=True)]
    return [name, *rates, f"**{statistics.median(two / one for one, two in turns):.2f}x**"]


def caller_rows(folder: Path, rounds: int) -> list[list[str]]:
    import strop

    model, (dense, ids) = Ranker().eval(), clicks(1)
    strop.export(model, (dense, ids), folder / "ranker")
    strop.save({"dense": dense, "ids": ids}, folder / "inputs")
    call = partial(strop.compile(model, warmup=[(dense, ids)]), dense, ids)
    rates = {
        "`strop bench`": partial(command_rate, folder / "ranker", folder / "inputs"),
        "Python threads": partial(python_rate, call),
    }
    return [caller_row(name, rate, rounds) for name, rate in rates.items()]


@torch.no_grad()
def private_memory(compiles: bool) -> tuple[int, int]:
    """All of it, and that of Strop's copies of weights. An eager process does not import Strop."""
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    if compiles:
        import strop

        strop.compile(model)
    for length in (32, 48, 20) * 3:
        model(*prompt(1, length))
    if not compiles:
        return memory("RssAnon"), 0
    report = strop.explain(model)
    assert report.eager_calls == 0, report
    return memory("RssAnon"), report.weight_bytes


def memory_row() -> list[str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        (eager, _), (compiled, copies) = new.map(private_memory, (False, True))
    sizes = [f"{size / 2**20:,.0f}" for size in (eager, compiled, copies)]
    return ["distilgpt2", *sizes, f"**{compiled / eager:.2f}x**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    sheet = Sheet(parser)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        columns = ["`ranker-b1`, calls a second", "One caller", "Two callers", "Two over one"]
        sheet.add(columns, caller_rows(Path(folder), sheet.options.rounds))
        columns = ["Private memory (MiB)", "Eager", "Strop", "Of which copies of weights"]
        sheet.add([*columns, "Over eager's"], [memory_row()])


if __name__ == "__main__":
    main()
