"""Every setting, with its type, default and help. The command line and `LLM(...)` derive from these."""

import difflib
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Integral
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Meta, Struct

from relight.config.encoding import ALL_ROUNDINGS, Arithmetic, Float
from relight.config.inert import is_inert
from relight.config.speculation import Speculation, read_speculation
from relight.errors import StartupError

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_RANKS = Meta(ge=1, le=256)
SIZE = {"size": True}  # marks the settings that also take 32k or 4G
_JSON = {"json": True}  # and those that also take JSON text


class EngineSettings(Struct, frozen=True, kw_only=True):
    """Model and engine"""

    model: Annotated[str, Meta(description="a name on the Hugging Face hub, a folder, or a GGUF file")]
    revision: Annotated[str | None, Meta(description="the hub branch, tag or commit")] = None
    tokenizer: Annotated[
        str | None, Meta(description="a hub name or a folder whose tokenizer and template replace the model's")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any], Meta(description="values that replace those in config.json", extra=_JSON)
    ] = {}
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"], Meta(description="dummy gives random weights, for sizing")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf"] | None,
        Meta(
            description="int8, int4 or fp8 quantizes a 16-bit checkpoint while loading; a quantized one needs no flag"
        ),
    ] = None
    chat_template: Annotated[str | None, Meta(description="a Jinja file or text, in place of the model's")] = None
    tool_call_parser: Annotated[
        Literal[
            "auto", "hermes", "llama3_json", "llama4_json", "mistral", "granite", "qwen3_coder", "qwen3_xml", "pythonic"
        ],
        Meta(description="how the model writes tool calls; auto goes by the chat template"),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "none", "deepseek_r1", "qwen3"],
        Meta(description="how the model marks its reasoning; auto goes by the chat template"),
    ] = "auto"
    max_logprobs: Annotated[
        int, Meta(description="the most alternatives for a token's log-probability; -1 for no limit", ge=-1, le=2**31)
    ] = 20
    seed: Annotated[int, Meta(description="seeds the requests that bring no seed", ge=-(2**63), le=2**63 - 1)] = 0
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
        Meta(
            description="on a GPU, the precision of all arithmetic. On a CPU, that of the KV cache: auto is float16, "
            "and float32 also keeps all products in float32"
        ),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "float16", "bfloat16"],
        Meta(description="fp8 halves the KV cache; auto follows --dtype"),
    ] = "auto"
    max_model_len: Annotated[
        Count | Literal["auto"] | None,
        Meta(description="tokens in a prompt plus its output (default: the model's limit, or what fits)", extra=SIZE),
    ] = None
    max_num_seqs: Annotated[
        Count | None, Meta(description="sequences that run at once (default: 128, or 256 on a GPU)")
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None,
        Meta(
            description="the most tokens in one step (default: 512, 4096 on a GPU, or the context without chunked "
            "prefill)",
            extra=SIZE,
        ),
    ] = None
    block_size: Annotated[int, Meta(description="tokens in a KV block", ge=16, le=1024, multiple_of=16)] = 16
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2**46)] | None,
        Meta(description="the most that the KV cache may grow to (default on a CPU: half the free memory)", extra=SIZE),
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(description="the share of a GPU's memory to take, unless --kv-cache-memory-bytes is given")
    ] = 0.92
    enable_prefix_caching: Annotated[bool, Meta(description="compute a shared prefix only once")] = True
    enable_chunked_prefill: Annotated[bool, Meta(description="spread a long prompt over several steps")] = True
    speculative_config: Annotated[
        dict[str, Any],
        Meta(
            description='guesses tokens ahead: {"method": "ngram" (default on a CPU) or "none"}, or {"model": DRAFT}',
            extra=_JSON,
        ),
    ] = {}
    enable_lora: Annotated[bool, Meta(description="let requests use LoRA adapters")] = False
    max_loras: Annotated[int, Meta(description="different adapters in one batch", ge=1, le=1024)] = 4
    max_lora_rank: Annotated[int, Meta(description="the highest rank that an adapter may have", ge=1, le=1024)] = 16
    kernels: Annotated[
        Literal["auto", "native", "triton", "torch"],
        Meta(description="the back end; auto is native on a CPU, triton on an NVIDIA GPU, and else torch"),
    ] = "auto"
    device: Annotated[
        str, Meta(description="cpu, or a torch device such as cuda:0; auto is an NVIDIA GPU if there is one")
    ] = "auto"
    enforce_eager: Annotated[bool, Meta(description="use no CUDA graphs")] = False
    batch_invariant: Annotated[
        bool, Meta(description="give the same bits in any batch on a GPU too, as the CPU always does")
    ] = False
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="CPU threads for each rank's kernels (default: its share of the physical cores)"),
    ] = None
    tensor_parallel_size: Annotated[int, _RANKS, Meta(description="ranks that share each layer")] = 1
    pipeline_parallel_size: Annotated[int, _RANKS, Meta(description="stages that share the layers")] = 1
    data_parallel_size: Annotated[int, _RANKS, Meta(description="replicas of the whole model, behind one port")] = 1
    enable_expert_parallel: Annotated[
        bool, Meta(description="give each rank whole experts, rather than a slice of every one")
    ] = False
    disable_custom_all_reduce: Annotated[
        bool, Meta(description="join CPU ranks on one host through torch.distributed, rather than shared memory")
    ] = False
    distributed_executor_backend: Annotated[
        Literal["mp", "uni", "ray"], Meta(description="ray places the ranks on a Ray cluster; the others, on this host")
    ] = "mp"
    max_restarts: Annotated[
        int, Meta(description="engine restarts in a row, with no progress between them, before giving up", ge=0)
    ] = 5
    crash_report_dir: Annotated[
        str | None, Meta(description="where crash reports go (default: ~/.local/state/relight/crashes)")
    ] = None
    crash_report_tokens: Annotated[
        bool, Meta(description="put the failing batch's tokens in crash reports, which `relight replay` needs")
    ] = False

    def __post_init__(self) -> None:
        read_speculation(self.speculative_config)

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config)

    @property
    def roundings(self) -> frozenset[Arithmetic]:
        """How products may round their inputs."""
        return frozenset() if self.dtype in ("float", "float32") else ALL_ROUNDINGS

    @property
    def widest_floats(self) -> Float:
        """What codes become if they can't stay codes."""
        return "float16" if self.roundings else "float32"


