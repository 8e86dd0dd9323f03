"""Guessed tokens change nothing but the number of steps."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
import torch

from relight import LLM, SamplingParams, StructuredOutputsParams
from relight.engine.scheduling.cost_model import CostModel
from relight.engine.speculation.ngram import NgramGuesser
from relight.engine.speculation.speculator import Speculator
from relight.errors import StartupError
from relight.models.families import build_model
from relight.models.work import Load, SizedWork
from relight.protocol.messages import Admit, Decoding
from relight.settings import EngineSettings
from relight.settings.reading import build_settings
from tests.support.checkpoints import files_of, tiny_network, write_tiny_model, write_tokenizer
from tests.support.engine import build, build_whole, bytes_for, run_all, tokens_of
from tests.support.server import run_relight

FEW_TOKENS = [40, 41, 42]  # among so few, a random model repeats itself
DECODINGS = [
    {"temperature": 0},
    {"temperature": 1.0, "logprobs": 2},
    {"temperature": 2.0, "top_k": 30, "top_p": 0.9, "logprob_token_ids": [5, 6]},
    {"temperature": 0.7, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    {"temperature": 0.3, "allowed_token_ids": FEW_TOKENS, "frequency_penalty": 0.01, "logprobs": 1},
    {"temperature": 0.3, "allowed_token_ids": FEW_TOKENS, "bad_words": [[40, 40, 40], [41, 41, 41]]},
    {"temperature": 1.0, "logit_bias": {40: 9, 1: 6}, "min_tokens": 30, "stop_token_ids": frozenset([1])},
]


@pytest.fixture(scope="module")
def similar_model(tmp_path_factory):
    """The tiny model with some noise, so that its guesses are often right and often wrong."""
    network, folder = tiny_network(), tmp_path_factory.mktemp("similar")
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.03 * weight.std() * torch.randn_like(weight)
    network.save_pretrained(folder)
    return str(write_tokenizer(folder))


def slow_engine(folder, config, **settings):
    """It believes that its steps take long, so that a draft's real time counts for nothing."""
    scheduler, runner, speculator, *_ = build_whole(folder, speculative_config=config, **settings)
    scheduler.costs.observe(Load(1, 1, 1, 1), 1e3)
    return scheduler, runner, speculator


def generate(folder, requests, config, **settings):
    scheduler, runner, speculator = slow_engine(folder, config, **settings)
    outputs = run_all(scheduler, runner, requests, speculator=speculator)
    assert scheduler.pool.available == scheduler.pool.size
    return outputs


def requests_of_every_kind():
    rng = random.Random(0)
    stem = rng.choices(range(301), k=70)
    return [
        Admit(index, stem[: rng.randint(1, 70)], Decoding(max_tokens=rng.randint(60, 90), seed=index, **how))
        for index, how in enumerate(DECODINGS)
    ]


def said(outputs):
    return {
        key: (tokens_of(got), [score for each in got for score in each.scores], got[-1].finish_reason)
        for key, got in outputs.items()
    }


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(("sequences", "blocks"), [(1, None), (3, 14)])
def test_tokens_and_scores_are_those_of_plain_decoding(tiny_model, similar_model, method, sequences, blocks):
    settings = {"max_num_seqs": sequences, "kv_cache_memory_bytes": blocks and bytes_for(blocks, tiny_model)}
    config = {"model": similar_model} if method == "draft_model" else {}
    plain = generate(tiny_model, requests_of_every_kind(), {"method": "none"})
    guessed = generate(tiny_model, requests_of_every_kind(), config, **settings)
    assert said(guessed) == said(plain)
    helped = [key for key in plain if len(guessed[key]) < len(plain[key])]
    assert set(helped) >= ({0, 1, 2, 3} if method == "draft_model" else {4, 5})


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_model_that_drafts_for_itself_is_always_right_because_the_noise_is_shared(tiny_model, temperature):
    config = {"model": str(tiny_model), "quantization": "none", "num_speculative_tokens": 4}
    request = Admit(0, list(range(40)), Decoding(max_tokens=101, temperature=temperature, frequency_penalty=0.5))
    sizes = [len(each.token_ids) for each in generate(tiny_model, [request], config)[0]]
    assert max(sizes) == 5
    assert sizes[-12:-1] == [5] * 11


def guesses_made(scheduler, runner, speculator, requests):
    made = []

    def extend(plan):
        speculator.extend(plan)
        made.append(sum(chunk.guessed for chunk in plan))

    run_all(scheduler, runner, requests, speculator=SimpleNamespace(extend=extend))
    return made


def test_a_draft_that_is_always_wrong_is_hardly_used(tiny_model, tmp_path):
    stranger = write_tiny_model(tmp_path, hidden_size=48)
    made = guesses_made(
        *slow_engine(tiny_model, {"model": str(stranger)}), [Admit(0, [1, 2, 3], Decoding(max_tokens=400))]
    )
    assert sum(made[:20]) > 5
    assert sum(made[100:]) < 0.3 * len(made[100:])


