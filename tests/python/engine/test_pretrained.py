"""Real models with their published weights, after the one line. These download from the hub."""

import copy
import runpy

import peft
import pytest
import sentence_transformers
import sklearn.datasets
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import strop
import versions
from commands import run
from oracle import assert_no_further, assert_same, check_call, on_engine

SENTENCES = [
    "A strop keeps a razor sharp.",
    "Rain is forecast for the whole of the weekend.",
    "Yes.",
]


def test_distilgpt2_generates_eagers_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompts = [tokenizer(text, return_tensors="pt") for text in SENTENCES]
    options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = [model.generate(**prompt, **options) for prompt in prompts]
    strop.compile(model)
    with on_engine(model, calls=12 * len(prompts)):
        assert_same([model.generate(**prompt, **options) for prompt in prompts], expected)
    report = strop.explain(model)
    assert report.torch_ops == {}
    assert len(report.programs) <= 3 + versions.STEPS_BEFORE_GROWTH


def test_distilgpt2_generates_in_bfloat16():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", dtype=torch.bfloat16
    )
    plain, prompt = copy.deepcopy(model), tokenizer(SENTENCES[1], return_tensors="pt")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    with on_engine(strop.compile(model), calls=8):
        made = model.generate(**prompt, **options, output_logits=True, return_dict_in_generate=True)
    assert strop.explain(model).torch_ops == {}
    # Near ties may go either way, so the logits are compared, along one sequence.
    eager = plain(made.sequences[:, :-1]).logits[:, -8:].float()
    exact = plain.double()(made.sequences[:, :-1]).logits[:, -8:]
    assert_no_further(torch.stack(made.logits, 1), eager, exact)


def test_minilm_encodes_in_bfloat16_and_ships_so(tmp_path):
    model = sentence_transformers.SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2",
        device="cpu",
        model_kwargs={"dtype": torch.bfloat16},
    )
    plain, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    with on_engine(strop.compile(model)):
        assert_no_further(
            *(m.encode(SENTENCES, convert_to_tensor=True) for m in (model, plain, wide))
        )
    assert strop.explain(model).torch_ops == {}
    call = dict(model.tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    strop.export(plain[0].auto_model, (), tmp_path / "model", kwargs=call)
    assert "libtorch" not in run(tmp_path, call)[1]
    assert_no_further(
        load_file(tmp_path / "out")["last_hidden_state"],
        *(m[0].auto_model(**call).last_hidden_state for m in (plain, wide)),
    )


def test_resnet18_gives_eagers_classes():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = torch.stack(
        [prepare(Image.fromarray(p)) for p in sklearn.datasets.load_sample_images().images]
    )
    expected = model(photos).topk(5).indices
    assert torch.equal(
        check_call(strop.compile(model), photos, tolerance=1e-4).topk(5).indices, expected
    )
    assert strop.explain(model).torch_ops == {}


def test_a_sentence_transformer_encodes_on_the_engine():
    model = sentence_transformers.SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
    )
    expected = model.encode(SENTENCES, convert_to_tensor=True)
    strop.compile(model)
    with on_engine(model):
        assert_same(model.encode(SENTENCES, convert_to_tensor=True), expected, tolerance=1e-4)
    strop.compile(model, zero_padding=True)
    assert_same(model.encode(SENTENCES, convert_to_tensor=True), expected, tolerance=1e-4)
    assert "skipped_padding" in strop.explain(model).fusions


def test_a_lora_model_before_and_after_merging():
    base = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = strop.compile(peft.get_peft_model(base, config).eval())
    ids = torch.randint(1000, 2000, (2, 9))
    adapted = check_call(model, input_ids=ids, tolerance=1e-4).last_hidden_state
    with model.disable_adapter():
        assert not torch.allclose(
            check_call(model, input_ids=ids, tolerance=1e-4).last_hidden_state, adapted, atol=1e-2
        )
    model.merge_adapter()
    assert_same(
        check_call(model, input_ids=ids, tolerance=1e-4).last_hidden_state, adapted, tolerance=1e-4
    )
    merged = strop.compile(model.merge_and_unload())
    assert_same(
        check_call(merged, input_ids=ids, tolerance=1e-4).last_hidden_state, adapted, tolerance=1e-4
    )


@pytest.mark.parametrize("example", ["demo", "embed_sentences", "criteo"])
def test_the_examples_run(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [example])
    runpy.run_path(f"examples/{example}.py", run_name="__main__")
    assert "Ops left to torch: none" in capsys.readouterr().out
