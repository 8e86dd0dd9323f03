"""Compares a model that is split over real processes with the same model on one rank."""

import random

import numpy as np

from relight import LLM, SamplingParams

_SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "gloo": "disable_custom_all_reduce",
}


def layout(**sizes):
    return {_SHORT_NAMES.get(name, name): value for name, value in sizes.items()}


def logprobs(model, lengths=(70, 3, 41), max_tokens=8, lora_request=None, **settings):
    """The tokens, and every log-probability of prompts and replies, from one batch in steps that cut the prompts."""
    prompts = [{"prompt_token_ids": random.Random(length).choices(range(301), k=length)} for length in lengths]
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, prompt_logprobs=0, logprobs=0)
    with LLM(model, **{"dtype": "float32", "max_num_batched_tokens": 29} | settings) as llm:
        results = llm.generate(prompts, params, use_tqdm=False, lora_request=lora_request)
    tokens = [each for result in results for each in result.prompt_token_ids[1:] + result.outputs[0].token_ids]
    tables = [each for result in results for each in result.prompt_logprobs[1:] + result.outputs[0].logprobs]
    return tokens, [table[token].logprob for token, table in zip(tokens, tables, strict=True)]


def assert_same(got, expected):
    assert got[0] == expected[0]
    np.testing.assert_allclose(got[1], expected[1], atol=1e-3, rtol=0)
