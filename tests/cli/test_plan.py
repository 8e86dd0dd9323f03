import json
import re

import pytest

from relight.backends.native.backend import NativeBackend
from relight.cli import main
from tests.conftest import REAL_MODEL
from tests.support.checkpoints import files_of
from tests.support.server import Server

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 131072,
}
ROUNDINGS = NativeBackend(1).roundings
# 16-bit weights then take 12 bits, and 4 bytes for every 256. A cached key and its value take 4 bytes for their scales.
SCALED = "int16" in ROUNDINGS
HALF_CACHE = ("--kv-cache-dtype", "float16")


@pytest.fixture
def plan(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def run(*flags, model=tmp_path):
        status = main(["plan", str(model), *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "weights", "token"),
    [
        ([], "11.3 GiB" if SCALED else "15.0 GiB", "129 KiB" if SCALED else "128 KiB"),  # its 8,030,261,248 parameters
        (["--tensor-parallel-size", "4", *HALF_CACHE], "2.8 GiB" if SCALED else "3.7 GiB", "32.0 KiB"),
        (["-tp", "16", *HALF_CACHE], "751 MiB" if SCALED else "990 MiB", "16.0 KiB"),  # each KV head is on two ranks
        (
            ["--kv-cache-dtype", "fp8", "-q", "int8", "--port", "1", "--enforce-eager"],
            "7.8 GiB" if "mixed_int16" in ROUNDINGS else "8.0 GiB" if SCALED else "8.1 GiB",
            "64.0 KiB",
        ),
    ],
)
def test_llama_8b(plan, flags, weights, token):
    status, text = plan("--memory", "80G", *flags)
    assert status == 0
    assert re.search(f"Weights +{weights}\n(.|\n)*KV a token +{token}(.|\n)*Context +131,072", text), text


DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "vocab_size": 129280, "hidden_size": 7168}
DEEPSEEK |= {"intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128}
QWEN = {"architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408}
QWEN |= {"num_hidden_layers": 64, "num_attention_heads": 24, "linear_num_value_heads": 48}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (DEEPSEEK, r"Parameters +671,026,419,200\n(.|\n)*KV a token +68.6 KiB"),  # 576 halves in each of 61 layers
        (
            QWEN,
            r"Parameters +26,895,998,464\n(.|\n)*KV a token +64.0 KiB.*\n +State +150 MiB",
        ),  # 48 layers of 48 matrices, and the convolutions
    ],
    ids=["DeepSeek-V3", "Qwen3.5-27B"],
)
def test_parameters_and_caches_at_their_published_sizes(plan, tmp_path, config, rows):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert re.search(rows, text := plan("--memory", "2000G", *HALF_CACHE)[1]), text


def test_windows_leave_gemma_27b_under_a_quarter_of_its_keys_and_values(plan, tmp_path):
    shape = {"num_hidden_layers": 62, "num_key_value_heads": 16, "head_dim": 128, "hidden_size": 5376}
    shape |= {"architectures": ["Gemma3ForCausalLM"], "sliding_window": 1024, "sliding_window_pattern": 6}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | shape))
    status, text = plan("--memory", "141G", "--max-model-len", "32K")
    needed = float(re.search(r"A sequence +(\S+) GiB of cache at 32,768 tokens", text)[1]) * 2**30
    layer = 2 * 16 * 128 * 2  # bytes for a token
    assert status == 0
    assert (10 * 32768 + 52 * 1024) * layer < needed < 62 * 32768 * layer / 4


@pytest.mark.parametrize("flags", [["--memory", "10G"], ["--memory", "24G", "--max-model-len", "128K"]])
def test_what_it_suggests_does_fit(plan, flags):
    status, text = plan(*flags)
    remedies = re.findall(r"  (--.*): a context of ([\d,]+) tokens", text)
    assert (status, len(remedies) >= 3) == (1, True), text
    for changes, context in remedies:
        status, text = plan(*flags, *changes.split())
        assert (status, re.search(r"Context +([\d,]+)", text)[1]) == (0, context)


def test_uneven_ranks_are_planned_for_the_fullest_and_too_many_are_refused(plan):
    flags = ("--memory", "80G", *HALF_CACHE)
    assert re.search("on each of 3 devices(.|\n)*KV a token +48.0 KiB", plan(*flags, "-tp", "3")[1])
    assert re.search(
        "on each of 6 devices(.|\n)*KV a token +44.0 KiB",
        plan(*flags, "-pp", "3", "-dp", "2")[1],
    )
    status, text = plan("-tp", "33")
    assert status == 1
    assert "32 attention heads. Use 1 to 32. The heads divide evenly with 2, 4, 8, 16, 32." in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "more"),
    [(REAL_MODEL, ["-q", "int4"]), (REAL_MODEL, ["-tp", "4", "-pp", "2", "-dp", "2"]), ("openai-community/gpt2", [])],
)
def test_it_agrees_with_start_up(plan, model, more):
    files_of(model)
    flags = ("--kv-cache-memory-bytes", "50M", "--kv-cache-dtype", "fp8", *more)
    text = plan(*flags, model=model)[1]
    weights, tokens, context = re.search(r"Weights +(.*)\n[^~]* holds (\S+) tokens\n +Context +(\S+)", text).groups()
    with Server(model, *flags) as server:
        assert f"{weights} of weights" in server.log
        assert f"Context: {context} tokens. KV cache: up to {tokens} tokens" in server.log
