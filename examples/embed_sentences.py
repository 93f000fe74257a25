"""Embeds sentences with all-MiniLM-L6-v2, which it downloads. Needs `transformers`."""

import torch
from transformers import AutoModel, AutoTokenizer

import strop
from compare import compare

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I keep a razor sharp?",
    "Draw the blade along a leather strop before each shave.",
    "The train to Lisbon leaves at nine.",
]

batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding=True, return_tensors="pt")
eager = AutoModel.from_pretrained(NAME)
model = strop.compile(AutoModel.from_pretrained(NAME))


@torch.no_grad()
def embed(encoder: torch.nn.Module) -> torch.Tensor:
    hidden = encoder(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
    return torch.nn.functional.normalize(hidden.sum(1))


vectors = embed(model)
print(f"Similarity to {SENTENCES[0]!r}:")
for sentence, score in zip(SENTENCES[1:], vectors[1:] @ vectors[0], strict=True):
    print(f"{score:6.2f}  {sentence}")
print()
compare(model, lambda: embed(model), lambda: embed(eager))