def test_a_draft_that_once_seemed_slow_is_tried_again(tiny_model, real_model):
    scheduler, runner, built, *_ = build_whole(tiny_model, speculative_config={"model": str(tiny_model)})
    draft = built._guesser
    draft._costs.observe(Load(1, 1, 1, 1), 0.5)
    draft._clock = itertools.count(step=1e-4).__next__
    speculator = Speculator(
        draft, scheduler, CostModel(SizedWork(build_model(files_of(real_model).config).work, 270e6, 23e3)), 16
    )
    made = guesses_made(scheduler, runner, speculator, [Admit(0, [1, 2, 3], Decoding(max_tokens=400))])
    assert sum(made[:10]) == 0
    assert sum(made) > 100


def test_depth_falls_as_the_batch_grows_until_nothing_is_guessed(tiny_model, real_model):
    def deepest(count):
        scheduler, runner = build(tiny_model)
        costs = CostModel(SizedWork(build_model(files_of(real_model).config).work, 270e6, 23e3))
        requests = [Admit(index, [7] * 3, Decoding(max_tokens=80, allowed_token_ids=[40])) for index in range(count)]
        return (
            max(guesses_made(scheduler, runner, Speculator(NgramGuesser(2, 8), scheduler, costs, 16), requests)) / count
        )

    assert deepest(1) > deepest(4) > deepest(64) == 0


@pytest.mark.slow
def test_a_real_model_copies_from_its_prompt_within_a_grammar_and_at_a_stop_string(real_model):
    text = "The committee will meet on the first Tuesday of every month, in the library behind the old town hall."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly, as JSON: {text}"}]
    schema = {"type": "object", "properties": {"sentence": {"type": "string"}}, "required": ["sentence"]}
    shared = {"max_tokens": 50, "seed": 3, "logprobs": 1}
    cases = [
        SamplingParams(temperature=0, stop=["library"], **shared),
        SamplingParams(temperature=0.5, structured_outputs=StructuredOutputsParams(json=schema), **shared),
        SamplingParams(temperature=0.8, n=2, repetition_penalty=1.02, **shared),
    ]
    replies = []
    for config in ({"method": "none"}, {"method": "ngram"}, {"model": real_model, "quantization": "int4"}):
        with LLM(real_model, speculative_config=config) as llm:
            replies.append([llm.chat(messages, params, use_tqdm=False)[0].outputs for params in cases])
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "medusa", "model": "x"}, "'medusa': use one of ngram, draft_model, mtp, eagle3, none"),
        ({"method": "draft_model"}, 'takes a "model"'),
        ({"method": "ngram", "model": "x"}, 'takes a "model"'),
        ({"num_speculative_tokens": 1000}, "<= 64"),
        ({"prompt_lookup_mx": 3}, "unknown field `prompt_lookup_mx`"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 3}, "above its prompt_lookup_max"),
        ("ngram", "--speculative-config can't be 'ngram'"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, words):
    with pytest.raises(StartupError, match=words):
        build_settings(EngineSettings, {"model": "m", "speculative_config": config})


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model": "[ngram]", "prompt_lookup_max": 1, "disable_by_batch_size": 4}, ("ngram", 1, 1)),
        ({"method": "ngram", "prompt_lookup_min": 10, "model": None}, ("ngram", 10, 10)),
        ({"model": "small", "num_speculative_tokens": 0}, ("none", 2, 8)),
    ],
)
def test_configs_as_vllm_takes_them(config, expected):
    got = build_settings(EngineSettings, {"model": "m", "speculative_config": json.dumps(config)}).speculation
    assert (got.method, got.prompt_lookup_min, got.prompt_lookup_max) == expected


@pytest.mark.parametrize(
    "family",
    [
        "lfm2",
        "gemma3_text",
        pytest.param("qwen3_5_text", marks=pytest.mark.slow),
        pytest.param("nemotron_h", marks=pytest.mark.slow),
    ],
)
def test_a_rejected_guess_leaves_a_state_and_a_window_as_they_were(family, similar_model, tmp_path):
    write_tiny_model(tmp_path, family=family)
    plain = generate(tmp_path, requests_of_every_kind(), {"method": "none"})
    for config in ({}, {"model": similar_model}):
        guessed = generate(tmp_path, requests_of_every_kind(), config, max_num_seqs=2)
        assert said(guessed) == said(plain)
        outputs = [each for got in guessed.values() for each in got]
        assert any(each.guessed >= len(each.token_ids) for each in outputs), "no guess was rejected"
        assert config or any(len(each.token_ids) > 1 for each in outputs), "no guess was accepted"


def test_a_draft_may_have_windows_but_no_state(tmp_path):
    config = {"model": str(write_tiny_model(tmp_path, family="gemma3_text")), "quantization": "none"}
    sizes = [len(each.token_ids) for each in generate(tmp_path, [Admit(0, [1] * 50, Decoding(60))], config)[0]]
    assert len(sizes) < 20
    with pytest.raises(StartupError, match="has layers with state"):
        build(write_tiny_model(tmp_path, family="lfm2"), speculative_config=config)


@pytest.mark.slow
def test_a_draft_with_another_vocabulary_is_refused_and_a_good_one_is_planned_for(tiny_model, real_model):
    refused = run_relight("serve", tiny_model, "-sc", json.dumps({"model": real_model}))
    assert refused.returncode == 1
    assert "has 49,152 tokens" in refused.stderr.splitlines()[-1]
    assert "Draft model" in run_relight("plan", real_model, "-sc", json.dumps({"model": real_model})).stdout
