import json
import re
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import write_adapter
from tests.support.engine import bytes_for
from tests.support.faults import LONG, POISON, FaultyServer
from tests.support.programs import program
from tests.support.server import KEY, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
COMPLETIONS = "/v1/completions"
NAME = 'a "quoted"\\name'
# From vLLM's documentation, as a scraper sees them.
VLLM_NAMES = """num_requests_running num_requests_waiting kv_cache_usage_perc num_requests_waiting_by_reason
engine_sleep_state prompt_tokens_total prompt_tokens_cached_total generation_tokens_total prefix_cache_queries_total
prefix_cache_hits_total num_preemptions_total request_success_total spec_decode_num_drafts_total
spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total spec_decode_num_accepted_tokens_per_pos_total
time_to_first_token_seconds_sum inter_token_latency_seconds_sum request_time_per_output_token_seconds_sum
e2e_request_latency_seconds_sum request_queue_time_seconds_sum request_inference_time_seconds_sum
request_prefill_time_seconds_sum request_decode_time_seconds_sum request_prompt_tokens_sum request_generation_tokens_sum
request_max_num_generation_tokens_sum request_params_max_tokens_sum request_prefill_kv_computed_tokens_sum
request_params_n_sum iteration_tokens_total_sum gpu_cache_usage_perc time_per_output_token_seconds_sum
gpu_prefix_cache_queries_total gpu_prefix_cache_hits_total"""


class Scrape:
    def __init__(self, server):
        self.text = server.send("/metrics").getresponse().read().decode()
        self.samples = [each for family in text_string_to_metric_families(self.text) for each in family.samples]

    def all(self, name, **labels):
        name = name if ":" in name or name.startswith("http") else f"vllm:{name}"
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def __call__(self, name, **labels):
        found = self.all(name, **labels)
        assert found, name
        return sum(each.value for each in found)


@pytest.mark.quick
def test_names_labels_and_buckets_are_vllms_and_promtool_reads_them(tiny_model):
    with FaultyServer(tiny_model, "--served-model-name", NAME, "b", "--max-model-len", 500, "--api-key", KEY) as server:
        now = Scrape(server)
    for name in VLLM_NAMES.split():
        assert now(name, model_name=NAME, engine="0") == (name == "engine_sleep_state") or "iteration" in name

    def bounds(name):
        return [float(each.labels["le"]) for each in now.all(f"{name}_bucket")][:-1]

    assert bounds("request_prompt_tokens") == [1, 2, 5, 10, 20, 50, 100, 200, 500]
    assert bounds("iteration_tokens_total") == [1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384]
    ends = {
        name: bounds(f"{name}_seconds")
        for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    }
    assert [(each[0], len(each), each[-1]) for each in ends.values()] == [
        (0.001, 22, 2560),
        (0.01, 19, 80),
        (0.3, 21, 7680),
    ]
    [cache] = now.all("cache_config_info", engine="0", block_size="16")
    assert int(cache.labels["num_gpu_blocks"]) > 30 and "model_name" not in cache.labels

    done = subprocess.run([program("promtool"), "check", "metrics"], input=now.text, capture_output=True, text=True)
    # vLLM's own names break these two rules of style.
    own = ("metric names should not contain ':'", "vllm:iteration_tokens_total non-counter")
    assert done.returncode == 3 and not [
        each for each in done.stderr.splitlines() if not any(map(each.__contains__, own))
    ]


def test_a_choice_that_waits_for_a_seat_is_in_the_queue(tiny_model):
    with FaultyServer(tiny_model, "--max-num-seqs", 1) as server:
        server.faults.set("hold", position=60)
        connection = server.send(COMPLETIONS, LONG | {"prompt": [10], "n": 2})
        server.faults.wait_until_fired()
        time.sleep(0.31)
        server.faults.clear()
        connection.getresponse().read()
        now = Scrape(server)
    assert now("request_queue_time_seconds_bucket", le="0.3") < now("request_queue_time_seconds_count") == 2