class ServerSettings(Struct, frozen=True, kw_only=True):
    """Server"""

    host: Annotated[str, Meta(description="the address to listen on; 0.0.0.0 is every interface")] = "127.0.0.1"
    port: Annotated[int, Meta(description="the port to listen on; 0 picks a free one", ge=0, le=65535)] = 8000
    served_model_name: Annotated[
        list[str], Meta(description="names that requests may use; replies carry the first (default: MODEL)")
    ] = []
    lora_modules: Annotated[
        list[str], Meta(description='adapters that requests may name as their model: NAME=PATH, or {"name", "path"}')
    ] = []
    max_waiting_seqs: Annotated[Count, Meta(description="queued sequences, beyond which requests get a 429")] = 4096
    shutdown_timeout: Annotated[
        float, Meta(description="seconds that running requests get to finish after SIGTERM or Ctrl-C", ge=0, le=1e6)
    ] = 30
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="variables for the chat template, unless a request sets them", extra=_JSON)
    ] = {}
    exclude_tools_when_tool_choice_none: Annotated[
        bool, Meta(description="leave the tools out of the prompt when tool_choice is none")
    ] = False


class AccessSettings(Struct, frozen=True, kw_only=True):
    """Access"""

    api_key: Annotated[list[str], Meta(description="keys that clients must send one of (default: $VLLM_API_KEY)")] = []
    allowed_hosts: Annotated[
        list[str], Meta(description="more Host names for a server on loopback without a key; * for any", extra=_JSON)
    ] = []
    allowed_origins: Annotated[
        list[str], Meta(description="web origins that may call the server (CORS); * for any", extra=_JSON)
    ] = []
    allowed_methods: Annotated[list[str], Meta(description="their methods (default: any)", extra=_JSON)] = []
    allowed_headers: Annotated[list[str], Meta(description="their headers (default: any)", extra=_JSON)] = []
    allow_credentials: Annotated[bool, Meta(description="let them send cookies")] = False
    trust_request_chat_template: Annotated[bool, Meta(description="let a request bring its own chat template")] = False
    allow_runtime_lora_updating: Annotated[
        bool,
        Meta(description="let clients load and unload adapters by their paths (or $VLLM_ALLOW_RUNTIME_LORA_UPDATING)"),
    ] = False
    ssl_certfile: Annotated[str | None, Meta(description="a PEM certificate chain, to serve HTTPS")] = None
    ssl_keyfile: Annotated[str | None, Meta(description="its private key, if that is in another file")] = None
    ssl_ca_certs: Annotated[str | None, Meta(description="the authorities that sign clients' certificates")] = None
    ssl_cert_reqs: Annotated[
        int, Meta(description="a client's certificate is 0 not asked for, 1 optional, or 2 required", ge=0, le=2)
    ] = 0
    ssl_ciphers: Annotated[str | None, Meta(description="an OpenSSL cipher list, for TLS 1.2")] = None


