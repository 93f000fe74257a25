"""Strop's int8 against OpenVINO's, quantized statically by NNCF: `python -m bench.static_int8`.

The models are the published ResNet-50 and all-MiniLM-L6-v2. Both sides are calibrated on the same
inputs, and timed and judged on others. Contestants take turns in one process. A ratio is the median
over the rounds, against the faster of OpenVINO's two settings, and Strop's tolerance is the error
of the better one's worst calibration input. It needs the dependency group `peers`.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageClassification, AutoTokenizer

import strop
from bench.harness.sheet import Sheet
from bench.harness.timing import wait_until_idle
from bench.precision import NAME, Embedder, real_sentences

Data = list[tuple[Tensor, ...]]
Call = Callable[..., Tensor]

SKIMAGE, SKLEARN = ("scikit-image", "skimage/data"), ("scikit-learn", "sklearn/datasets/images")
CALIBRATION_PHOTOGRAPHS = {
    "astronaut.png": SKIMAGE,
    "coffee.png": SKIMAGE,
    "rocket.jpg": SKIMAGE,
    "coins.png": SKIMAGE,
    "flower.jpg": SKLEARN,
}
TEST_PHOTOGRAPHS = {
    "chelsea.png": SKIMAGE,
    "motorcycle_left.png": SKIMAGE,
    "camera.png": SKIMAGE,
    "china.jpg": SKLEARN,
}


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images).logits


def crops(photographs: dict[str, tuple[str, str]], count: int) -> Data:
    """Squares of half to all of a photograph's shorter side, prepared as for ImageNet."""
    images = [
        Image.open(metadata.distribution(package).locate_file(f"{folder}/{name}")).convert("RGB")
        for name, (package, folder) in photographs.items()
    ]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    draw, data = random.Random(0), []
    for i in range(count):
        image = images[i % len(images)]
        side = draw.randint(min(image.size) // 2, min(image.size))
        left, top = (draw.randint(0, length - side) for length in image.size)
        crop = image.resize((224, 224), box=(left, top, left + side, top + side))
        pixels = (torch.from_numpy(np.array(crop)) / 255 - mean) / deviation
        data.append((pixels.permute(2, 0, 1)[None].contiguous(),))
    return data


def passages(sentences: list[str], count: int, length: int = 128) -> Data:
    """Sentences drawn at random and cut to that many tokens, so there is no padding to skip."""
    draw, tokenize = random.Random(0), AutoTokenizer.from_pretrained(NAME)
    texts = [" ".join(draw.choices(sentences, k=length // 4)) for _ in range(count)]
    tokens = [tokenize(x, truncation=True, max_length=length, return_tensors="pt") for x in texts]
    return [(each["input_ids"], each["attention_mask"]) for each in tokens]


@dataclass
class Case:
    model: nn.Module
    calibration: Data
    test: Data
    is_transformer: bool


def resnet(count: int) -> Case:
    data = crops(CALIBRATION_PHOTOGRAPHS, count), crops(TEST_PHOTOGRAPHS, count)
    return Case(Classifier().eval(), *data, is_transformer=False)


def minilm(count: int) -> Case:
    sentences = real_sentences()
    data = passages(sentences[::2], count), passages(sentences[1::2], count)
    return Case(Embedder().eval(), *data, is_transformer=True)


CASES = {"resnet50-b1": resnet, "minilm-1x128": minilm}


def openvino(case: Case) -> dict[str, Call]:
    """What NNCF leaves unquantized runs in bfloat16 by default, where the processor has that."""
    import nncf
    import openvino as ov
    from nncf.telemetry.wrapper import NNCFTelemetryStub, telemetry

    if not isinstance(telemetry, NNCFTelemetryStub):
        raise RuntimeError("NNCF's telemetry is on")
    example = case.calibration[0]
    program = torch.export.export(copy.deepcopy(case.model), example)
    quantized = nncf.quantize(
        ov.convert_model(program, input=[x.shape for x in example]),
        nncf.Dataset(case.calibration, lambda inputs: [x.numpy() for x in inputs]),
        model_type=nncf.ModelType.TRANSFORMER if case.is_transformer else None,
    )

    def compiled(**settings: str) -> Call:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        runtime = ov.Core().compile_model(quantized, "CPU", config | settings)
        request = runtime.create_infer_request()
        return lambda *inputs: torch.from_numpy(
            request.infer([x.numpy() for x in inputs], share_inputs=True)[0]
        )

    return {
        "OpenVINO int8": compiled(),
        "OpenVINO int8, the rest in fp32": compiled(INFERENCE_PRECISION_HINT="f32"),
    }


def results(call: Call, data: Data) -> Tensor:
    return torch.cat([call(*inputs) for inputs in data])


def error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def worst_error(actual: Tensor, expected: Tensor) -> float:
    """Of one input, which is what `strop.tune` bounds."""
    return max(map(error, actual, expected))


def tuned(case: Case, tolerance: float) -> tuple[str, Call]:
    model = copy.deepcopy(case.model)
    report = strop.tune(model, case.calibration, tolerance, "strop-int8", budget_s=600)
    chosen = [x for part in report.parts.values() for x in part.candidates if x.outcome == "chosen"]
    backends = " and ".join(sorted(set(report.choices.values())))
    layers = sum(len(each.layers) for each in chosen)
    return f"tuned to {tolerance:.2g}: {backends}, {layers} layers", model


def turn(call: Call, data: Data) -> float:
    """The median time of a call."""
    wait_until_idle()
    results(call, data[:3])
    times = []
    for inputs in data:
        start = time.perf_counter()
        call(*inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(name: str, case: Case, rounds: int) -> tuple[list[list[str]], float]:
    """The rows, and Strop's ratio."""
    peers = openvino(case)
    known, expected = results(case.model, case.calibration), results(case.model, case.test)
    tolerance = min(worst_error(results(call, case.calibration), known) for call in peers.values())
    own, model = tuned(case, tolerance)
    calls = {"eager fp32": case.model, **peers, own: model}
    found = {who: results(call, case.test) for who, call in calls.items()}
    turns = [{who: turn(call, case.test) for who, call in calls.items()} for _ in range(rounds)]
    ratios = {
        who: min(statistics.median(each[peer] / each[who] for each in turns) for peer in peers)
        for who in calls
    }
    rows = []
    for who, actual in found.items():
        agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
        rows.append(
            [
                f"`{name}`: {who}",
                f"{statistics.median(each[who] for each in turns) * 1e3:.2f}",
                f"{ratios[who]:.2f}x",
                f"{error(actual, expected):.2g}",
                f"{worst_error(actual, expected):.2g}",
                "" if case.is_transformer else f"{agreement:.0%}",
            ]
        )
    return rows, ratios[own]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, nargs="+", default=[*CASES])
    parser.add_argument("--inputs", type=int, default=64, help="to calibrate on, and to test on")
    parser.add_argument("--rounds", type=int, default=9)
    sheet = Sheet(parser, libraries=["nncf"])
    options, rows = sheet.options, []
    if min(options.inputs, options.rounds) < 1:
        parser.error("--inputs and --rounds must be at least 1")
    for name in options.only:
        more, ratio = race(name, CASES[name](options.inputs), options.rounds)
        rows += more
        sheet.note_lead(name, "int8", "openvino", ratio)
    sheet.add(
        ["Static int8", "ms a call", "Against OpenVINO int8", "Error", "Worst", "Same top-1"], rows
    )


if __name__ == "__main__":
    main()
