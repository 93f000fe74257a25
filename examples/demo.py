"""Compiles a transformer encoder with random weights. It downloads nothing."""

import copy

import torch
from torch import nn

import strop
from compare import compare

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(256, 8, 1024, activation="gelu", batch_first=True)
model = nn.Sequential(
    nn.Embedding(10_000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 10)
).eval()
eager = copy.deepcopy(model)
tokens = torch.randint(10_000, (1, 32))

strop.compile(model)

with torch.no_grad():
    compare(model, lambda: model(tokens), lambda: eager(tokens))
