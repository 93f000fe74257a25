"""`strop.transformers.Trainer` on several ranks, against Transformers' own in one process."""

import functools
import os

import peft
import pytest
import torch
import transformers as hf
from torch import distributed as dist
from transformers import BertForSequenceClassification, LlamaForCausalLM, T5ForConditionalGeneration

import strop
from ranks import on_ranks, seeded
from strop.transformers import Trainer

pytestmark = [pytest.mark.usefixtures("with_gradients"), pytest.mark.filterwarnings("ignore")]

SIZES = {
    "vocab_size": 31,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
IDS = torch.randint(3, 31, (30, 7), generator=torch.Generator().manual_seed(0))
CLASSES = [{"input_ids": x, "labels": x[0] % 2} for x in IDS]
# Each has its own number of tokens that count.
TEXTS = [{"input_ids": x, "labels": x.where(torch.arange(7) >= x[0] % 5, -100)} for x in IDS]
close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


def bert():
    config = hf.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return BertForSequenceClassification(config)


def llama():
    return LlamaForCausalLM(hf.LlamaConfig(**SIZES, tie_word_embeddings=True))


def lora():
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS")
    return peft.get_peft_model(bert(), config)


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def trainer_in(folder, model, *, kind=None, given=None, **options):
    """Sharded, with each layer as a unit, if there are ranks. A batch is 6 on all together."""
    given = dict(given or {})
    if dist.is_initialized():
        rank, count = str(dist.get_rank()), str(size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        kind, given = kind or Trainer, {"units": hf.GradientCheckpointingLayer} | given
    usual = {
        "per_device_train_batch_size": 6 // size(),
        "per_device_eval_batch_size": 6 // size(),
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-3,  # So that the scale of the gradients matters.
        "max_grad_norm": 0.2,
        "warmup_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
    }
    generates = "predict_with_generate" in options
    arguments = (hf.Seq2SeqTrainingArguments if generates else hf.TrainingArguments)(
        folder / str(size()), **usual | options
    )
    data = TEXTS if isinstance(model, LlamaForCausalLM) else CLASSES
    return (kind or hf.Trainer)(model, arguments, None, data, data[:12], **given)


def train(trainer, path=None):
    trainer.train(path)
    kept = ("loss", "grad_norm", "learning_rate", "eval_loss", "total_flos")
    return {
        "log": [{k: x[k] for k in kept if k in x} for x in trainer.state.log_history],
        "weights": {key: x.clone() for key, x in trainer.model.state_dict().items()},
        "count": trainer.get_num_trainable_parameters(),
    }


def is_sharded(model):
    return all(p.shape[0] == 1 for p in model.parameters() if p.ndim == 2)


def recomputing(reentrant):
    return {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }


RUNS = {
    "accumulated": (bert, {"gradient_accumulation_steps": 2, "lr_scheduler_type": "cosine"}),
    "by tokens": (llama, {"gradient_accumulation_steps": 2, "max_grad_norm": 0}),
    "checkpointed": (llama, recomputing(False)),
    "reentrant": (llama, recomputing(True)),
    "lora": (lora, {"label_smoothing_factor": 0.1, "eval_on_start": True}),
    "adagrad": (bert, {}),
    "bf16": (bert, {"bf16": True}),
}


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_train_as_one_process(name, tmp_path):
    make, options = RUNS[name]

    def run(_=None):
        model = seeded(make)
        own = torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.1)
        given = {"optimizers": (own, None)} if name == "adagrad" else {}
        found = train(trainer_in(tmp_path, model, given=given, num_train_epochs=1, **options))
        assert is_sharded(model) == (size() > 1)
        return found

    expected = run()
    for found in on_ranks(2, run):
        close(found, expected, **{"atol": 0.01, "rtol": 0.02} if name == "bf16" else {})


def test_a_mesh_has_the_same_slices_in_each_row(tmp_path):
    def run(rows):
        given = {"device_mesh": (2, 2), "keep_gathered": True} if rows == 1 else {}
        sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
        trainer = trainer_in(tmp_path, seeded(bert), given=given, max_steps=3, **sizes)
        return train(trainer), sum(p.numel() for p in trainer.model.parameters())

    (expected, whole), found = run(4), on_ranks(4, lambda _: run(1))
    close([x for x, _ in found], [expected] * 4)
    assert found[0][1] + found[1][1] == found[2][1] + found[3][1] == whole


def test_trying_the_loss_leaves_no_trace(tmp_path):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(7)

        def forward(self, input_ids, labels, **ignored):
            x = torch.nn.functional.dropout(self.norm(input_ids.add_(1).float()))
            return {"loss": (x[:, 0] - labels).square().mean()}

    def run(averages):
        options = {"average_tokens_across_devices": averages, "given": {"units": None}}
        return train(trainer_in(tmp_path, Noisy(), **options))

    for tried, untried in on_ranks(2, lambda _: (run(True), run(False))):
        close(tried, untried, atol=0, rtol=0)


def test_a_compiled_model_trains_on_the_engine(tmp_path):
    def run(_):
        model = strop.compile(seeded(bert))
        found = train(trainer_in(tmp_path, model, eval_strategy="no"))
        assert strop.explain(model).engine_calls >= 10
        return found

    expected = train(trainer_in(tmp_path, seeded(bert), eval_strategy="no"))
    close(on_ranks(2, run)[0], expected, atol=1e-4, rtol=1e-4)


def test_one_process_trains_as_without_strop(tmp_path):
    found, expected = (
        train(trainer_in(tmp_path, seeded(bert), kind=kind, save_strategy="epoch"))
        for kind in (Trainer, hf.Trainer)
    )
    close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("make", [llama, lora])
def test_checkpoints_pass_between_any_numbers_of_ranks(make, tmp_path):
    def run(folder, path=None, on_meta=False):
        model = seeded(make)
        if on_meta:
            model.model.layers.to("meta")
        trainer = trainer_in(tmp_path / folder, model, save_strategy="steps", save_steps=2)
        return train(trainer, path and str(tmp_path / path))

    expected = run("plain")
    on_ranks(2, lambda _: run("a", "plain/1/checkpoint-2"))
    found = on_ranks(3, lambda _: run("b", "a/2/checkpoint-4", make is llama))[2]
    close(found, expected)
    close(run("c", "b/3/checkpoint-8"), expected)
    last, plain = tmp_path / "b/3/checkpoint-10", tmp_path / "plain/1/checkpoint-10"
    close(*(torch.load(x / "optimizer.pt")["state"] for x in (last, plain)))
    if make is lora:
        saved = peft.PeftModel.from_pretrained(seeded(bert), last)
    else:
        saved = LlamaForCausalLM.from_pretrained(last)
    close(dict(saved.state_dict()), found["weights"], atol=0, rtol=0)


@pytest.mark.parametrize("make", [bert, lora])
def test_early_stopping_rotation_and_the_best_model(make, tmp_path):
    def run(_=None):
        scores = iter([1, 3, 2, 1])
        given = {
            "callbacks": [hf.EarlyStoppingCallback(2)],
            "compute_metrics": lambda _: {"score": next(scores)},
        }
        trainer = trainer_in(
            tmp_path,
            seeded(make),
            given=given,
            num_train_epochs=9,
            save_strategy="epoch",
            save_total_limit=2,
            load_best_model_at_end=True,
            metric_for_best_model="score",
        )
        found = train(trainer)
        trainer.save_model(tmp_path / f"final-{size()}")
        return found

    expected = run()
    for found in on_ranks(2, run):
        close(found, expected)
    assert sorted(os.listdir(tmp_path / "2")) == ["checkpoint-10", "checkpoint-20"]
    (final,) = (tmp_path / "final-2").glob("*.safetensors")
    assert final.read_bytes() == (tmp_path / "2/checkpoint-10" / final.name).read_bytes()


def test_predictions_come_in_order_whatever_the_last_batch(tmp_path):
    def run(_=None):
        trainer = trainer_in(tmp_path, seeded(bert))
        found = [trainer.predict(CLASSES[:count]).predictions for count in (1, 7, 11)]
        assert is_sharded(trainer.model) == (size() > 1)
        return found, train(trainer), train(trainer_in(tmp_path, trainer.model))

    close(on_ranks(2, run)[1], run())


def test_it_mixes_with_seq2seq_trainer(tmp_path):
    class Both(Trainer, hf.Seq2SeqTrainer):
        pass

    def run(_=None):
        sizes = {"vocab_size": 31, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
        config = hf.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
        model = seeded(lambda: T5ForConditionalGeneration(config))
        kind = Both if size() > 1 else hf.Seq2SeqTrainer
        trainer = trainer_in(tmp_path, model, kind=kind, predict_with_generate=True)
        length = 3 + 2 * (dist.get_rank() if size() > 1 else 0)  # The ranks end at other steps.
        found = trainer.predict(TEXTS[:7], min_length=length, max_length=length).predictions
        assert is_sharded(model) == (size() > 1)
        beams = trainer.predict(TEXTS[:6], max_length=3, num_beams=2, num_return_sequences=2)
        return found[:, :3], beams.predictions

    close(on_ranks(2, run)[0], run())


@pytest.mark.skipif(torch.accelerator.is_available(), reason="Transformers would join the ranks")
def test_ranks_that_transformers_has_not_joined_are_refused(tmp_path, monkeypatch):
    arguments = hf.TrainingArguments(tmp_path, report_to="none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="use_cpu=True"):
        Trainer(bert(), arguments)


def test_what_cannot_work_is_refused(tmp_path):
    def run(_):
        partly = bert()
        strop.shard(partly.bert)
        for model, options, text in [
            (bert(), {"bf16_full_eval": True}, "cast it beforehand"),
            (bert(), {"optim": "lomo"}, "steps during backward"),
            (bert(), {"optim": "adafactor"}, "Adafactor needs whole parameters"),
            (bert(), {"given": {"units": torch.nn.Conv2d}}, "no such Conv2d"),
            (torch.nn.parallel.DistributedDataParallel(bert()), {}, "shards the model itself"),
            (partly, {}, "'classifier.weight' is not"),
        ]:
            with pytest.raises((ValueError, TypeError), match=text):
                trainer_in(tmp_path, model, **options).train()

    on_ranks(2, run)
