"""Files from `strop.export(..., generate=True)`, through Python and the command."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import strop
from commands import command
from generators import VOCABULARY, exactly, left_padded, prompt, tiny
from oracle import assert_same


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    torch.manual_seed(0)
    model, path = tiny("gpt2"), tmp_path_factory.mktemp("shipped") / "model"
    model.generation_config.update(repetition_penalty=1.5, max_new_tokens=11)
    strop.export(model, path=path, generate=True)
    return model, strop.open(path), path


def test_settings_are_shipped_and_can_be_changed(shipped):
    model, opened, _ = shipped
    ids = prompt()
    stop = model.generate(ids)[0, 10].item()
    for settings in (
        {},
        {"repetition_penalty": 1.0, "num_beams": 1},
        {"eos_token_id": [stop]},
        {"eos_token_id": stop, "min_new_tokens": 6},
        {"do_sample": True, "top_k": 1},
    ):
        assert_same(opened.generate(ids, **settings), model.generate(ids, **settings))
    batch = left_padded()
    stops = {"eos_token_id": model.generate(**batch)[1, 9].item()}
    assert_same(opened.generate(**batch, **stops), model.generate(**batch, **stops))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.7, "top_k": 0}, {"top_k": 4}, {"top_p": 0.6, "temperature": 1.5}]
)
def test_samples_have_eagers_distribution_and_follow_the_seed(shipped, settings):
    model, opened, _ = shipped
    ids, settings = prompt(2), settings | {"do_sample": True, "max_new_tokens": 1}
    whole = {"output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(ids, **settings, **whole).scores[0][0].softmax(0)
    drawn = opened.generate(ids.expand(4000, -1), seed=5, **settings)[:, -1]
    found = drawn.bincount(minlength=VOCABULARY) / len(drawn)
    assert (
        (found - expected).abs() <= 5 * (expected / len(drawn)).sqrt() + 1e-3 * (expected > 0)
    ).all()

    def sample(seed):
        return opened.generate(ids, seed=seed, **settings | exactly(20)).tolist()

    assert sample(1) == sample(1) != sample(2)
    torch.manual_seed(3)
    first = sample(None)
    torch.manual_seed(3)
    assert sample(None) == first != sample(None)


def test_a_conversation_keeps_its_cache_through_cancels_and_errors(shipped):
    model, opened, _ = shipped
    chat, seen = opened.conversation(), []

    def check_turn(ids, count, **more):
        whole = torch.tensor([chat.ids + ids])
        expected = model.generate(whole, attention_mask=torch.ones_like(whole), **exactly(count))[
            0
        ].tolist()
        assert chat.generate(ids, **exactly(count) | more) == expected[-count:]
        assert chat.ids == expected

    check_turn([5, 6, 7], 4)
    check_turn([8, 9], 3, on_token=lambda x: seen.append(x) or len(seen) < 3, **exactly(20))
    assert seen == chat.ids[-3:]
    before = chat.ids
    with pytest.raises(ValueError, match="would have 72 ids, and the model's length is 64"):
        chat.generate([5] * 60)
    assert chat.ids == before
    with pytest.raises(ValueError, match="generating already"):
        chat.generate(on_token=lambda _: chat.generate())
    check_turn([], 5)
    chat.generate(**exactly(100))
    assert len(chat.ids) == 65


def test_conversations_run_at_once(shipped):
    model, opened, _ = shipped
    prompts = [prompt(n) for n in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: opened.generate(ids, **exactly(30)), prompts))
    assert_same(results, [model.generate(ids, **exactly(30)) for ids in prompts])


def test_an_opened_file_follows_its_weights_and_can_be_exported_again(shipped, tmp_path):
    opened, other, ids = strop.open(shipped[2]), tiny("gpt2"), prompt()
    other.generation_config = shipped[0].generation_config
    opened.generate(ids)
    opened.load_state_dict(other.state_dict())
    strop.export(opened, path=tmp_path / "again", generate=True)
    for each in (opened, strop.open(tmp_path / "again")):
        assert_same(each.generate(ids), other.generate(ids))


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        ([5] * 65, {}, "the prompt has 65 ids, and the model's length is 64"),
        ([5, 97], {}, "the id 97 is out of range for a vocabulary of 97"),
        ([-1], {}, "the id -1 is out of range"),
        ([], {}, "the prompt is empty"),
        ([0.5], {}, "expected one sequence of ids"),
        ("text", {}, "use the model's tokenizer"),
        ([5, 0], {}, "padded on the left"),
        ([5], {"num_beams": 2}, "cannot generate with num_beams"),
        ([5], {"top_p": 2}, "top_p must be from 0 to 1"),
        ([5], {"temperature": 0, "do_sample": True}, "temperature must be positive"),
        ([5], {"max_new_tokens": 1.5}, "max_new_tokens cannot be 1.5"),
        ([5], {"eos_token_id": 100}, "the stop id 100 is out of range"),
    ],
)
def test_bad_calls_name_the_cause(shipped, ids, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shipped[1].generate(ids, **settings)


def test_a_stored_file_still_generates():
    """Never write it again: it stands for the files that users have."""
    opened = strop.open(Path(__file__).parents[2] / "data/generating/mixtral-int4.safetensors")
    expected = [5, 6, 7, 56, 47, 23, 59, 14, 84, 86, 65, 3, 80, 14, 84]
    assert opened.generate([5, 6, 7], max_new_tokens=12).tolist() == [expected]


def test_what_cannot_be_shipped_is_refused(tmp_path):
    model, path = tiny("gpt2"), tmp_path / "model"
    model.generation_config.update(num_beams=4, no_repeat_ngram_size=3)
    with pytest.raises(ValueError, match="num_beams=4, no_repeat_ngram_size=3; set that to None"):
        strop.export(model, path=path, generate=True)
    with pytest.raises(TypeError, match="not a Linear"):
        strop.export(torch.nn.Linear(2, 2), path=path, generate=True)
    config = transformers.MambaConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"only keep keys and values|has no KV cache"):
        strop.export(transformers.MambaForCausalLM(config), path=path, generate=True)
    assert not path.exists()


def test_the_command_streams_ids_without_libtorch(shipped, tmp_path):
    model, opened, path = shipped
    ids = torch.tensor([[5, 6, 7]])
    expected = model.generate(ids)[0, 3:].tolist()
    said, loaded = command("generate", path, "--ids", "[5, 6, 7]")
    assert list(map(int, said.split())) == expected and "libtorch" not in loaded

    save_file({"input_ids": ids}, tmp_path / "in")
    words = ["--temperature", "2", "--top-k", "9", "--seed", "4", "--max-new-tokens", "6"]
    answer = json.loads(command("generate", path, "-i", tmp_path / "in", "--json", *words)[0])
    sampled = opened.generate(ids, temperature=2, top_k=9, seed=4, max_new_tokens=6)
    assert answer["ids"] == sampled[0, 3:].tolist() and answer["first_token_ms"] > 0

    stopped = command("generate", path, "--ids", "5 6 7", "--stop", str(expected[0]), "--json")[0]
    assert json.loads(stopped)["end"] == "stop_id"
    assert "'Hello' is not an id" in command("generate", path, "--ids", "Hello", status=1)[0]
    assert "out of range" in command("generate", path, "--ids", "97", status=1)[0]
    assert "program is valid" in command("verify", path)[0]
    strop.save(model, tmp_path / "weights")
    assert "generate=True" in command("generate", tmp_path / "weights", "--ids", "5", status=3)[0]
