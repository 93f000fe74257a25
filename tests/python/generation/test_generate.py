"""`generate()` on a compiled model."""

import copy
import gc

import psutil
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # It defines an op.

import strop
import versions
from generators import CACHE, FAMILIES, exactly, left_padded, prompt, source_for, tiny
from oracle import Function, assert_same, check, check_call, tensors_in

WHOLE = {"return_dict_in_generate": True, "output_scores": True}


def address(x):
    return torch._C._data_address(x)  # `data_ptr` would count as a write.


def assert_all_native(model):
    report = strop.explain(model)
    assert report.engine_calls and not report.eager_calls and not report.torch_ops, report
    return report


def check_generate(model, plain, *args, **settings):
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(each.generate(*args, **settings, **WHOLE))
    assert_same(*([x.sequences, x.scores] for x in results), tolerance=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_eagers_tokens_compiled_and_from_a_file(family, tmp_path):
    plain, source = tiny(family), source_for(family)
    model = strop.compile(copy.deepcopy(plain))
    expected = plain.generate(source, **exactly(40))
    assert len(set(expected[0, -40:].tolist())) > 2
    check_generate(model, plain, source, **exactly(40))
    report = assert_all_native(model)
    assert report.fusions["kv_cache"] and report.plans == len(report.programs)
    with torch.profiler.profile() as profile:
        model.generate(source, max_new_tokens=2)
    assert not {"aten::linear", "aten::addmm", "aten::mm"} & {x.name for x in profile.events()}

    assert strop.export(model, path=tmp_path / "model", generate=True).fusions["kv_cache"]
    opened = strop.open(tmp_path / "model")
    assert_same(opened.generate(source, **exactly(40)), expected)
    for other in [source_for(family)] if family == "whisper" else [prompt(1), prompt(20)]:
        assert_same(
            opened.generate(other, max_new_tokens=9), plain.generate(other, max_new_tokens=9)
        )
    assert list(opened.state_dict()) == list(plain.state_dict())


def test_every_way_to_generate_keeps_working():
    plain, ids = tiny("llama"), prompt(4).repeat(1, 3)
    model, assistant = strop.compile(copy.deepcopy(plain)), copy.deepcopy(plain)
    assistant.lm_head.weight.add_(0.1 * torch.randn_like(assistant.lm_head.weight))

    def no_odd_ids(_, scores):
        return scores.masked_fill(torch.arange(scores.shape[1]) % 2 == 1, -torch.inf)

    for settings in (
        {"do_sample": True, "top_p": 0.9, "temperature": 1.3, "repetition_penalty": 1.2},
        {"suppress_tokens": list(range(10, 60)), "begin_suppress_tokens": list(range(60, 90))},
        {"min_length": 20, "eos_token_id": list(range(40, 97))},
        {"min_new_tokens": 3, "eos_token_id": list(range(20, 97))},
        {"logits_processor": [no_odd_ids], "stopping_criteria": [lambda x, _: x[:, -1] > 80]},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 5},
        {"assistant_model": assistant},
    ):
        check_generate(model, plain, ids, max_new_tokens=12, **settings)
    check_generate(model, plain, **left_padded(), **exactly(70))

    class Streamer(transformers.generation.BaseStreamer):
        def put(self, value):
            streamed.extend(value.flatten().tolist())

        def end(self):
            pass

    streamed = []
    model.generate(ids, streamer=Streamer(), max_new_tokens=5)
    assert streamed == plain.generate(ids, max_new_tokens=5)[0].tolist()
    assert_all_native(model)


