"""Times speculative decoding against plain decoding, on natural prompts, and checks that the tokens are the same.

python benchmarks/speculation.py MODEL [DRAFT]

Both engines are loaded, and take turns on each prompt. A reply that loops is left out, because it is trivial to guess.
"""

import calendar
import colorsys
import inspect
import shlex
import sys
import textwrap
import time

from relight import LLM, SamplingParams

EDITS = [
    (colorsys.rgb_to_hls, "Rename the variables maxc and minc to brightest and darkest"),
    (textwrap.indent, "Rename the parameter prefix to margin"),
    (calendar.monthrange, "Rename the variable ndays to day_count"),
    (shlex.quote, "Add type annotations"),
]
TASKS = {
    "editing code": [
        f"```python\n{inspect.getsource(function)}```\n{wish} in this function. Reply with the whole function."
        for function, wish in EDITS
    ],
    "chat": [
        "Why is the sky blue?",
        "I have a job interview tomorrow and I am nervous. What should I do tonight?",
        "Explain the difference between a process and a thread.",
        "Write a short story about a lighthouse keeper.",
    ],
}
GREEDY = SamplingParams(temperature=0, max_tokens=200)
LOOP_TOKENS = 12


def loops(token_ids: list[int]) -> bool:
    runs = [tuple(token_ids[at : at + LOOP_TOKENS]) for at in range(len(token_ids) - LOOP_TOKENS)]
    return len(set(runs)) < 0.9 * len(runs)


def reply(llm: LLM, prompt: str) -> tuple[list[int], float]:
    """The prompt is cached first, so that the time is that of decoding."""
    messages = [{"role": "user", "content": prompt}]
    llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False)
    started = time.perf_counter()
    (result,) = llm.chat(messages, GREEDY, use_tqdm=False)
    return list(result.outputs[0].token_ids), time.perf_counter() - started


def main(model: str, draft: str = "") -> None:
    config = {"model": draft} if draft else {"method": "ngram"}
    with LLM(model, speculative_config={"method": "none"}) as plain, LLM(model, speculative_config=config) as guessing:
        for task, prompts in TASKS.items():
            counted = tokens = plain_seconds = guessing_seconds = 0
            for prompt in prompts:
                (expected, slow), (got, fast) = reply(plain, prompt), reply(guessing, prompt)
                if got != expected:
                    sys.exit(f"The tokens differ for {prompt!r}.")
                if not loops(got):
                    counted, tokens = counted + 1, tokens + len(got)
                    plain_seconds, guessing_seconds = plain_seconds + slow, guessing_seconds + fast
            print(
                f"{task}: {counted} of {len(prompts)} replies, {tokens} tokens;",
                f"{tokens / plain_seconds:.1f} tokens/s plain, {tokens / guessing_seconds:.1f} guessing,",
                f"ratio {plain_seconds / guessing_seconds:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
