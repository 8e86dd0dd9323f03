"""Every setting, with its type, default and help. The command line and `LLM(...)` derive from these."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, structs

from relight.api.parameters.structured import StructuredDefaults, read_structured_defaults
from relight.encoding import ALL_ROUNDINGS, Arithmetic, Float
from relight.errors import StartupError
from relight.settings.images import background_of, most_images
from relight.settings.parsers import ReasoningParser, ToolCallParser
from relight.settings.pooling import PoolerOverrides, read_pooler_overrides
from relight.settings.speculation import Speculation, read_speculation

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_RANKS = Meta(ge=1, le=256)
SIZE = {"reads": "size"}  # marks the settings that also take 32k or 4G
_JSON = {"reads": "json"}  # those that also take JSON text
_LEVEL = {"reads": "level"}  # and those that take a log level in any of its spellings


class EngineSettings(Struct, frozen=True, kw_only=True):
    # Each heading of --help, by the first setting under it.
    headings: ClassVar[dict[str, str]] = {
        "model": "Model",
        "chat_template": "Replies",
        "runner": "Embedding and scoring",
        "language_model_only": "Images",
        "max_model_len": "Memory",
        "max_num_seqs": "Scheduling",
        "enable_lora": "LoRA",
        "kernels": "Kernels",
        "tensor_parallel_size": "Parallelism",
        "max_restarts": "Recovery",
    }

    model: Annotated[str, Meta(description="a name on the Hugging Face hub, a folder, or a GGUF file")]
    revision: Annotated[str | None, Meta(description="the hub branch, tag or commit")] = None
    tokenizer: Annotated[
        str | None, Meta(description="a hub name or a folder whose tokenizer and template replace the model's")
    ] = None
    tokenizer_revision: Annotated[str | None, Meta(description="the tokenizer's branch, tag or commit")] = None
    download_dir: Annotated[str | None, Meta(description="a folder in place of the Hugging Face cache")] = None
    hf_token: Annotated[
        str | bool | None, Meta(description="a token for the hub (default: $HF_TOKEN, or that of `hf auth login`)")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any], Meta(description="values that replace those in config.json", extra=_JSON)
    ] = {}
    model_impl: Annotated[
        Literal["auto", "relight", "vllm", "transformers"],
        Meta(description="whose code runs the model: auto is relight's (also called vllm), or else Transformers'"),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Meta(description="let a model on Transformers' code run its repository's Python files, in the engine")
    ] = False
    code_revision: Annotated[str | None, Meta(description="the revision of that code, which must be --revision")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"], Meta(description="dummy gives random weights, for sizing")
    ] = "auto"
    quantization: Annotated[
        Literal[
            "int8",
            "int4",
            "fp8",
            "awq",
            "awq_marlin",
            "gptq",
            "gptq_marlin",
            "compressed-tensors",
            "gguf",
            "mxfp4",
            "modelopt",
            "modelopt_fp4",
            "bitsandbytes",
        ]
        | None,
        Meta(
            description="int8, int4 or fp8 quantizes a 16-bit checkpoint while loading; a quantized one needs no flag"
        ),
    ] = None
    dtype: Annotated[
        Literal["auto", "half", "float16", "bfloat16", "float", "float32"],
        Meta(
            description="on a GPU, the precision of all arithmetic. On a CPU, that of the KV cache: auto is 16 bits, "
            "and float32 also keeps all products in float32"
        ),
    ] = "auto"

    chat_template: Annotated[str | None, Meta(description="a Jinja file or text, in place of the model's")] = None
    tool_call_parser: Annotated[
        ToolCallParser,
        Meta(description="any of vLLM's names for how a model writes tool calls; auto learns it from the model"),
    ] = "auto"
    reasoning_parser: Annotated[
        ReasoningParser,
        Meta(description="none, or any of vLLM's names for how a model marks reasoning; auto learns it"),
    ] = "auto"
    structured_outputs_config: Annotated[
        dict[str, Any],
        Meta(description="disable_any_whitespace or disable_additional_properties for all requests", extra=_JSON),
    ] = {}
    generation_config: Annotated[
        str, Meta(description="where sampling defaults come from: auto is the model, vllm is nowhere, or a folder")
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], Meta(description="defaults that replace those; max_new_tokens is then a limit", extra=_JSON)
    ] = {}
    max_logprobs: Annotated[
        int, Meta(description="the most alternatives for a token's log-probability; -1 for no limit", ge=-1, le=2**31)
    ] = 20
    seed: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        Meta(description="seeds the requests that bring no seed (default: new at each start of a server, and else 0)"),
    ] = None

    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Meta(description="pooling embeds or classifies; auto follows the model's files"),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"], Meta(description="a pooling task other than the model's own")
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any],
        Meta(description="pooling_type, use_activation or dimensions, in place of the model's", extra=_JSON),
    ] = {}

    language_model_only: Annotated[bool, Meta(description="take only text, and leave the vision tower unloaded")] = (
        False
    )
    mmproj: Annotated[
        str | None, Meta(description="the file with a GGUF model's tower (default: the one beside it)")
    ] = None
    limit_mm_per_prompt: Annotated[
        dict[str, Any], Meta(description='the most images in a request, as in {"image": 4}', extra=_JSON)
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], Meta(description="settings of the image processor, such as max_pixels", extra=_JSON)
    ] = {}
    media_io_kwargs: Annotated[
        dict[str, Any], Meta(description="image.rgba_background_color is put behind transparent pixels", extra=_JSON)
    ] = {}
    allowed_media_domains: Annotated[
        list[str], Meta(description="the only hosts to fetch images from (default: any with a public address)")
    ] = []
    allowed_local_media_path: Annotated[str | None, Meta(description="a folder whose images requests may name")] = None

    max_model_len: Annotated[
        Count | Literal["auto"] | None,
        Meta(description="tokens in a prompt plus its output (default: the model's limit, or what fits)", extra=SIZE),
    ] = None
    allow_long_max_model_len: Annotated[
        bool, Meta(description="allow a context beyond the one that the model was trained for")
    ] = False
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3", "float16", "bfloat16"],
        Meta(description="fp8 halves the KV cache; auto follows --dtype"),
    ] = "auto"
    kv_cache_memory_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2**46)] | None,
        Meta(description="the most that the KV cache may grow to (default on a CPU: half the free memory)", extra=SIZE),
    ] = None
    cpu_kvcache_space: Annotated[
        float, Meta(description="on a CPU, the GiB that the KV cache may grow to, if so much is free", ge=0, le=65536)
    ] = 0
    gpu_memory_utilization: Annotated[
        float, Meta(description="the share of a GPU's memory to take, unless --kv-cache-memory-bytes is given")
    ] = 0.92
    block_size: Annotated[
        Annotated[int, Meta(ge=16, le=1024, multiple_of=16)] | None,
        Meta(description="tokens in a KV block (default: 16, or more for a model with a large recurrent state)"),
    ] = None
    enable_prefix_caching: Annotated[bool, Meta(description="compute a shared prefix only once")] = True
    swap_space: Annotated[
        Annotated[float, Meta(ge=0, le=65536)] | None,
        Meta(description="GiB of the host for each GPU's cached blocks (default: up to a quarter of what is free)"),
    ] = None
    kv_cache_dir: Annotated[
        str | None,
        Meta(description="a folder in which cached blocks outlive the server"),
    ] = None
    kv_cache_dir_size: Annotated[
        int, Meta(description="the most that they may take there", ge=1, le=2**50, extra=SIZE)
    ] = 20 << 30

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
    spare_engine: Annotated[bool, Meta(description="keep a second process waiting, so that recovery is quicker")] = True
    crash_report_dir: Annotated[
        str | None, Meta(description="where crash reports go (default: ~/.local/state/relight/crashes)")
    ] = None
    crash_report_tokens: Annotated[
        bool, Meta(description="put the failing batch's tokens in crash reports, which `relight replay` needs")
    ] = False

    def __post_init__(self) -> None:
        read_speculation(self.speculative_config)
        read_structured_defaults(self.structured_outputs_config)
        read_pooler_overrides(self.pooler_config)
        if self.kv_cache_dir and not self.enable_prefix_caching:
            raise StartupError("--kv-cache-dir needs prefix caching, which --no-enable-prefix-caching has turned off.")
        most_images(self.limit_mm_per_prompt)
        try:
            background_of(self.media_io_kwargs)
        except ValueError as error:
            raise StartupError(f"--media-io-kwargs can't be used: {error}.") from None
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise StartupError(f"--convert {self.convert} needs --runner pooling or auto.")

    def for_whole_sequences(self) -> "EngineSettings":
        return structs.replace(self, enable_chunked_prefill=False, enable_prefix_caching=False)

    def repeatable(self) -> "EngineSettings":
        """These settings with a fixed seed, so that a script or a job repeats its results. Servers don't use this."""
        return structs.replace(self, seed=self.seed or 0)

    @property
    def structured_defaults(self) -> StructuredDefaults:
        return read_structured_defaults(self.structured_outputs_config)

    @property
    def most_images(self) -> int:
        return 0 if self.language_model_only else most_images(self.limit_mm_per_prompt)

    @property
    def pooler_overrides(self) -> PoolerOverrides:
        return read_pooler_overrides(self.pooler_config)

    @property
    def speculation(self) -> Speculation | None:
        return read_speculation(self.speculative_config)

    @property
    def roundings(self) -> frozenset[Arithmetic]:
        """How products may round their inputs."""
        return frozenset() if self.dtype in ("float", "float32") else ALL_ROUNDINGS

    @property
    def widest_floats(self) -> Float:
        """The float type for quantized weights that must be dequantized, as when a rank's slice can't keep their
        groups.
        """
        return "float16" if self.roundings else "float32"


