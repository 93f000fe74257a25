"""The benchmark's harness, on a tiny model. Nothing here depends on how long a call takes."""

import ctypes
import json
import math
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from bench import publish
from bench.chart import draw
from bench.harness import avx2, limits
from bench.harness.contestants import CONTESTANTS
from bench.harness.job import Call, Contestant, Inputs, Setup, Workload
from bench.harness.race import Result, race
from bench.harness.report import Machine, Table, to_json
from bench.harness.stats import Lead, Summary, Turn, lead, summarize
from bench.harness.values import max_error
from bench.harness.worker import Worker, WorkerError


class Tiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Dropout())

    def forward(self, features: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Any]:
        scores = self.net(torch.add(*features["pair"]))
        return {"scores": scores, "best": (scores.argmax(1), None)}


def tiny_inputs() -> Inputs:
    return ({"pair": (torch.randn(2, 4), torch.randn(2, 4))},)


def wrong(model: Tiny, inputs: Inputs, setup: Setup) -> list[Call]:
    model.net[0].bias.add_(0.01)
    return [partial(model, *inputs)] * setup.callers


def failing(model: nn.Module, inputs: Inputs, setup: Setup) -> list[Call]:
    raise NotImplementedError("no such op\nand a long explanation")


@pytest.fixture(scope="module")
def results() -> dict[str, Result]:
    """One race for all tests, because every worker has to import torch."""
    contestants = [
        CONTESTANTS["eager"],
        CONTESTANTS["inductor"],
        Contestant("wrong", wrong),
        Contestant("failing", failing),
    ]
    workload = Workload(Tiny, tiny_inputs, ("eager", "wrong", "failing"))
    return race(workload, contestants, Setup(threads=1, callers=2), rounds=3, seconds=0.03)


def test_eager_gets_the_same_weights_and_inputs_and_runs_every_round(
    results: dict[str, Result],
) -> None:
    eager = results["eager"]
    assert eager.failure is None
    assert eager.max_error == pytest.approx(0, abs=1e-6)
    assert eager.first_result_s and eager.peak_bytes and eager.summary
    assert len(eager.summary.round_medians_s) == 3
    assert eager.summary.calls >= 3 * 2


def test_workload_restricts_its_contestants(results: dict[str, Result]) -> None:
    assert "inductor" not in results


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("wrong", "wrong values: max error"),
        ("failing", "NotImplementedError: no such op"),
    ],
)
def test_bad_contestant_is_reported_and_not_ranked(
    results: dict[str, Result], name: str, reason: str
) -> None:
    table = Table("tiny", 2, results)
    assert name not in table.ranking()
    assert f"- {name} is not ranked: {reason}" in table.markdown()


def test_dead_worker_is_reported() -> None:
    with closing(Worker(threads=1)) as worker:
        worker._process.kill()
        with pytest.raises(WorkerError, match="the process died: Killed"):
            worker.call("peak_bytes")


def test_strop_fails_if_no_call_ran_on_the_engine(monkeypatch: pytest.MonkeyPatch) -> None:
    report = SimpleNamespace(engine_calls=0, eager_calls=4)
    monkeypatch.setitem(sys.modules, "strop", SimpleNamespace(explain=lambda model: report))
    verify = CONTESTANTS["strop"].verify
    assert verify
    with pytest.raises(RuntimeError, match="no call ran on the engine"):
        verify(Tiny())
    report.engine_calls = 1
    verify(Tiny())


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, -4.0], [2.0, -4.0], 0.25),
        ([0.5], [0.0], 0.5),
        ([-math.inf, math.nan, 1.0], [-math.inf, math.nan, 1.0], 0.0),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([[1.0]], [1.0], math.inf),
        ([10**6 + 1], [10**6], math.inf),
    ],
)
def test_max_error(actual: list[Any], expected: list[Any], error: float) -> None:
    assert max_error([np.array(actual)], [np.array(expected)]) == error


def test_summary_weighs_rounds_equally() -> None:
    summary = summarize([Turn([1.0] * 99, 30.0), Turn([2.0], 20.0), Turn([5.0], 1.0)])
    assert (summary.median_s, summary.calls_per_s, summary.calls) == (2.0, 20.0, 101)
    assert summary.spread == (3.5 - 1.5) / 2
    assert summary.p99_s == pytest.approx(2.0)


def rounds(*latencies: float, callers: int = 1) -> Summary:
    return summarize([Turn([latency], callers / latency) for latency in latencies])


