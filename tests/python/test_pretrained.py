"""Real models with their published weights, after the one line. These download from the hub."""

import runpy

import peft
import pytest
import sentence_transformers
import sklearn.datasets
import timm
import torch
import transformers
from PIL import Image

import strop
from oracle import assert_same, check_call, on_engine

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
    assert len(report.programs) <= 3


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


@pytest.mark.thorough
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


@pytest.mark.parametrize(
    "example", ["demo", pytest.param("embed_sentences", marks=pytest.mark.thorough), "criteo"]
)
def test_the_examples_run(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [example])
    runpy.run_path(f"examples/{example}.py", run_name="__main__")
    assert "Ops left to torch: none" in capsys.readouterr().out