class ServerSettings(Struct, frozen=True, kw_only=True):
    headings: ClassVar[dict[str, str]] = {"host": "Server", "served_model_name": "Requests"}

    host: Annotated[str, Meta(description="the address to listen on; 0.0.0.0 is every interface")] = "127.0.0.1"
    port: Annotated[int, Meta(description="the port to listen on; 0 picks a free one", ge=0, le=65535)] = 8000
    uds: Annotated[str | None, Meta(description="a Unix socket to listen on, in place of those two")] = None
    replace: Annotated[bool, Meta(description="take over from your server at that address, once this one is ready")] = (
        False
    )
    detach: Annotated[bool, Meta(description="return once the server is ready, and leave it running")] = False
    root_path: Annotated[str, Meta(description="the path under which a proxy shows the server")] = ""
    http_timeout_keep_alive: Annotated[
        int, Meta(description="seconds that a connection stays open between requests", ge=0, le=10**6)
    ] = 5
    disable_fastapi_docs: Annotated[bool, Meta(description="serve no /openapi.json")] = False
    disable_page: Annotated[bool, Meta(description="serve no page at /")] = False
    max_waiting_seqs: Annotated[Count, Meta(description="queued sequences, beyond which requests get a 429")] = 4096
    shutdown_timeout: Annotated[
        float, Meta(description="seconds that running requests get to finish after SIGTERM or Ctrl-C", ge=0, le=1e6)
    ] = 30
    memory_limit: Annotated[
        Annotated[int, Meta(ge=1, le=2**50)] | None,
        Meta(
            description="what all models together may take of the host or of a GPU (default: what is free)", extra=SIZE
        ),
    ] = None

    served_model_name: Annotated[
        list[str], Meta(description="names that requests may use; replies carry the first (default: MODEL)")
    ] = []
    skip_model_name_validation: Annotated[bool, Meta(description="let any other name mean the model too")] = False
    lora_modules: Annotated[
        list[str], Meta(description='adapters that requests may name as their model: NAME=PATH, or {"name", "path"}')
    ] = []
    default_chat_template_kwargs: Annotated[
        dict[str, Any], Meta(description="variables for the chat template, unless a request sets them", extra=_JSON)
    ] = {}
    exclude_tools_when_tool_choice_none: Annotated[
        bool, Meta(description="leave the tools out of the prompt when tool_choice is none")
    ] = False
    stream_interval: Annotated[
        int, Meta(description="tokens in each chunk of a stream, unless its request says", ge=1, le=4096)
    ] = 1
    enable_force_include_usage: Annotated[bool, Meta(description="put usage in every chunk of every stream")] = False
    return_tokens_as_token_ids: Annotated[
        bool, Meta(description="name tokens as token_id:N in log-probabilities, unless a request says")
    ] = False
    enable_sleep_mode: Annotated[
        bool, Meta(description="let clients free the model's memory with /sleep, until /wake_up")
    ] = False
    idle_timeout: Annotated[
        float,
        Meta(description="seconds without a request, after which a model is unloaded until its next", ge=0, le=1e9),
    ] = 0


