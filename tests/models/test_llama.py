"""Values against Transformers in float32."""

import inspect
import json
import random
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from relight import LLM, SamplingParams
from relight.messages import Admit, Decoding
from tests.support.checkpoints import copy_model, reference_logprobs, write_tiny_model
from tests.support.engine import build, run_all, tokens_of

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
VARIANTS = {
    "bfloat16": {},
    "float16, tied": {"dtype": torch.float16, "tie_word_embeddings": True},
    "float32, sharded": {"dtype": torch.float32, "shard_size": "50KB"},
    "biases, no grouping": {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6},
    "llama3 rotary scaling": {"rope_parameters": LLAMA3 | {"rope_theta": 5000.0}},
}


def assert_matches_transformers(folder, kernels):
    prompt = random.Random(0).choices(range(301), k=300)
    request = Admit(0, prompt, Decoding(max_tokens=20, logprobs=0, prompt_logprobs=0))
    outputs = run_all(*build(folder, kernels=kernels, dtype="float32", max_num_batched_tokens=77), [request])[0]
    tokens = prompt + tokens_of(outputs)
    expected = reference_logprobs(folder, tokens)[:-1]
    got = [score.logprob for output in outputs for score in output.prompt_scores + output.scores]
    np.testing.assert_allclose(got, expected[range(len(expected)), tokens[1:]], atol=5e-4)
    assert tokens[300:] == expected[299:].argmax(-1).tolist()


@pytest.mark.parametrize("kernels", ["native", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_through_prefill_and_decode(variant, kernels, tmp_path):
    assert_matches_transformers(write_tiny_model(tmp_path, **VARIANTS[variant]), kernels)


def test_the_older_spelling_of_rotary_scaling(tiny_model, tmp_path):
    config = json.loads((copy_model(tiny_model, tmp_path) / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 5000, "rope_scaling": LLAMA3}))
    assert_matches_transformers(tmp_path, "native")


def test_a_checkpoint_that_mixes_precisions(tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = {name: t.half() if "k_proj" in name else t.clone() for name, t in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    assert_matches_transformers(tmp_path, "native")


def test_a_tied_matrix_saved_under_the_name_of_the_head(tmp_path):
    path = write_tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    request = Admit(0, [5, 6, 7], Decoding(max_tokens=9))
    expected = run_all(*build(tmp_path), [request])
    save_file({name.replace("model.embed_tokens", "lm_head"): t.clone() for name, t in load_file(path).items()}, path)
    assert run_all(*build(tmp_path), [request]) == expected


def test_prompt_logprobs_of_a_real_model(real_model):
    prose = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())[:6500]
    texts = [
        "The capital of France is Paris, and 12 * 12 = 144. 日本語も少し。",
        prose,
        inspect.getsource(textwrap)[:5500],
    ]
    with LLM(real_model) as llm:
        results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert [len(result.prompt_token_ids) > 1000 for result in results] == [False, True, True]
    for result in results:
        tokens = result.prompt_token_ids
        expected = reference_logprobs(real_model, tokens)[range(len(tokens) - 1), tokens[1:]].numpy()
        got = [table[token].logprob for token, table in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)]
        errors = abs(got - expected)
        print(f"{len(tokens)} tokens: mean error {errors.mean():.5f}")
        assert errors.mean() < 0.01
        assert errors[-20:].mean() < 0.01
