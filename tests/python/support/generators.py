"""Tiny models that generate, with weights large enough for their tokens to vary."""

import torch
import transformers as hf
from transformers.modeling_outputs import CausalLMOutputWithPast

# Its name in calls and results changed with Transformers' version.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
VOCABULARY = 97
IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = IDS | {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 4100,
}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
WHISPER = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIDES.items()}

FAMILIES = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)),
    "gemma": lambda: hf.Gemma3ForCausalLM(
        hf.Gemma3TextConfig(**DECODER | WINDOWS | {"num_hidden_layers": 2})
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**IDS, n_embd=32, n_layer=1, n_head=2, n_positions=64)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **IDS, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **IDS,
            **WHISPER,
            d_model=32,
            num_mel_bins=8,
            max_source_positions=20,
            max_target_positions=64,
            decoder_start_token_id=3,
            begin_suppress_tokens=[5],
            suppress_tokens=[7, 8],
        )
    ),
}


def tiny(family):
    model = FAMILIES[family]().eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(0, 0.1 if "embed_tokens" in name or "shared" in name else 0.3)
    return model


def prompt(length=7, batch=1):
    return torch.randint(3, VOCABULARY, (batch, length))


def source_for(family):
    return torch.randn(1, 8, 40) if family == "whisper" else prompt()


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def left_padded():
    mask = (torch.arange(7) >= torch.tensor([[0], [3], [5]])).long()
    return {"input_ids": prompt(7, 3) * mask, "attention_mask": mask}