def test_counters_agree_with_usage_and_outlive_the_engine(tiny_model):
    with FaultyServer(tiny_model) as server:
        usages = [
            server.call(COMPLETIONS, LONG | {"prompt": [10] * 40, "temperature": 0})[1]["usage"] for _ in range(2)
        ]
        before = Scrape(server)
        assert before("prefix_cache_hits_total") == 32 and before("request_prefill_kv_computed_tokens_sum") == 48
        accepted, guessed = (before(f"spec_decode_num_{kind}_tokens_total") for kind in ("accepted", "draft"))
        assert 0 < accepted <= guessed and before("inter_token_latency_seconds_count") == 2 * 149 - accepted

        for action in ("SIGKILL", "segfault", "SIGSTOP"):
            server.faults.set(action, position=60, prompts=[11], once=True)
            usages.append(server.call(COMPLETIONS, LONG | {"prompt": [11] * 40, "n": 2})[1]["usage"])
        server.faults.set("segfault", prompts=[POISON])
        assert server.call(COMPLETIONS, {"prompt": [POISON]})[0] == 422
        now, incidents = Scrape(server), wait_until(lambda: "by itself" in server.log and server.incidents, "the log")

    assert now("prompt_tokens_total") == sum(each["prompt_tokens"] for each in usages) == 200
    assert now("generation_tokens_total") == sum(each["completion_tokens"] for each in usages) == 1200
    assert [now("request_success_total", finished_reason=each) for each in ("length", "error", "stop")] == [8, 1, 0]
    assert (now("request_params_n_count"), now("request_params_n_sum"), now("time_to_first_token_seconds_count")) == (
        5,
        8,
        8,
    )
    parts = sum(now(f"request_{each}_time_seconds_sum") for each in ("queue", "prefill", "decode"))
    assert parts == pytest.approx(now("e2e_request_latency_seconds_sum"))
    restarts = {each.labels["cause"]: each.value for each in now.all("relight:engine_restarts_total")}
    assert restarts == {"killed": 1, "hang": 1, "crash": incidents - 2, "out_of_memory": 0}
    assert now("relight:requests_resumed_total") == now("relight:recovery_seconds_count") == sum(restarts.values())
    assert now("relight:requests_quarantined_total") == 1
    assert [now("http_requests_total", handler=COMPLETIONS, status=each) for each in ("2xx", "4xx")] == [5, 1]


@pytest.mark.quick
def test_gauges_show_the_batch_the_queue_and_the_adapters(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    flags = ("--max-num-seqs", 2, "--enable-lora", "--lora-modules", f"a={tmp_path}", "--max-model-len", 160)
    with FaultyServer(tiny_model, *flags, "--kv-cache-memory-bytes", bytes_for(14, tiny_model)) as server:
        server.faults.set("hold", position=20, prompts=[10])
        connection = server.send(COMPLETIONS, LONG | {"prompt": [10], "n": 5, "model": "a"})
        server.faults.wait_until_fired()
        now = wait_until(lambda: (now := Scrape(server))("num_requests_running") and now, "the step's news")
        assert (now("num_requests_running"), now("num_requests_waiting_by_reason", reason="capacity")) == (2, 3)
        assert now("kv_cache_usage_perc") == 4 / int(now.all("cache_config_info")[0].labels["num_gpu_blocks"])
        assert now.all("lora_requests_info", max_lora="4", running_lora_adapters="a")

        server.faults.set("hold", "start")
        server.engine().send_signal(signal.SIGKILL)
        server.faults.wait_until_fired()
        now = Scrape(server)
        assert (now("relight:engine_up"), now("num_requests_waiting_by_reason", reason="deferred")) == (0, 5)

        server.faults.set("hold", position=150)
        server.faults.wait_until_fired()
        connection.close()
        now = wait_until(lambda: (now := Scrape(server))("request_success_total") == 5 and now, "the cancellation")
        assert now("request_success_total", finished_reason="abort") == 5 and now("num_preemptions_total") >= 1
        assert now("num_requests_running") == now("num_requests_waiting") == now("kv_cache_usage_perc") == 0


def test_prometheus_scrapes_it_the_dashboard_has_data_and_an_alert_fires(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def query(expression):
        with suppress(OSError):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))["data"]["result"]

    with FaultyServer(tiny_model, "-dp", 2) as server:
        job = {"job_name": "relight", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        rates = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config = {"global": rates, "rule_files": [str(DEPLOY / "alerts.yaml")], "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
        flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
        command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as prometheus:
            try:
                wait_until(lambda: query("count(relight:engine_up) == 2"), "a scrape")
                server.faults.set("allocate", position=60, once=True)
                assert server.call(COMPLETIONS, LONG | {"prompt": [10] * 40, "temperature": 0})[0] == 200
                wait_until(lambda: query('ALERTS{alertname="RelightOutOfMemory", alertstate="firing"}'), "the alert")
                panels = json.loads((DEPLOY / "grafana-dashboard.json").read_text())["panels"]
                for expression in (target["expr"] for panel in panels for target in panel["targets"]):
                    filled = re.sub(r"\$__\w+", "5m", expression).replace("$model", ".*")
                    wait_until(lambda filled=filled: query(f"({filled}) >= 0"), filled)
                for name in re.findall(r"(?:vllm|relight):\w+", (DEPLOY / "alerts.yaml").read_text()):
                    assert query(name), name
            finally:
                prometheus.kill()