def test_a_long_generation_makes_no_plans_and_grows_only_by_its_cache():
    plain, ids = tiny("llama"), prompt()
    model = strop.compile(copy.deepcopy(plain))
    for _ in range(2):
        model.generate(ids, **exactly(40))
    gc.collect()
    plans, memory = strop.explain(model).plans, psutil.Process().memory_info().rss
    result = model.generate(ids, **exactly(4000), return_dict_in_generate=True)
    cache = sum(x.nbytes for x in tensors_in(result[CACHE]))
    assert psutil.Process().memory_info().rss - memory < 2 * cache + 2**21
    assert assert_all_native(model).plans == plans == 2 + versions.STEPS_BEFORE_GROWTH
    logits = plain(result.sequences[:, :-1]).logits[0, -4000:]
    logits[:, plain.config.eos_token_id] = -torch.inf
    chosen = logits.gather(1, result.sequences[0, -4000:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 1e-4


def step(q, new, past, mask=None):
    cache = torch.cat([past, new], 2)
    return F.scaled_dot_product_attention(q, cache, cache, mask, enable_gqa=True), cache


def token():
    return torch.randn(2, 4, 1, 8), torch.randn(2, 2, 1, 8)


def assert_like_eagers(cache, expected):
    tensors = tensors_in(cache)
    assert_same(tensors, tensors_in(expected), tolerance=1e-4)
    assert [x.stride() for x in tensors] == [x.stride() for x in tensors_in(expected)]
    keys = cache.layers[0].keys
    assert keys.view(-1).equal(
        safetensors.torch.load(safetensors.torch.save({"k": keys}))["k"].view(-1)
    )


def test_a_cache_that_users_see_has_eagers_strides():
    plain, ids = tiny("llama"), prompt()
    model = strop.compile(copy.deepcopy(plain))
    given, expected = transformers.DynamicCache(), transformers.DynamicCache()
    addresses = []

    def note_address(_, scores):
        addresses.append(address(given.layers[0].keys))
        return scores

    model.generate(ids, **exactly(6), **{CACHE: given}, logits_processor=[note_address])
    plain.generate(ids, **exactly(6), **{CACHE: expected})
    assert len(set(addresses[versions.STEPS_BEFORE_GROWTH :])) == 1
    assert_like_eagers(given, expected)
    for _ in range(2):
        assert_like_eagers(
            model(ids[:, :1], **{CACHE: given})[CACHE],
            plain(ids[:, :1], **{CACHE: expected})[CACHE],
        )
    assert_like_eagers(*(x.generate(ids, **exactly(3), **WHOLE)[CACHE] for x in (model, plain)))
    assert_all_native(model)


def test_a_file_gives_a_cache_with_eagers_strides(tmp_path):
    model, inputs = Function(step), (*token(), torch.randn(2, 2, 3, 8))
    assert strop.export(model, inputs, tmp_path / "model").fusions["kv_cache"]
    assert strop.open(tmp_path / "model")(*inputs)[1].stride() == model(*inputs)[1].stride()


def test_a_cache_grows_in_place_and_nobody_can_tell(monkeypatch):
    monkeypatch.setattr("strop._compiler.generating.is_generates_own", lambda *_: True)
    model = strop.compile(Function(step))
    model._compiled_call_impl._generates = True
    caches = [torch.randn(2, 2, 3, 8)]
    for _ in range(5):
        caches.append(check_call(model, *token(), caches[-1])[1])
    assert len({address(x) for x in caches[1:]}) == 1
    old, longer, longest = caches[-3:]
    kept = [x.clone() for x in caches]

    branch = check_call(model, *token(), old)[1]
    cropped = check_call(model, *token(), longest[:, :, :-2])[1]
    assert len({address(x) for x in (branch, cropped, longest)}) == 3
    assert_same(caches, kept, 0)

    longer.zero_()
    kept[-2].zero_()
    longest[:, :, 0] = kept[-1][:, :, 0] = 7
    old.numpy()[:] = kept[-3][:] = 3
    assert_same(caches, kept, 0)
    for cache in (old, longer, longest, copy.deepcopy(longest), longest[[1, 0]]):
        after = check_call(model, *token(), cache)[1]
        before = after.clone()
        cache.neg_()
        assert_same(after, before, 0)


def test_masks_and_keys_of_any_length_and_layout_need_one_plan():
    def attend(q, new, past, visible, memory):
        bias = (
            torch.arange(past.shape[2] + 1).float().sqrt().neg().masked_fill(~visible, -torch.inf)
        )
        mixed, cache = step(q, new, past, bias[None] - bias.amax())
        keys = memory.permute(0, 1, 3, 2)
        return F.scaled_dot_product_attention(mixed, keys.tanh(), keys), cache[:, :, -50:]

    model = strop.compile(Function(attend))
    for length in (60, 61, 63, 64, 200, 5000):
        inputs = torch.randn(2, 2, length, 8), torch.rand(length + 1) > 0.3
        _, window = check_call(model, *token(), *inputs, torch.randn(2, 4, 8, length // 2))
        assert window.stride() == (16 * (length + 1), 8 * (length + 1), 8, 1)
    report = assert_all_native(model)
    assert report.plans == len(report.programs) == 2
    with pytest.raises(RuntimeError, match="must match"):
        model(*token(), torch.randn(2, 2, 70, 8), torch.rand(75) > 0.3, torch.randn(2, 4, 8, 9))


def test_what_is_not_a_cache_keeps_eagers_strides():
    x = torch.randn(2, 2, 3, 8)
    model = Function(lambda a, b: torch.cat([a, b], 2))
    assert "kv_cache" not in check(model, x, x + 1).fusions
    assert model(x, x + 1).is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_chosen_experts_are_read(dtype):
    def mix(x, weights, ends):
        return (
            torch.ops.transformers.grouped_mm_fallback(x, weights, ends)
            if dtype == torch.float32
            else F.grouped_mm(x, weights, offs=ends)
        )

    weights = torch.randn(4, 24, 16, dtype=dtype).mT
    weights[1] = torch.nan
    ends = torch.tensor([2, 2, 11, 12], dtype=torch.int32)
    report = check(
        mix, torch.randn(12, 16, dtype=dtype), weights, ends, tolerance=torch.finfo(dtype).eps * 4
    )
    assert "grouped_linear" in report.programs[0]


def test_ties_are_sorted_as_in_eager():
    check(
        lambda x: (x.sort(), x.sort(descending=True), x.sort(stable=True)), torch.randint(4, (300,))
    )