def test_lead_is_the_median_of_round_ratios_against_the_fastest_peer() -> None:
    summaries = {"us": rounds(1, 2, 4), "quick": rounds(4, 2, 16), "wide": rounds(8, 16, 32)}
    assert lead("us", summaries, by_throughput=False) == Lead("quick", 4.0, 1.0, 4.0)
    summaries["wide"] = rounds(8, 16, 32, callers=16)
    assert lead("us", summaries, by_throughput=True) == Lead("wide", 0.5, 0.5, 0.5)


def test_lead_needs_both_sides() -> None:
    assert lead("us", {"us": rounds(1)}, by_throughput=False) is None
    assert lead("us", {"peer": rounds(1)}, by_throughput=False) is None


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "autocast"])
def test_a_workload_is_built_wholly_on_its_device(dtype: str) -> None:
    model, (features,) = Workload(Tiny, tiny_inputs, dtype=dtype).build(device="meta")
    assert all(x.is_meta for x in (*model.parameters(), *features["pair"]))


def test_the_heading_names_the_gpu_and_a_lack_of_cores() -> None:
    heading = Machine("A processor", 16, {}, gpu="A card", cores=2).markdown()
    assert heading.startswith("A card, with A processor; threads: 16, on only 2 cores;")
    assert "cores" not in Machine("A processor", 2, {}, cores=2).markdown()


def test_work_is_counted() -> None:
    assert limits.of_workload(Workload(Tiny, tiny_inputs)) == limits.Amounts(2 * 2 * 4 * 3, 15 * 4)


def test_reports_give_the_lead_of_strop() -> None:
    results = {
        "eager": Result(rounds(2, 4), 0.1, 2**20, 0.0),
        "strop": Result(rounds(1, 2), 0.1, 2**20, 0.0),
        "strop-open": Result(rounds(0.5, 1), 0.1, 2**20, 0.0),
        "broken": Result(max_error=math.inf, failure="wrong values"),
    }
    table = Table("tiny", None, results, limits.Amounts(0.75, 0.15))
    assert "at 50% of the FMA peak, and reads weights at 10%" in table.markdown()
    assert list(table.ranking()) == ["strop-open", "strop", "eager"]
    assert "strop runs at 2.00x the speed of eager" in table.markdown()
    assert "strop-open runs at 4.00x the speed of eager" in table.markdown()
    run = json.loads(to_json(Machine.describe(threads=1), [table]))
    assert "2.00x eager" in draw({"Any": [run]})
    (saved,) = run["races"]
    assert saved["strop_lead"]["ratio"] == 2.0
    assert saved["results"]["broken"]["max_error"] is None


def test_published_results_show_shares_holds_types_and_losses(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    results = {
        "eager": Result(rounds(1), 0.1, 2**20, 0.0),
        "strop": Result(rounds(2), 0.1, 2**20, 0.0),
        "onnxruntime": Result(failure=str(avx2.NotHeldError("it has no such setting"))),
    }
    (folder := tmp_path / "bench/results/any").mkdir(parents=True)
    (folder / "processor.txt").write_text("Any, with AVX-512\nA processor.")
    for dtype, is_held, shares in (("fp32", True, (1.5, 0.2)), ("bf16", False, (0.2, 1.0))):
        table = Table("tiny", None, results, limits.Amounts(*shares))
        machine = Machine.describe(1, dtype, avx2=is_held)
        (folder / f"{dtype}.json").write_text(to_json(machine, [table]))
    leads = [{"workload": "tiny", "dtype": "int8", "peer": "openvino", "ratio": 1.25}]
    sheet = {"machine": {"threads": 1, "versions": {"nncf": "3"}}, "tables": [], "leads": leads}
    (folder / "static_int8.json").write_text(json.dumps(sheet))
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text(publish.START + publish.END)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    page, chart = publish.published().values()
    for text in ("| fp32, held to AVX2 |", "| bf16 |", "| not held |", "nncf 3"):
        assert text in page
    assert "| 75% of FMA |" in page and "| 50% of bandwidth |" in page
    for text in ("Any, held to AVX2", "fp32", "bf16", "int8", "0.50x eager", "1.25x openvino"):
        assert f">{text}<" in chart


@pytest.mark.skipif("avx512f" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
def test_a_call_that_uses_avx512_is_not_held(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    source = 'extern "C" void wide() { asm("vpxord %zmm31, %zmm31, %zmm31"); }'
    command = ["c++", "-shared", "-x", "c++", "-", "-o", tmp_path / "wide.so"]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    with pytest.raises(avx2.NotHeldError, match="registers of AVX-512"):
        avx2.require_held(ctypes.CDLL(str(tmp_path / "wide.so")).wide)
