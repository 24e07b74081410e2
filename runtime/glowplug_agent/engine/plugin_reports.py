"""What the plugin reports from each vLLM process. The agent installs the plugin, so the two always match."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SecretStr, TypeAdapter, model_validator

from glowplug_agent.api import unwarmable
from glowplug_agent.api.status import Accounted, Graphs, Kernels, MemorySplit, Sample
from glowplug_agent.api.unwarmable import Obstacle


class Limits(BaseModel):
    """vLLM's limits on a step. The defaults, used when there is no plugin, are safe for any engine."""

    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    max_queued_requests: int | None = None
    max_queued_tokens: int | None = None
    hidden_size: int = 0
    max_logprobs: int = 20
    vocab_size: int = 8000
    resident_adapters: int = 1
    pipeline_stages: int = 1
    speculative: bool = False
    images: bool = False
    thinking: bool = False
    # How many items of each modality, such as `audio`, a prompt may have. Only an API server knows.
    media: dict[str, int] = {}


class _WithCommand(BaseModel):
    """Looks up the reported `command` in the table of obstacles. It may hold a key, so it is not kept."""

    obstacle: Obstacle | None = None

    @model_validator(mode="before")
    @classmethod
    def _look_up(cls, given: Any) -> Any:
        found = unwarmable.find(given.get("command", ())) if isinstance(given, dict) else None
        return given | {"obstacle": found} if found else given


class Connector(BaseModel):
    """One of the engine's KV connectors. `bidirectional` is NIXL's `bidirectional_kv_xfer`."""

    name: str
    bidirectional: bool = False


class Listener(_WithCommand):
    """How an API server, Python's or Rust's, takes requests."""

    host: str
    port: int
    tls: bool
    refused_flag: str = Field(
        default_factory=lambda read: read["obstacle"].flag if read.get("obstacle") else ""
    )
    api_key: SecretStr
    # How many ports the pod's servers have. Each of several has one engine core behind it.
    ports: int = 1
    # The `X-data-parallel-rank` of the pod's first core. Python counts the local cores, and Rust all of them.
    first_rank: int = 0


class Settings(Listener):
    """How vLLM's Python API server was started."""

    version: str
    connectors: list[Connector] = []
    tasks: list[str]
    tools: bool
    tokenizer: bool
    # How many API servers, engine cores, and workers for each core this pod has.
    servers: int
    engines: int
    ranks: int
    # Workers for each core, those on other nodes included.
    world_size: int
    # The engine cores that it sends to, those on other nodes included. 0 if it has only the pod's.
    all_engines: int = 0
    token_id_requests: bool
    limits: Limits
    # `--return-sampling-mask`, under which every request needs a top-k and a temperature.
    sampling_mask: bool = False
    # It runs a multimodal encoder for other instances, and generates no token.
    encoder_only: bool = False
    # What `/v1/models` says too, unless a middleware closes that route.
    model: str = ""
    max_model_len: int = 0
    # The most prompts, or the highest `n`, that one request may have.
    sequences_per_request: int = 1024
    # Under `--enable-prompt-embeds`, a value for that field. Only torch can write one.
    prompt_embeds: str = ""


class Envelope(BaseModel):
    """The fields of every report. They arrive even if the plugin failed to make the rest."""

    id: str
    answered: int
    errors: list[str]
    # The caches of this process alone. A worker's sample gets those of the whole container.
    accounted: Accounted | None = None
    # Set by a group's leader: the node that the process runs on. 0 is the agent's own.
    node: int = 0


class ServerReport(Envelope):
    role: Literal["server"]
    settings: Settings
    requests: int
    # When each stage of the start ended. The key `process` is when the process began.
    times: dict[str, float] = {}
    # Requests in flight, ever received, and answered with a server error.
    open: int = 0
    begun: int = 0
    failed: int = 0
    # Time since its event loop last ran.
    stuck_seconds: float = 0


class RustReport(Envelope):
    """From the Python process beside a Rust front end, which loads no plugin itself."""

    role: Literal["rust"]
    settings: Listener
    times: dict[str, float] = {}


class CoreReport(Envelope):
    role: Literal["core"]
    asleep: bool
    pauses: int
    encoder_cache_tokens: int | None = None
    # Unfinished requests, and finished ones whose KV blocks a connector still holds.
    open: int = 0
    held: int = 0
    connectors: list[Connector] = []


class StartReport(Envelope):
    """The stage that a worker is in, until its graphs are captured and its own reports begin."""

    role: Literal["start"]
    stage: Literal["weights", "profile", "capture"]


class Compile(BaseModel):
    number: int
    name: str
    seconds: float
    built: bool | None = None
    compiler: str = ""


class RecordsReport(BaseModel):
    """What a worker has made of the records that earlier starts left beside the compile caches."""

    loading: bool = False
    # The sweeps whose kernels are all loaded.
    covered: list[str] = []
    # How long the first start of this configuration took. None unless its caches are here.
    first_start_seconds: float | None = None
    # Why records cannot be read or written, with the remedy.
    problem: str = ""


class ArenaReport(BaseModel):
    """The result of allocating an arena. `pinned` means that a live tensor kept the old one in place."""

    size_bytes: int
    peak_bytes: int
    wanted_bytes: int
    pinned: bool = False
    setting: str = ""

    @property
    def short_of_memory(self) -> bool:
        return self.size_bytes < self.peak_bytes and not (self.pinned or self.setting)


class WorkerReport(Envelope, _WithCommand):
    """The report of a worker. Its `since_mark` fields are reset by the `mark` command."""

    role: Literal["worker"]
    engine: int
    rank: int
    device: str
    graphs: Graphs
    token_id_kernels: bool
    engine_peak_bytes: int
    limits: Limits
    largest_batch: int
    batch_since_mark: int
    flushes: int
    compiles: int
    recent_compiles: list[Compile]
    arenas: int
    arena: ArenaReport | None
    crash: str
    # What a step could allocate when the warm-up began.
    room_bytes: int | None
    sample: Sample
    steps: int = 0
    # The model of its GPU or CPU. Empty if it is not known.
    device_name: str = ""
    # During a sweep: the largest step of the warm-up's requests alone, and the steps shared with others.
    own_batch_since_mark: int = 0
    shared_steps: int = 0
    # The most tokens of one step, also during a sweep.
    tokens_since_mark: int | None = None
    # Whether it can launch the LoRA kernels with no adapter.
    absent_adapter: bool = False
    headless: bool = False
    # The most memory that a token of the encoder cache may hold.
    bytes_per_encoder_token: int = 0
    # The ranks of its engine, those on other nodes included.
    world_size: int = 0
    times: dict[str, float] = {}
    memory: MemorySplit | None = None
    limit_bytes: int | None = None
    kernels: Kernels | None = None
    model_compile: str = ""
    # Compilers that are in use, and whose builds or loads cannot all be seen.
    unseen_compilers: list[str] = []
    records: RecordsReport = Field(default_factory=RecordsReport)

    @property
    def label(self) -> str:
        rank = f"engine {self.engine}, rank {self.rank}" if self.engine else f"rank {self.rank}"
        return f"{rank} (node {self.node})" if self.node else rank


REPORT: TypeAdapter[Envelope] = TypeAdapter(
    Annotated[
        ServerReport | RustReport | CoreReport | StartReport | WorkerReport, Field(discriminator="role")
    ]
)
