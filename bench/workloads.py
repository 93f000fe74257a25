"""The reference workloads: real architectures, with seeded random weights but for `lora-4x64`.

They are examples of their kinds: nothing in the product may recognise them by name or by shape.
"""

from functools import partial
from itertools import pairwise

import torch
import transformers
from torch import Tensor, nn

from bench import rm3
from bench.harness.contestants import ON_CUDA
from bench.harness.job import Workload


class Ranker(nn.Module):
    """DLRM at the Criteo Kaggle shape: 13 dense features, 26 tables, dot interaction."""

    def __init__(self, rows: int = 100_000, width: int = 16) -> None:
        super().__init__()
        self.rows = rows
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(26))
        self.bottom = nn.Sequential(*_layers(13, 512, 256, 64, width))
        self.top = nn.Sequential(*_layers(width + 351, 512, 256), nn.Linear(256, 1))
        row, column = torch.tril_indices(27, 27, -1)
        self.register_buffer("pairs", row * 27 + column)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        x = self.bottom(torch.log1p(dense.clamp(min=0)))
        bags = [table(ids[:, k] % self.rows).sum(1) for k, table in enumerate(self.tables)]
        z = torch.stack([x, *bags], 1)
        dots = torch.bmm(z, z.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return torch.sigmoid(self.top(torch.cat([x, dots], 1)))


class Embedder(nn.Module):
    """The architecture of all-MiniLM-L6-v2, with its masked mean pooling."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask.unsqueeze(-1).to(hidden.dtype)
        return nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1), dim=1)


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
        )
        self.net = transformers.ResNetForImageClassification(config)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images).logits


class Prompter(nn.Module):
    """The architecture of distilgpt2: next-token logits for a prompt."""

    def __init__(self) -> None:
        super().__init__()
        self.lm = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm(input_ids=ids, logits_to_keep=1).logits


class Adapted(nn.Module):
    """The published distilgpt2 with LoRA of rank 8 on its attention; it gives its loss."""

    def __init__(self) -> None:
        import peft

        super().__init__()
        # With dropout, the contestants' losses could not be compared.
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        lm = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **rates)
        lm.loss_type = "ForCausalLM"  # The default, whose warning would break every peer's graph.
        config = peft.LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM")
        self.lm = peft.get_peft_model(lm, config)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm(input_ids=ids, labels=ids).loss


class Recurrent(nn.Module):
    """A two-layer LSTM, and a linear layer on each of its steps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])


class Backbone(nn.Module):
    """The last hidden state of a Hugging Face architecture."""

    def __init__(self, kind: str, **sizes: object) -> None:
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **sizes)
        self.net = transformers.AutoModel.from_config(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).last_hidden_state


def encoder_85m() -> nn.Module:
    """The sharding workload: per rank one thread, a 2x64x768 batch and fused AdamW."""
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(768, 12, 3072, 0.0, batch_first=True) for _ in range(12))
    )


def _layers(*widths: int) -> list[nn.Module]:
    return [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]


def text(batch: int, length: int, ragged: bool = False) -> tuple[Tensor, ...]:
    lengths = torch.randint(8, length + 1, (batch,)) if ragged else torch.full((batch,), length)
    lengths[0] = length
    mask = torch.arange(length) < lengths[:, None]
    return torch.randint(1000, 30000, (batch, length)), mask.long()


def clicks(batch: int) -> tuple[Tensor, ...]:
    return torch.rand(batch, 13) * 100, torch.randint(0, 2**40, (batch, 26, 4))


def images(batch: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, 3, 224, 224),)


def sequences(batch: int, length: int, width: int) -> tuple[Tensor, ...]:
    return (torch.randn(batch, length, width),)


def prompt(batch: int, length: int) -> tuple[Tensor, ...]:
    return (torch.randint(0, 50000, (batch, length)),)


INFERENCE: dict[str, Workload] = {
    "ranker-b1": Workload(Ranker, partial(clicks, 1)),
    "ranker-b128": Workload(Ranker, partial(clicks, 128)),
    "minilm-1x16": Workload(Embedder, partial(text, 1, 16)),
    "minilm-1x128": Workload(Embedder, partial(text, 1, 128)),
    "minilm-16x128-ragged": Workload(Embedder, partial(text, 16, 128, ragged=True)),
    "resnet18-b1": Workload(ResNet18, partial(images, 1)),
    "gpt2-1x32": Workload(Prompter, partial(prompt, 1, 32)),
    "rm3": Workload(rm3.InTorch, partial(rm3.batch, 8192), rm3.CONTESTANTS, rm3.WithTransforms),
    "rm3-x10": Workload(
        rm3.InTorch, partial(rm3.batch, 81920), ("eager", "strop"), rm3.WithTransforms
    ),
}

_VIT = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_LLAMA = _VIT | {"num_hidden_layers": 8, "num_key_value_heads": 2, "vocab_size": 50000}

# Other sizes and models. They run only when they are named.
FURTHER: dict[str, Workload] = {
    "ranker-b16": Workload(partial(Ranker, 30_000, 32), partial(clicks, 16)),
    "minilm-5x40-ragged": Workload(Embedder, partial(text, 5, 40, ragged=True)),
    "gpt2-3x7": Workload(Prompter, partial(prompt, 3, 7)),
    "llama-1x48": Workload(
        partial(Backbone, "llama", use_cache=False, **_LLAMA), partial(prompt, 1, 48)
    ),
    "vit-small-b1": Workload(partial(Backbone, "vit", **_VIT), partial(images, 1)),
    "resnet50-b1": Workload(partial(Backbone, "resnet"), partial(images, 1)),
    "resnet50-b16": Workload(partial(Backbone, "resnet"), partial(images, 16)),
    "mobilenet-b1": Workload(partial(Backbone, "mobilenet_v2"), partial(images, 1)),
    "regnet-b1": Workload(partial(Backbone, "regnet"), partial(images, 1)),
    "poolformer-b1": Workload(partial(Backbone, "poolformer"), partial(images, 1)),
    # Nothing was tuned on these three.
    "convnext-b1": Workload(partial(Backbone, "convnext"), partial(images, 1)),
    "cvt-b1": Workload(partial(Backbone, "cvt"), partial(images, 1)),
    "mobilevit2-b1": Workload(partial(Backbone, "mobilevitv2"), partial(images, 1)),
}

_training = partial(Workload, contestants=ON_CUDA, trains=True)

TRAINING: dict[str, Workload] = {
    "ranker-b128": _training(partial(Ranker, rows=10_000), partial(clicks, 128)),
    "minilm-8x64": _training(Embedder, partial(text, 8, 64)),
    "resnet18-b4": _training(ResNet18, partial(images, 4)),
    "lora-4x64": _training(Adapted, partial(prompt, 4, 64)),
    "lstm-128": _training(partial(Recurrent, 128), partial(sequences, 32, 50, 128)),
    "lstm-512": _training(partial(Recurrent, 512), partial(sequences, 64, 35, 512)),
}
