import os
import shutil
import socket

import pytest

from tests.support.checkpoints import copy_model, files_of, write_tiny_model
from tests.support.server import Server, run_relight

pytestmark = pytest.mark.slow

OFFLINE = os.environ | {"HF_HUB_OFFLINE": "1"}


def assert_fails_plainly(words, *arguments):
    done = run_relight("serve", arguments[0], "--port", 0, *arguments[1:], env=OFFLINE)
    assert done.returncode == 1
    assert words in done.stderr.partition("relight: error: ")[2], done.stderr
    assert len(done.stderr.splitlines()) <= 4, done.stderr


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("./no/such/folder", "no folder"),
        ("~nobody-here/m", "no folder"),
        ("x" * 300, "no folder"),
        ("nobody/nothing", "could not be downloaded"),
    ],
)
def test_a_missing_model(model, words):
    assert_fails_plainly(words, model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["NovelForCausalLM"]}, "has the architecture NovelForCausalLM."),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has no place for"),
        ({"intermediate_size": 80}, "has the shape (75, 54), but config.json implies (80, 54)"),
    ],
)
def test_a_config_that_does_not_fit(tiny_model, tmp_path, changes, words):
    assert_fails_plainly(words, copy_model(tiny_model, tmp_path, **changes))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_damaged_file_is_named(tiny_model, tmp_path, name, kept):
    path = copy_model(tiny_model, tmp_path) / name
    os.truncate(path, int(path.stat().st_size * kept))
    assert_fails_plainly(str(path), tmp_path)


def test_weights_that_give_nans_stop_the_start(tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-40_000] + b"\xff" * 40_000)
    assert_fails_plainly("NaN", tmp_path)


def test_a_partly_filled_cache_is_completed(real_model, tmp_path):
    snapshot = files_of(real_model).path
    repository = tmp_path / snapshot.parents[1].name
    shutil.copytree(snapshot.parents[1] / "refs", repository / "refs")
    (partial := repository / "snapshots" / snapshot.name).mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (partial / name).symlink_to((snapshot / name).resolve())
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    for environment, status in [(OFFLINE, 400), (os.environ.copy(), 200)]:
        with Server(real_model, env=environment | {"HF_HUB_CACHE": str(tmp_path)}) as server:
            assert server.call("/v1/chat/completions", body)[0] == status


@pytest.mark.quick
def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_tiny_model(tmp_path, shard_size="50KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert_fails_plainly(str(shard), tmp_path)


def test_pickled_weights_are_refused(tiny_model, tmp_path):
    (copy_model(tiny_model, tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_fails_plainly("no safetensors weights", tmp_path)


@pytest.mark.quick
def test_a_busy_port(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_fails_plainly(f"Port {port} on 127.0.0.1 is in use", tiny_model, "--port", port)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kernels", "native", "--device", "cuda"], "use --kernels torch"),
        (["--device", "abacus"], "can't use --device abacus"),
        (
            ["--max-model-len", "2000", "--kv-cache-memory-bytes", "64k", "--dtype", "half"],
            "--max-model-len 160 or less",
        ),
    ],
)
def test_flags_that_cannot_be_honoured(tiny_model, flags, words):
    assert_fails_plainly(words, tiny_model, *flags)


@pytest.mark.parametrize("key", ["", " \n"])
def test_a_blank_key_in_the_environment_stops_the_start(tiny_model, monkeypatch, key):
    monkeypatch.setitem(OFFLINE, "VLLM_API_KEY", key)
    assert_fails_plainly("The API key is empty", tiny_model)


@pytest.mark.parametrize("flag", ["--api-key", "--host", "--uds", "--ssl-certfile"])
def test_a_blank_flag_never_opens_the_server_wider(tiny_model, flag):
    assert_fails_plainly("is empty", tiny_model, flag, "")


def test_it_starts_offline_from_a_filled_cache(real_model):
    with Server(real_model, env=OFFLINE) as server:
        assert server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200
        assert "Loading weights" in server.log


def test_flags_take_effect(tiny_model):
    flags = "--max_model_len=1K --max-num-seqs 2 --max-num-batched-tokens 1024 --block-size 32 --dtype float32 "
    flags += "--no-enable-prefix-caching --no-enable-chunked-prefill --seed 3 --kernels torch --device cpu"
    replies = []
    for _ in range(2):
        with Server(tiny_model, *flags.split(), "--chat-template", "{{ messages[0].content * 100 }}") as server:
            body = {"messages": [{"role": "user", "content": "!"}], "max_tokens": 9}
            first, second = (server.call("/v1/chat/completions", body)[1] for _ in range(2))
            assert server.call("/v1/models")[1]["data"][0]["max_model_len"] == 1024
            assert "torch (cpu)" in server.log
        assert (second["usage"]["prompt_tokens"], second["usage"]["prompt_tokens_details"]["cached_tokens"]) == (100, 0)
        replies.append(first["choices"])
    assert replies[0] == replies[1]
