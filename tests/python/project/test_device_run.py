"""The driver of `make test-gpu`, with steps that take no time."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch

import devices
import strop
from oracle import check_call
from scripts.device_run import ROOT, Failure, packages, results
from scripts.device_run.running import Session, Skipped, Step


class Plan:
    """Each step runs a shell's command, which the test may change."""

    def __init__(self, folder, **commands):
        self.folder, self.commands, self.ran = folder, commands, []

    def run(self, *names, stamp="first", seconds=60):
        def action(attempt):
            self.ran.append(attempt.log.stem)
            attempt.run("sh", "-c", self.commands[attempt.log.stem])
            return "done"

        self.ran.clear()
        steps = [Step(x, action, "build" if x.startswith("test") else None) for x in self.commands]
        return Session(steps, self.folder, stamp, "Here.", os.environ, seconds).run(names)

    def summary(self):
        return (self.folder / "summary.md").read_text()


def test_a_failure_stops_only_what_needs_it_and_a_later_run_resumes(tmp_path):
    plan = Plan(tmp_path, build="echo why; exit 3", test="true", other="true")
    assert (plan.run(), plan.ran) == (False, ["build", "other"])
    assert "| test | blocked |" in plan.summary() and "status 3" in plan.summary()
    assert (tmp_path / "build.log").read_text().endswith("\nwhy\n")
    plan.commands["build"] = "true"
    assert (plan.run(), plan.ran) == (True, ["build", "test"])
    assert (plan.run(), plan.ran) == (True, [])
    assert (plan.run("test"), plan.ran) == (True, ["test"])
    assert (plan.run("test", stamp="edited"), plan.ran) == (True, ["build", "test"])
    assert "| other | not run |" in plan.summary()


def test_a_step_is_ended_at_its_limit_and_tried_again_last(tmp_path):
    plan = Plan(tmp_path, slow="sleep 600", other="true")
    assert not plan.run("slow", seconds=0.1)
    assert "it ran out of time" in plan.summary()
    plan.commands["slow"] = "true"
    assert (plan.run(), plan.ran) == (True, ["other", "slow"])


PASSED = '<testcase classname="a.test_x" name="test_good"/>'
SKIPPED = '<testcase classname="a.test_x" name="test_two"><skipped message="2 GPUs"/></testcase>'
FAILED = '<testcase classname="a.test_x" name="test_bad"><error message="wrong"/></testcase>'


def test_tests_that_did_not_pass_are_named(tmp_path):
    def judge(cases, status):
        (tmp_path / "junit").write_text(f"<testsuite>{cases}</testsuite>")
        notes = []
        return results.of_tests(tmp_path / "junit", status, notes), notes

    assert judge(PASSED + SKIPPED, 0) == (
        "1 passed, 1 skipped",
        ["- skipped, 2 GPUs: `test_x::test_two`"],
    )
    with pytest.raises(Skipped):
        judge(SKIPPED, 0)
    for cases, status in ((PASSED + FAILED, 1), (PASSED, 2), ("", 5)):
        with pytest.raises(Failure):
            judge(cases, status)


def test_a_benchmark_fails_only_for_a_required_contestant(tmp_path):
    found = {"strop": {"failure": None}, "peer": {"failure": "wrong values"}}
    (file := tmp_path / "a").write_text(
        json.dumps({"races": [{"workload": "w", "results": found}]})
    )
    assert results.of_benchmark(file, ["strop"]) == "w; not ranked: peer"
    with pytest.raises(Failure, match="peer on w: wrong values"):
        results.of_benchmark(file, ["strop", "peer"])


def test_only_what_the_machine_lacks_is_unpacked(tmp_path):
    def wheel(name, *needs, tags="py3-none-any"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-{tags}.whl", "w") as archive:
            archive.writestr(
                f"{name}-1.dist-info/METADATA", "".join(f"Requires-Dist: {x}\n" for x in needs)
            )

    def unpack(*wanted):
        return packages.unpack(tmp_path, tmp_path / "site", wanted)

    with pytest.raises(Failure, match="make carry"):
        unpack("pytest")
    wheel("pytest", "spare")
    wheel("absent", "Its-Need>=1", "pytest", "spare; extra == 'more'")
    wheel("its_need")
    wheel("spare", tags="cp27-cp27m-any")
    assert unpack("absent") == [f"pytest {pytest.__version__}"]
    assert sorted(os.listdir(tmp_path / "site")) == ["absent-1.dist-info", "its_need-1.dist-info"]
    with pytest.raises(Failure, match="for another Python"):
        unpack("spare")


def test_too_much_to_carry_is_refused(tmp_path):
    (large := tmp_path / "large").write_bytes(bytes(1 << 19))
    assert packages.check_size([], [large], 1 << 20)
    with pytest.raises(Failure, match=r"too much.*large"):
        packages.check_size([large], [large], 1 << 20)


def test_a_test_that_leaves_the_gpu_alone_fails(monkeypatch):
    monkeypatch.setattr(devices, "name", "cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with pytest.raises(AssertionError, match="nothing on the GPU"), devices.in_use():
        torch.ones(1)
    with pytest.raises(AssertionError, match="nothing on the GPU"), devices.in_use():
        devices.note_use_by_ranks()
        check_call(strop.compile(torch.nn.Linear(2, 2)), torch.ones(2))
    with devices.in_use():
        devices.note_use_by_ranks()


def test_with_no_gpu_it_fails_before_any_step():
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/test-gpu"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "finds no GPU" in done.stderr
