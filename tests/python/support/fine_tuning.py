"""Fine-tunes the real MiniLM with each trainer, to tell long sentences from short ones.

Under torchrun, `fine_tuning.py FOLDER` does so with Strop, and leaves the losses there.
"""

import json
import os
import pydoc_data.topics
import sys
from pathlib import Path

import lightning
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler

import strop

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, STEPS = 4, 4  # Each step has two batches, which the ranks divide.


def model_and_data():
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        NAME, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    texts = " ".join(pydoc_data.topics.topics["types"].split()).split(". ")[: 2 * BATCH * STEPS]
    data = [
        dict(tokenizer(text, truncation=True, max_length=24), labels=int(len(text) > 100))
        for text in texts
    ]
    return model.train(), data, transformers.DataCollatorWithPadding(tokenizer)


def with_transformers(folder, kind, ranks):
    model, data, collate = model_and_data()
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // ranks,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        learning_rate=1e-4,
        max_grad_norm=0.5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = kind(model, arguments, collate, data)
    trainer.train()
    losses = [x["loss"] for x in trainer.state.log_history if "loss" in x]
    return [*losses, trainer.evaluate(data[:16])["eval_loss"]], held_by(model)


class Classifier(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.losses = model, []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, sync_dist=True, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def with_lightning(folder, strategy, ranks):
    model, data, collate = model_and_data()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    order = DistributedSampler(data, 1, 0) if ranks == 1 else None  # That of the ranks.
    classifier = Classifier(model)
    trainer.fit(
        classifier,
        DataLoader(data, BATCH // ranks, sampler=order, collate_fn=collate),
        DataLoader(data[:16], 8, collate_fn=collate),
    )
    return [*classifier.losses, trainer.callback_metrics["loss"].item()], held_by(model)


def held_by(model):
    return sum(p.numel() for p in model.parameters())


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])
    found = {
        "transformers": with_transformers(folder, strop.transformers.Trainer, ranks),
        "lightning": with_lightning(folder, strop.lightning.Strategy(), ranks),
    }
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(found))
