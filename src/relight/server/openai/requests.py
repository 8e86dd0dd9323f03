"""The bodies of completion and chat requests. Unknown fields are ignored."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from relight.config.sampling import MAX_LOGPROBS, SamplingParams
from relight.errors import InvalidRequestError

MAX_PROMPTS = 1024
MAX_SEQUENCES = 4096  # prompts times n

# Fields of OpenAI's or vLLM's that would change the reply but that relight can't honour, each with the values that
# ask for nothing. Ignoring one would give a reply that only looks right.
_UNSUPPORTED: dict[str, list[object]] = {
    "allowed_token_ids": [],
    "audio": [],
    "bad_words": [[]],
    "best_of": [1],
    "cache_salt": [],
    "chat_template": [],
    "continue_final_message": [False],
    "documents": [[]],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "logit_bias": [{}],
    "logits_processors": [[]],
    "logprob_token_ids": [],
    "min_tokens": [0],
    "modalities": [["text"]],
    "priority": [0],
    "prompt_embeds": [],
    "reasoning_effort": ["none"],
    "response_format": [{"type": "text"}],
    "return_prompt_text": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "structured_outputs": [],
    "suffix": [""],
    "thinking_token_budget": [-1],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    "web_search_options": [],
}

TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


def refuse_unsupported(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            raise InvalidRequestError(f"relight does not support {name}.", name)


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationRequest(Struct, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    # SamplingParams checks the ranges of these, and gives the defaults where the model gives none.
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    max_tokens: int | None = None

    def _sampling_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        if self.stream_options and not self.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        if self.prompt_logprobs is not None and self.stream:
            raise InvalidRequestError("prompt_logprobs can't be streamed.", "prompt_logprobs")
        shared = set(GenerationRequest.__struct_fields__) & set(SamplingParams.__dataclass_fields__)
        given = {name: value for name in shared if (value := getattr(self, name)) is not None}
        return SamplingParams(**{**defaults, **given, **own})


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int = 16
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.max_tokens < (0 if self.echo else 1):
            raise InvalidRequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
        echoed = self.logprobs if self.echo else None
        scored = max((count for count in (echoed, self.prompt_logprobs) if count is not None), default=None)
        return self._sampling_params(defaults, logprobs=self.logprobs, prompt_logprobs=scored)

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        if len(token_ids) == len(self.prompt):
            return [token_ids]
        if token_ids:
            raise InvalidRequestError("prompt mixes token ids with whole prompts.", "prompt")
        if len(self.prompt) > MAX_PROMPTS or len(self.prompt) * (self.n or 1) > MAX_SEQUENCES:
            raise InvalidRequestError(
                f"prompt may list at most {MAX_PROMPTS} prompts, and prompts times n may be at most {MAX_SEQUENCES}.",
                "prompt",
            )
        return [item for item in self.prompt if not isinstance(item, int)]


class ChatRequest(GenerationRequest, kw_only=True):
    messages: list[dict[str, Any]]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def in_own_terms(self, error: InvalidRequestError) -> InvalidRequestError:
        """The front speaks of a prompt and of max_tokens, whatever the request called them."""
        if error.param == "max_tokens" and self.max_completion_tokens:
            name = "max_completion_tokens"
            return InvalidRequestError(str(error).replace("max_tokens", name), name)
        return InvalidRequestError(str(error), "messages") if error.param == "prompt" else error

    def sampling_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._sampling_params(
            defaults,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
