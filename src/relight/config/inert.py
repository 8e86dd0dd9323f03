"""vLLM's settings that relight takes without effect, because at these values they can't change a result."""

from relight.errors import StartupError

# These are on or off, and relight behaves the same either way.
SWITCHES = (
    "disable_log_stats",
    "enable_auto_tool_choice",
    "enable_prompt_tokens_details",
    "enable_request_id_headers",
    "enable_server_load_tracking",
    "trust_remote_code",
)
# Each with the values that it may have, or with none if it may have any.
VALUES: dict[str, tuple[str, ...]] = {
    "chat_template_content_format": ("auto", "string"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (),
    "guided_decoding_backend": (),
    "lora_dtype": (),
    "max_cpu_loras": (),
    "runner": ("auto", "generate"),
    "scheduling_policy": ("fcfs", "priority"),
    "swap_space": (),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
}
# These are taken only when they ask for nothing.
_UNSET = ("skip_tokenizer_init",)


def is_inert(name: str, value: object) -> bool:
    """Raises if it is one of them, but asks for what relight can't do."""
    if name in _UNSET and value:
        raise StartupError(f"relight does not support {name}.")
    if value is not None and (allowed := VALUES.get(name)) and str(value) not in allowed:
        raise StartupError(f"relight supports {name} only as {' or '.join(allowed)}, not {value!r}.")
    return name in SWITCHES or name in VALUES or name in _UNSET