Settings = TypeVar("Settings", bound=Struct)


def build_settings(kind: type[Settings], values: Mapping[str, object]) -> Settings:
    """Checks values from flags or keywords. Numbers and booleans may come as text, and None is the default."""
    fields = {field.name: field.type for field in msgspec.structs.fields(kind)}
    checked = {}
    for name, value in values.items():
        if is_inert(name, value):
            continue
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            raise StartupError(f"There is no setting {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        if value is None and name != "model":
            continue
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, Integral) and not isinstance(value, bool):
            value = int(value)
        if name == "quantization" and value in ("None", "none", ""):
            continue
        if name == "max_model_len" and value in (-1, "-1"):
            value = "auto"
        annotation = fields[name]
        if isinstance(value, str) and annotation.__metadata__[-1].extra == SIZE and value != "auto":
            value = _parse_size(name, value)
        if annotation.__metadata__[-1].extra == _JSON:
            value = _parse_json(name, value)
        try:
            checked[name] = msgspec.convert(value, annotation, strict=False)
        except msgspec.ValidationError as error:
            reason = f"use one of {', '.join(choices)}" if (choices := _choices(annotation)) else error
            if get_origin(get_args(annotation)[0]) is dict and not isinstance(value, dict):
                reason = 'give a JSON object, like {"key": "value"}'
            raise StartupError(f"{flag(name)} can't be {value!r}: {reason}.") from None
    return kind(**checked)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _choices(annotation: Any) -> tuple[str, ...]:
    """Empty unless the setting is one of a few words, or None."""
    base = get_args(annotation)[0]
    kinds = [base] if get_origin(base) is Literal else [each for each in get_args(base) if each is not type(None)]
    return get_args(kinds[0]) if len(kinds) == 1 and get_origin(kinds[0]) is Literal else ()


def _parse_size(name: str, text: str) -> int:
    """Reads 32k as 32,000 and 32K as 32,768, and likewise m, g and t."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)([kmgtKMGT]?)", text.strip())
    if not match or ("." in match[1] and not match[2]):
        raise StartupError(f"{flag(name)} can't be {text!r}: give a whole number, or a size such as 32k or 4G.")
    number, unit = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(Decimal(number) * (1024 if unit.isupper() else 1000) ** power)


def _parse_json(name: str, value: object) -> object:
    """A list may also come as several values, and an IPv6 address among them is not JSON."""
    text = value[0] if isinstance(value, list) and len(value) == 1 else value
    if not isinstance(text, str) or not re.match(r'\s*(\{|\[\s*["\'\]*])', text):
        return value
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{flag(name)} can't be {text!r}: {error}.") from None
