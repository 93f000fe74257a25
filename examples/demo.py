"""The whole path for a transformer encoder with random weights. It downloads nothing.

It tunes the model, writes the report, exports one file, and runs that without Python. The files
go to the folder that it is given, or else to build/demo.
"""

import copy
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import strop
from compare import compare

TOLERANCE = 0.03
folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")
folder.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(256, 8, 1024, activation="gelu", batch_first=True)
model = nn.Sequential(
    nn.Embedding(10_000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 10)
).eval()
eager = copy.deepcopy(model)
*data, tokens = (torch.randint(10_000, (1, length)) for length in range(24, 42, 2))

print("1. Tune")
report = strop.tune(model, data, TOLERANCE, ["strop", "strop-bf16", "strop-int8"], budget_s=30)
report.write_html(folder / "report.html")
print(f"{report}\nThe same as a page: {folder / 'report.html'}\n")
with torch.no_grad():
    compare(model, lambda: model(tokens), lambda: eager(tokens), TOLERANCE)

print("\n2. Export, and run without Python")
shipped, inputs, outputs = (folder / f"{name}.safetensors" for name in ("model", "in", "out"))
strop.export(model, tokens, shipped)
strop.save({"input": tokens}, inputs)
command = ["run", shipped, "--input", inputs, "--output", outputs]
print("$ strop", *command, flush=True)
subprocess.run([Path(sys.executable).with_name("strop"), *command], check=True)
results = {"output": None}
strop.load(results, outputs)
with torch.no_grad():
    torch.testing.assert_close(results["output"], model(tokens), rtol=1e-3, atol=1e-3)
print("Its result is the tuned model's.")
