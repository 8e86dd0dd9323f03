"""Servers whose engines fail on cue, and the requests that must come through unchanged."""

import json
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from tests.support.server import Server, wait_until

POISON = 300  # no ordinary prompt starts with this token
LONG = {"max_tokens": 150, "ignore_eos": True, "seed": 1}
# One request for each feature that keeps state from token to token. A new feature adds its own here, and every
# fault test then covers it.
FEATURES = {
    "greedy": ("/v1/completions", LONG | {"prompt": [10] * 5, "temperature": 0}),
    "sampled": ("/v1/completions", LONG | {"prompt": [11] * 40, "top_k": 50, "top_p": 0.9, "min_p": 0.01}),
    "penalties": (
        "/v1/completions",
        LONG | {"prompt": [12, 13], "repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 0.5},
    ),
    "choices": ("/v1/completions", LONG | {"prompt": [14] * 20, "n": 3, "logprobs": 2}),
    "scored prompt": ("/v1/completions", LONG | {"prompt": list(range(15, 300)), "echo": True, "logprobs": 1, "n": 2}),
    # Each token's text might begin one of these, so some is always being held back.
    "held-back text": ("/v1/completions", LONG | {"prompt": [16], "stop": [f"{char}\0\0\0" for char in "\ufffdaeiou"]}),
    "restricted": (
        "/v1/completions",
        LONG
        | {"prompt": [17], "ignore_eos": False, "min_tokens": 150, "logit_bias": {"1": 100, "66": 2}}
        | {"allowed_token_ids": [1, 66, 67, 68], "bad_words": ["ab", "cca"]},
    ),
    "grammar": ("/v1/completions", LONG | {"prompt": [18], "guided_regex": "([a-f]é\\d){900}"}),
    "best of": ("/v1/completions", LONG | {"prompt": [19], "best_of": 2}),
    "beams": (
        "/v1/chat/completions",
        LONG | {"messages": [{"role": "user", "content": "beams"}], "use_beam_search": True, "n": 2},
    ),
    "chat": (
        "/v1/chat/completions",
        LONG | {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 2},
    ),
}


class Faults:
    """Writes the rules that injection/sitecustomize.py follows."""

    def __init__(self):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder, self._ids = Path(self._scratch.name), count()
        self.injector = str(Path(__file__).parent / "injection")
        path = os.pathsep.join(filter(None, [self.injector, os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"TEST_FAULTS": str(self.folder), "PYTHONPATH": path}
        self.clear()

    def set(self, action, place="forward", **conditions):
        self._rule = {"id": next(self._ids), "do": action, "in": place, **conditions}
        self._write([self._rule])

    def clear(self):
        self._write([])

    def wait_until_fired(self):
        wait_until((self.folder / f"fired-{self._rule['id']}").exists, f"the fault {self._rule}")

    def _write(self, rules):
        (self.folder / "new.json").write_text(json.dumps(rules))
        (self.folder / "new.json").replace(self.folder / "rules.json")


class FaultyServer(Server):
    def __init__(self, model, *flags, faults=None, **options):
        self.faults = faults or Faults()
        self.reports = self.faults.folder / "reports"
        self._pool = ThreadPoolExecutor(64)
        flags = ("--crash-report-dir", self.reports, "--max-num-batched-tokens", 64, *flags)
        super().__init__(model, *flags, env=self.faults.environment, **options)

    def __exit__(self, *_):
        super().__exit__()
        self._pool.shutdown()

    @property
    def incidents(self):
        return self.log.count(" failed: ")

    def start(self, path, body):
        """Returns a future for the transcript."""
        return self._pool.submit(self._transcript_through_incidents, self.send(path, body))

    def _transcript_through_incidents(self, connection):
        """A reply may outlast several engines, and each takes its time to start. So an incident renews the patience."""
        incidents = 0
        while True:
            try:
                connection.sock.recv(1, socket.MSG_PEEK)
                break
            except TimeoutError:
                assert self.incidents > incidents, f"gave up waiting for a reply:\n{self.log}"
                incidents = self.incidents
        return transcript(connection)

    def start_features(self):
        """Starts every feature, streamed and not. Returns a function that waits for their transcripts."""
        futures = {
            (name, stream): self.start(
                path, body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})
            )
            for name, (path, body) in FEATURES.items()
            for stream in (True, False)
        }
        return lambda: {key: future.result() for key, future in futures.items()}

    def signal_mid_stream(self, number, position=60):
        """Returns, like start_features, once the signal has been sent in the middle of a step."""
        self.faults.set("hold", position=position, prompts=[10], once=True)
        transcripts = self.start_features()
        self.faults.wait_until_fired()
        self.engine().send_signal(number)
        return transcripts


def events_of(content):
    """A reply that isn't a stream is one event."""
    if content.startswith("{"):
        return [json.loads(content)]
    data = [line.removeprefix("data: ") for line in content.split("\n") if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"]


def transcript(connection):
    """The status, and each choice's pieces in order, and then whatever else the reply held."""
    response = connection.getresponse()
    events = events_of(content := response.read().decode())
    connection.close()
    assert not content.startswith(("data: ", ": ")) or content.endswith("data: [DONE]\n\n")
    result = {"status": response.status}
    for event in events:
        for choice in event.get("choices", []):
            result.setdefault(choice["index"], []).append(choice)
        if "usage" in event:  # how much was cached depends on what ran before
            result["usage"] = (event["usage"]["prompt_tokens"], event["usage"]["completion_tokens"])
        if "error" in event:
            result["error"] = event["error"]
    return result
