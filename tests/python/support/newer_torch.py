"""A script: uses Strop on pretended later versions of torch, each in a child, and reports in JSON.

A change is `import:NAME`, which Strop cannot import, `attribute:NAME`, which it cannot look up,
`blind`, in which Dynamo ignores a changed number, or `none`.
"""

import builtins
import json
import os
import pkgutil
import sys
import tempfile
import traceback
import warnings
from types import ModuleType, SimpleNamespace

import torch
import torch._dynamo
from torch import nn


def _is_strop(names):
    return names.get("__name__", "").startswith("strop.")


def _lose_import(lost):
    original = builtins.__import__

    def without(name, globals=None, locals=None, fromlist=(), level=0):
        if _is_strop(globals or {}) and lost in [f"{name}.{item}" for item in fromlist or ()]:
            raise ImportError(f"cannot import {lost}")
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = without


def _lose_attribute(lost):
    owner, _, attribute = lost.rpartition(".")

    class Without(ModuleType):
        def __getattribute__(self, name):
            if name == attribute and _is_strop(sys._getframe(1).f_globals):
                raise AttributeError(f"module {owner!r} has no attribute {name!r}")
            return super().__getattribute__(name)

    pkgutil.resolve_name(owner).__class__ = Without


def _blind(_):
    from torch._dynamo.guards import GuardBuilder

    GuardBuilder.CONSTANT_MATCH = GuardBuilder.EQUALS_MATCH = lambda *_, **__: None


def _use():
    import strop

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.5)), torch.randn(3, 4)
    state = torch.get_rng_state()
    with torch.inference_mode():
        strop.compile(model)
    assert torch.equal(state, torch.get_rng_state())
    for slope in (0.5, 0.25):
        model[1].negative_slope = slope
        expected = nn.functional.leaky_relu(x @ model[0].weight.T + model[0].bias, slope)
        with torch.no_grad():
            torch.testing.assert_close(model(x), expected)
    with tempfile.TemporaryDirectory() as folder:
        strop.save(model, f"{folder}/model")
        strop.load(model, f"{folder}/model")
    report = strop.explain(model)
    return {"engine_calls": report.engine_calls, "reasons": list(report.eager_reasons)}


def _report(change):
    kind, _, name = change.partition(":")
    torch.__version__ = type(torch.__version__)("2.99.0")
    sys.modules["strop._built_for"] = SimpleNamespace(TORCH="2.99")
    {"import": _lose_import, "attribute": _lose_attribute, "blind": _blind, "none": str}[kind](name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = _use()
        except Exception:
            found = {"error": traceback.format_exc()}
    return found | {"warnings": [str(x.message) for x in caught if "Strop" in str(x.message)]}


if __name__ == "__main__":
    for change in sys.argv[1:]:
        if os.fork() == 0:
            print(json.dumps({change: _report(change)}), flush=True)
            os._exit(0)
        os.wait()
