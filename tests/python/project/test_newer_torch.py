"""A torch that Strop does not know gets a warning, and eager's results whatever has moved."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import breadth
import newer_torch
from strop._private import compatibility

ROOT = Path(__file__).parents[3]

on_the_newest = pytest.mark.skipif(
    compatibility.VERSION != compatibility.NEWEST, reason="it pretends to be the next torch"
)


def outcomes(*changes):
    done = subprocess.run(
        [sys.executable, newer_torch.__file__, *changes], capture_output=True, text=True, check=True
    )
    found = {k: v for line in done.stdout.splitlines() for k, v in json.loads(line).items()}
    assert list(found) == list(changes), done.stderr
    assert {k: v["error"] for k, v in found.items() if "error" in v} == {}
    return found


def private_imports():
    files = Path(compatibility.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.parse(file.read_text()).body]
    names = {f"{x.module}.{y.name}" for x in nodes if type(x) is ast.ImportFrom for y in x.names}
    return sorted(name for name in names if name.startswith("torch.") and "._" in name)


@on_the_newest
def test_it_warns_and_falls_back_only_where_something_has_moved():
    unneeded = "import:torch._dynamo.side_effects.SideEffects"
    causes = {
        "import:torch._dynamo.guards.install_guard": "it has no torch._dynamo.guards.install_guard",
        "attribute:torch._dynamo.convert_frame.catch_errors_wrapper": "catch_errors_wrapper",
        "attribute:torch._dynamo.trace_rules.check": "has no attribute 'check'",
        "attribute:torch._C.DispatchKey": "DispatchKey",
        "blind": "a result was wrong after a change to an attribute",
    }
    found = outcomes("none", unneeded, *causes)
    for outcome in found.values():
        assert re.match(
            r"Strop knows torch up to 2\.\d+, and this is 2\.99", outcome["warnings"][0]
        )
    for outcome in (found["none"], found[unneeded]):
        assert (outcome["engine_calls"], len(outcome["warnings"])) == (2, 1)
    for change, cause in causes.items():
        (reason,), (_, warning) = found[change]["reasons"], found[change]["warnings"]
        assert found[change]["engine_calls"] == 0
        assert cause in reason and reason in warning


@on_the_newest
def test_any_private_name_may_go():
    names = private_imports()
    assert len(names) > 50
    changes = [f"import:{name}" for i, name in enumerate(names) if breadth.has_turn(i, 16)]
    for change, outcome in outcomes(*changes).items():
        assert outcome["engine_calls"] or outcome["reasons"], change


def test_the_readme_has_a_row_for_each_known_torch():
    rows = re.findall(r"^\| 2\.(\d+)\.\d+ \|", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert list(map(int, rows)) == list(range(11, compatibility.NEWEST[1] + 1))
    assert f"TORCH ?= 2.{compatibility.NEWEST[1]}\n" in (ROOT / "Makefile").read_text()
