"""int4, and the gate for models that generate."""

import copy
import functools

import pytest
import torch
from torch import nn

import strop
from generators import exactly, prompt, tiny
from oracle import assert_same, on_engine


def layers_of(report):
    return {
        key: x for part in report.parts.values() for key, x in part.candidates[-1].layers.items()
    }


def test_calibration_beats_rounding_to_nearest_and_is_saved(tmp_path):
    plain = nn.Sequential(nn.Linear(256, 128))
    loud = 1 + 30 * (torch.arange(256) % 25 == 0)
    data = [torch.randn(16, 256) * loud for _ in range(4)]
    model = copy.deepcopy(plain)
    assert layers_of(strop.tune(model, data, 0.1, "strop-int4")) == {"0.weight": "int4"}
    assert strop.explain(model).weight_bytes < 256 * 128 * 0.7

    groups = plain[0].weight.split(32, 1)
    steps = [(x.amax(1, True) - x.amin(1, True)) / 15 for x in groups]
    lows = [x.amin(1, True) for x in groups]
    rounded = [
        ((x - low) / s).round() * s + low for x, low, s in zip(groups, lows, steps, strict=True)
    ]
    x = torch.randn(16, 256) * loud
    nearest = x @ torch.cat(rounded, 1).T + plain[0].bias
    assert 0 < (model(x) - plain(x)).norm() < 0.6 * (nearest - plain(x)).norm()

    strop.save(model, tmp_path / "tuned")
    strop.load(plain, tmp_path / "tuned")
    strop.export(model, x, tmp_path / "shipped")
    assert_same([plain(x), strop.open(tmp_path / "shipped")(x)], [model(x)] * 2, 0)


def test_the_kl_gate_keeps_sensitive_layers_wider_and_ships(tmp_path):
    plain, prompts = tiny("mixtral"), [prompt() for _ in range(4)]
    model, terms = copy.deepcopy(plain), []
    generate = functools.partial(model.generate, **exactly(12))
    report = strop.tune(generate, prompts, 0.01, "strop-int4", metric="kl")
    layers = layers_of(report)
    assert set(layers.values()) == {"int4", "int8"} and any("experts" in key for key in layers)
    for ids in prompts:
        ids = plain.generate(ids, **exactly(12))[:, :-1]
        p, q = (
            x(ids, use_cache=False, logits_to_keep=12).logits[0].log_softmax(1)
            for x in (plain, model)
        )
        terms.append((p.exp() * (p - q)).sum(1).mean().item())
    assert 0 < report.error <= 0.01 and report.error == pytest.approx(sum(terms) / 4, 0.02)

    strop.export(model, path=tmp_path / "model", generate=True)
    opened = strop.open(tmp_path / "model")
    assert_same(opened.generate(prompts[0], **exactly(12)), generate(prompts[0]))
    for each in (opened, plain):
        each.lm_head.weight.neg_()
    with pytest.warns(UserWarning, match="returns to fp32"):
        assert_same(
            opened.generate(prompts[0], **exactly(12)), plain.generate(prompts[0], **exactly(12))
        )


def test_the_kl_gate_sees_an_encoder():
    model = tiny("t5")
    generate = functools.partial(model.generate, **exactly(3))
    report = strop.tune(generate, [prompt()], backends="strop-int8", metric="kl")
    decoder, both = (report.parts[path].candidates[-1].error for path in ("", "encoder"))
    assert 0 < decoder != both > 0 and set(report.choices.values()) == {"strop-int8"}


def test_tuning_and_loading_leave_the_encoder_compiled(tmp_path):
    model, loaded = tiny("t5"), tiny("t5")
    call = {"input_ids": prompt(), "decoder_input_ids": prompt(2), "use_cache": False}
    strop.tune(model, [call], backends="strop")
    strop.save(model, tmp_path / "tuned")
    strop.load(loaded, tmp_path / "tuned")
    for each in (model, loaded):
        with on_engine(each):
            each.encoder(call["input_ids"])


def test_a_metric_that_does_not_suit_is_refused():
    model, data = nn.Linear(2, 2), [torch.ones(2)]
    with pytest.raises(ValueError, match="a Transformers model that generates"):
        strop.tune(model, data, metric="kl")
    with pytest.raises(ValueError, match="must be 'kl' or a function"):
        strop.tune(model, data, metric="KL divergence")