class AccessSettings(Struct, frozen=True, kw_only=True):
    headings: ClassVar[dict[str, str]] = {"api_key": "Access"}

    api_key: Annotated[list[str], Meta(description="keys that clients must send one of")] = []
    allowed_hosts: Annotated[
        list[str], Meta(description="more Host names for a server on loopback without a key; * for any", extra=_JSON)
    ] = []
    allowed_origins: Annotated[
        list[str], Meta(description="web origins that may call the server (CORS); * for any", extra=_JSON)
    ] = []
    allowed_methods: Annotated[list[str], Meta(description="their methods (default: any)", extra=_JSON)] = []
    allowed_headers: Annotated[list[str], Meta(description="their headers (default: any)", extra=_JSON)] = []
    allow_credentials: Annotated[bool, Meta(description="let them send cookies; never with *")] = False
    trust_request_chat_template: Annotated[bool, Meta(description="let a request bring its own chat template")] = False
    allow_runtime_lora_updating: Annotated[
        bool,
        Meta(description="let clients load and unload adapters by their paths"),
    ] = False
    ssl_certfile: Annotated[str | None, Meta(description="a PEM certificate chain, to serve HTTPS")] = None
    ssl_keyfile: Annotated[str | None, Meta(description="its private key, if that is in another file")] = None
    ssl_ca_certs: Annotated[str | None, Meta(description="the authorities that sign clients' certificates")] = None
    ssl_cert_reqs: Annotated[
        int, Meta(description="a client's certificate is 0 not asked for, 1 optional, or 2 required", ge=0, le=2)
    ] = 0
    ssl_ciphers: Annotated[str | None, Meta(description="an OpenSSL cipher list, for TLS 1.2")] = None
    enable_ssl_refresh: Annotated[bool, Meta(description="read those files again when they change")] = False


class LogSettings(Struct, frozen=True, kw_only=True):
    headings: ClassVar[dict[str, str]] = {"log_format": "Logs and traces"}

    log_format: Annotated[Literal["text", "json"], Meta(description="json gives one object a line")] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        Meta(description="the least that is logged", extra=_LEVEL),
    ] = "info"
    log_stats_interval: Annotated[float, Meta(description="seconds between throughput lines, while busy", ge=0)] = 10
    disable_log_stats: Annotated[bool, Meta(description="no throughput lines")] = False
    disable_uvicorn_access_log: Annotated[bool, Meta(description="no line for each request")] = False
    disable_access_log_for_endpoints: Annotated[
        str, Meta(description="more paths that get no line, with commas between them")
    ] = ""
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"],
        Meta(description="warning or above also turns off the line for each request", extra=_LEVEL),
    ] = "info"
    enable_log_requests: Annotated[bool, Meta(description="log each prompt and its sampling settings")] = False
    enable_log_outputs: Annotated[bool, Meta(description="also log each reply")] = False
    max_log_len: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="the most characters or tokens of either to log")
    ] = None
    otlp_traces_endpoint: Annotated[
        str | None, Meta(description="an OpenTelemetry collector, which gets a span for each request")
    ] = None
