"""Offline generation: the same front as the server's, without HTTP."""

import asyncio
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from numbers import Integral
from os import PathLike
from typing import Any, Self

from relight.config.sampling import SamplingParams
from relight.config.settings import EngineSettings, build_settings
from relight.errors import EngineError, InvalidRequestError, UnavailableError
from relight.front import results
from relight.front.background import BackgroundFront
from relight.front.generation import Delta, Prompt
from relight.front.progress import progress_bar
from relight.front.results import RequestOutput

PromptInput = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in an engine process of its own. Each engine flag of `relight serve` is a keyword, with underscores."""

    def __init__(self, model: str | PathLike[str], **settings: Any) -> None:
        self._background = BackgroundFront(build_settings(EngineSettings, {"model": model, **settings}))
        self._front = self._background.front
        self._request_ids = count()
        self._close = weakref.finalize(self, self._background.close)

    def generate(
        self, prompts: PromptInput | Sequence[PromptInput], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Completes one prompt or many, and returns the results in their order.

        A prompt is a string, `{"prompt": text}` or `{"prompt_token_ids": ids}`. `sampling_params` is one object or
        one for each prompt; without it, the model's generation_config.json gives the defaults.
        """
        many: list[Any] = list(prompts) if _is_list(prompts) else [prompts]
        if many and isinstance(many[0], Integral) and _is_list(prompts):
            many = [many]
        return self._run(self._front.intake.prompts([_source(each) for each in many]), sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to one conversation or many, through the model's chat template."""
        if not _is_list(messages):
            raise InvalidRequestError("messages must be a list of objects with a role and a content.", "messages")
        conversations: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prompts = [
            self._front.intake.chat_prompt(
                each, add_generation_prompt=add_generation_prompt, variables=chat_template_kwargs
            )
            for each in conversations
        ]
        return self._run(prompts, sampling_params, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._front.intake.sampling_defaults)

    def close(self) -> None:
        """Ends the engine and frees its memory. This also happens when the object is dropped, and at exit."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, prompts: list[Prompt], given: Params, show_progress: bool) -> list[RequestOutput]:
        given = self.get_default_sampling_params() if given is None else given
        each = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(params, SamplingParams) for params in each):
            raise InvalidRequestError(
                f"sampling_params must be one SamplingParams, or one for each of the {len(prompts)} prompts.",
                "sampling_params",
            )
        # Copying checks them again, in case the caller has changed a field.
        requests = [(prompt, dataclasses.replace(params)) for prompt, params in zip(prompts, each, strict=True)]
        with progress_bar("Generating", shown=show_progress) as report:
            return self._background.run(self._complete_all(requests, report))

    async def _complete_all(
        self, requests: list[tuple[Prompt, SamplingParams]], report: Callable[[int, int], None]
    ) -> list[RequestOutput]:
        tasks = [asyncio.create_task(self._complete(str(next(self._request_ids)), *request)) for request in requests]
        try:
            report(0, len(tasks))
            for done, task in enumerate(asyncio.as_completed(tasks), 1):
                await task
                report(done, len(tasks))
            return [task.result() for task in tasks]
        finally:
            for each in tasks:
                each.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _complete(self, request_id: str, prompt: Prompt, params: SamplingParams) -> RequestOutput:
        """A prompt that fails by itself must not cost a long job its other results."""
        choices, generation, failure = [Delta(index) for index in range(params.n)], None, None
        try:
            generation = self._front.generate(request_id, [prompt], params)
            await generation.collect(choices)
        except UnavailableError:
            raise
        except EngineError as error:
            failure = str(error)
        finally:
            if generation:
                generation.cancel()
        return results.request_output(self._front.intake.tokenizer, request_id, prompt, params, choices, failure)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _source(prompt: Any) -> str | list[int]:
    if isinstance(prompt, Mapping):
        if others := sorted(map(str, prompt.keys() - {"prompt", "prompt_token_ids"})):
            raise InvalidRequestError(f"relight does not support {', '.join(others)} in a prompt.", "prompt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if not (isinstance(prompt, str) or _is_list(prompt)):
        raise InvalidRequestError('A prompt is a string, {"prompt": text} or {"prompt_token_ids": ids}.', "prompt")
    return prompt if isinstance(prompt, str) else list(prompt)
