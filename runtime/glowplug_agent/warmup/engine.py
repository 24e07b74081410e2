"""The facts about a running engine from which its plan is made."""

import asyncio
import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from glowplug_agent.api.status import EngineSummary
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Client, Request, RequestError
from glowplug_agent.engine.plugin_link import EngineProcesses
from glowplug_agent.engine.plugin_reports import Limits, Settings
from glowplug_agent.engine.vllm_metrics import read_metrics
from glowplug_agent.warmup.dialect import Dialect
from glowplug_agent.warmup.probe_request import smallest_requests

# What the sampler may hold for each logit at once: 16-bit logits, and three 32-bit copies and a mask.
BYTES_PER_LOGIT = 16
# What a layer holds for each token, by the model's width. Llama's MLP and residuals come to 27.
BYTES_PER_HIDDEN_UNIT = 32


@dataclass(frozen=True)
class Engine:
    """A running vLLM's models, tasks, limits and free GPU memory."""

    version: str
    models: tuple[str, ...]
    adapters: tuple[str, ...]
    tasks: tuple[str, ...]
    max_model_len: int
    limits: Limits
    tools: bool = True
    tokenizer: bool = True
    # Whether workers report, so that batches, compiles and memory can be measured.
    measured: bool = False
    cores: int = 1
    port: int | None = None
    cpu: bool = False
    token_id_kernels: bool = False
    # Whether every rank can launch the LoRA kernels with no adapter. One that did not might hang the rest.
    warms_absent_adapters: bool = False
    prompt_embeds: str = ""
    # On the tightest rank: what a step may allocate, and what vLLM measured its largest step to need.
    room_bytes: int | None = None
    peak_bytes: int = 0
    sequences_per_request: int = 1024
    dialect: Dialect = field(default_factory=Dialect)
    # Where each adapter was loaded from, if vLLM says.
    adapter_paths: Mapping[str, str] = field(default_factory=dict)

    @property
    def model(self) -> str:
        return self.models[0]

    @property
    def short_prompt(self) -> str | list[int]:
        return requests.TEXT if self.tokenizer and self.max_model_len > 16 else [0]

    @property
    def max_admitted(self) -> int:
        """The most requests per core that vLLM queues before it answers 503. Its limit is for all cores."""
        limit = self.limits.max_queued_requests
        return sys.maxsize if limit is None else max(1, limit // self.cores)

    @property
    def max_batch(self) -> int:
        return min(self.limits.max_num_seqs, self.limits.max_num_batched_tokens, self.max_admitted)

    @property
    def needed_bytes(self) -> int:
        """The GPU memory that the largest step needs: vLLM's measure, or else an estimate."""
        logits = self.max_batch * self.limits.vocab_size * BYTES_PER_LOGIT
        activations = self.limits.max_num_batched_tokens * self.limits.hidden_size * BYTES_PER_HIDDEN_UNIT
        return self.peak_bytes or max(logits, activations)

    def summary(self) -> EngineSummary:
        return EngineSummary(
            version=self.version,
            models=[*self.models, *self.adapters],
            tasks=list(self.tasks),
            max_model_len=self.max_model_len,
            max_num_seqs=self.limits.max_num_seqs if self.measured else None,
            port=self.port,
            plugin=self.measured,
        )


async def _list_models(client: Client, settings: Settings | None) -> list[dict[str, Any]]:
    while True:
        try:
            return list(json.loads(await client.get("/v1/models"))["data"])
        except RequestError as error:
            if settings and settings.model and (error.is_refusal or error.status == 403):
                return [{"id": settings.model, "max_model_len": settings.max_model_len}]
            if error.status is not None:
                raise
            await asyncio.sleep(0.05)


def _with_adapters(engine: Engine, listed: Sequence[Mapping[str, Any]]) -> Engine:
    paths = {model["id"]: model.get("root") or "" for model in listed if model.get("parent")}
    return replace(engine, adapters=tuple(paths), adapter_paths=paths)


async def relearn_adapters(client: Client, engine: Engine, settings: Settings | None) -> Engine:
    return _with_adapters(engine, await _list_models(client, settings))


def ranks_of(members: EngineProcesses, settings: Settings | None) -> int:
    """How many workers the pod's engines have on any node, and in a leader those of remote engines too.

    A Rust front end reports no settings.
    """
    if settings:
        return ((members.is_leader and settings.all_engines) or settings.engines) * settings.world_size
    return sum({worker.engine: worker.world_size for worker in members.workers}.values())


async def learn(
    client: Client, members: EngineProcesses, settings: Settings | None, own: Sequence[Request] = ()
) -> Engine:
    """Gathers the facts. It first waits for vLLM to listen, which comes just after the plugin reports."""
    listed = await _list_models(client, settings)
    bases = [model for model in listed if not model.get("parent")]
    await members.command("prepare")
    workers = members.workers
    rooms = [worker.room_bytes for worker in workers if worker.room_bytes is not None]
    engine = Engine(
        version=settings.version if settings else await _version(client),
        models=tuple(model["id"] for model in bases),
        adapters=(),
        tasks=tuple(settings.tasks) if settings else await _tasks(client, bases[0]["id"], own),
        max_model_len=bases[0]["max_model_len"],
        limits=settings.limits if settings else workers[0].limits if workers else await _guess_limits(client),
        tools=settings.tools if settings else True,
        tokenizer=settings.tokenizer if settings else True,
        measured=bool(workers),
        cores=len({worker.engine for worker in workers}) or 1,
        port=settings.port if settings else None,
        cpu=any(worker.device == "cpu" for worker in workers),
        token_id_kernels=any(worker.token_id_kernels for worker in workers)
        and (settings is None or settings.token_id_requests),
        warms_absent_adapters=0 < ranks_of(members, settings) <= sum(w.absent_adapter for w in workers),
        room_bytes=min(rooms, default=None),
        peak_bytes=max((worker.engine_peak_bytes for worker in workers), default=0),
    )
    if settings:
        dialect = Dialect(sampling_mask=settings.sampling_mask, encoder_only=settings.encoder_only)
        engine = replace(
            engine,
            dialect=dialect,
            sequences_per_request=settings.sequences_per_request,
            prompt_embeds=settings.prompt_embeds,
        )
    return _with_adapters(engine, listed)


async def _version(client: Client) -> str:
    with contextlib.suppress(RequestError, ValueError, KeyError):
        return str(json.loads(await client.get("/version"))["version"])
    return "unknown"


async def _guess_limits(client: Client) -> Limits:
    with contextlib.suppress(RequestError):
        return Limits(speculative=bool(read_metrics(await client.get("/metrics"), "vllm:spec_decode")))
    return Limits()


async def _tasks(client: Client, model: str, own: Sequence[Request]) -> tuple[str, ...]:
    """Finds the model's task without the plugin, by trying each kind of request until one is accepted."""
    denials = []
    for task, smallest in smallest_requests(model, own).items():
        try:
            await client.send(smallest)
        except RequestError as error:
            if error.is_denial:
                denials.append(error)
            elif not error.is_refusal:
                raise
        else:
            return (task,)
    if denials:
        raise denials[0]
    return ()
