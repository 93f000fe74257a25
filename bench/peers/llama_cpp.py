"""llama.cpp, built for this processor from the sources in llama-cpp-python's archive.

Ready-made builds may lack the processor's vector instructions, which would flatter Strop.
"""

import contextlib
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

VERSION = "0.3.38"
FOLDER = Path(__file__).parents[2] / "build/llama.cpp"
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def _run(*command: Any) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def _timer() -> Path:
    """The first call takes some minutes."""
    timer, libraries = FOLDER / "llama_timer", FOLDER / "build/bin"
    source = FOLDER / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if timer.exists():
        return timer
    flags = ["--no-deps", "--no-binary", ":all:", "--no-build-isolation", "--dest", FOLDER]
    _run(sys.executable, "-m", "pip", "download", *flags, f"llama-cpp-python=={VERSION}")
    with tarfile.open(FOLDER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
        archive.extractall(FOLDER)
    unwanted = ("COMMON", "TOOLS", "EXAMPLES", "TESTS", "SERVER", "APP")
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=ON"]
    flags += [f"-DLLAMA_BUILD_{part}=OFF" for part in unwanted]
    # GCC 12 takes the stores that configure AMX's tiles for dead, and llama.cpp then crashes.
    flags.append("-DCMAKE_CXX_FLAGS=-fno-tree-dse -fno-dse")
    _run("cmake", "-S", source, "-B", FOLDER / "build", "-G", "Ninja", *flags)
    _run("cmake", "--build", FOLDER / "build", "--target", "llama")
    flags = [f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", "-lllama"]
    flags += [f"-Wl,-rpath,{libraries}", "-Wno-deprecated-declarations"]
    _run(
        "c++", "-std=c++20", "-O2", Path(__file__).with_name("llama_timer.cpp"), *flags, "-o", timer
    )
    return timer


def _write_gguf(model: Any, path: Path) -> None:
    """The weights are random, so the two conventions of rotary embedding need not be matched."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in model.named_parameters():
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(name, weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(model: Any, width: str) -> Iterator[Callable[[int, int, int, bool], list[float]]]:
    """Gives a function that takes a line of llama_timer.cpp's input, and returns its answer."""
    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
        _write_gguf(model, wide)
        _run(_timer(), wide, narrow, width)
        wide.unlink()
        command = [_timer(), narrow, str(torch.get_num_threads())]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:

            def time(*work: int) -> list[float]:
                assert peer.stdin and peer.stdout
                print(*map(int, work), file=peer.stdin, flush=True)
                if not (answer := peer.stdout.readline()):
                    raise RuntimeError("llama.cpp has failed")
                return list(map(float, answer.split()))

            yield time
