"""Speed, error and size of the real all-MiniLM-L6-v2 by precision: `python -m bench.precision`.

The sentences are from the documentation that ships with Python. Tuning sees other ones than are
measured. Contestants take turns in one process; the error is that of the normalised embeddings.
"""

import argparse
import copy
import pydoc_data.topics
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import strop
from bench.harness.sheet import Sheet

NAME = "sentence-transformers/all-MiniLM-L6-v2"
Call = Callable[[Tensor, Tensor], Tensor]


class Embedder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return nn.functional.normalize((hidden * mask.unsqueeze(-1)).sum(1))


def real_sentences() -> list[str]:
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][\w ,’'()-]{15,400}\.(?= )", text)))  # noqa: RUF001
    random.Random(0).shuffle(sentences)
    return sentences


def batches(size: int, count: int) -> list[tuple[Tensor, Tensor]]:
    sentences = real_sentences()
    tokenize = AutoTokenizer.from_pretrained(NAME)
    tokens = [
        tokenize(sentences[i * size :][:size], padding=True, return_tensors="pt")
        for i in range(count)
    ]
    return [(each["input_ids"], each["attention_mask"]) for each in tokens]


def onnx_runtime(model: nn.Module, folder: Path) -> dict[str, tuple[Call, int]]:
    """By its makers' recipe for transformers: fuse, and then quantise dynamically."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    exported = torch.onnx.export(
        model, batches(2, 1)[0], dynamic_shapes=(sizes, sizes), verbose=False
    )
    exported.save(folder / "fp32", external_data=False)
    fused = optimize_model(str(folder / "fp32"), "bert", num_heads=12, hidden_size=384).model
    del fused.graph.value_info[:]
    onnx.save(fused, folder / "fp32")
    floats = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / "fp32", folder / "int8", extra_options=floats)
    quantize_dynamic(
        folder / "fp32", folder / "int8, per channel", per_channel=True, extra_options=floats
    )

    def opened(path: Path) -> tuple[Call, int]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)

        def call(ids: Tensor, mask: Tensor) -> Tensor:
            return torch.from_numpy(
                session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})[0]
            )

        return call, path.stat().st_size

    return {f"ONNX Runtime {path.name}": opened(path) for path in sorted(folder.iterdir())}


def tuned(
    model: nn.Module, data: list[tuple[Tensor, Tensor]], tolerance: float
) -> tuple[str, tuple[Call, int]]:
    """Its size is that of the weights that it reads."""
    model = copy.deepcopy(model)
    part = strop.tune(model, data, tolerance, ["strop", "strop-bf16", "strop-int8"]).parts[""]
    layers = next(each.layers for each in part.candidates if each.outcome == "chosen")
    width = {"int8": 1, "bf16": 2, None: 4}
    size = sum(p.numel() * width[layers.get(name)] for name, p in model.named_parameters())
    return f"Tuned to {tolerance:g}: {part.backend}, {len(layers)} layers", (model, size)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[1e-4, 1e-2, 0.03, 0.1])
    sheet = Sheet(parser)
    options = sheet.options
    model, data = Embedder().eval(), batches(options.batch, 32)
    contestants = {"Eager": (model, sum(p.nbytes for p in model.parameters()))}
    with tempfile.TemporaryDirectory() as folder:
        contestants |= onnx_runtime(copy.deepcopy(model), Path(folder))
    contestants |= dict(tuned(model, data[:16], each) for each in options.tolerances)

    measured = data[16:]
    expected = torch.cat([model(*each) for each in measured])
    times: dict[str, list[float]] = {name: [] for name in contestants}
    errors = {}
    for _ in range(9):
        for name, (call, _) in contestants.items():
            time.sleep(0.2)  # Until the last contestant's threads have stopped spinning.
            call(*measured[0])
            start = time.perf_counter()
            results = [call(*each) for each in measured]
            times[name].append((time.perf_counter() - start) / len(measured))
            errors[name] = ((torch.cat(results) - expected).norm() / expected.norm()).item()
    rows = []
    for name, (_, size) in contestants.items():
        ratio = statistics.median(
            a / b for a, b in zip(times["ONNX Runtime int8"], times[name], strict=True)
        )
        median = statistics.median(times[name])
        rows.append(
            [
                name,
                f"{median * 1e3:.1f}",
                f"{ratio:.2f}x",
                f"{errors[name]:.2g}",
                f"{size / 1e6:.0f}",
            ]
        )
    sheet.add(
        ["Quantized MiniLM", "ms a call", "Against ONNX Runtime int8", "Error", "Weights (MB)"],
        rows,
    )


if __name__ == "__main__":
    main()
