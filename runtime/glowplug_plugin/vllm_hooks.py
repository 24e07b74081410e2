"""The hooks into vLLM. Supporting another vLLM is a change to this file and the other `vllm_*` ones."""

import collections
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from glowplug_plugin import safe_hooks

Callback = Callable[..., object]
HEADLESS_ENV = "GLOWPLUG_HEADLESS"
# Set in the multi-port mode, to the number of the pod's ranks.
PORTS_ENV = "GLOWPLUG_PORTS"
# A chat template can be a flag's value, and a report has a size limit.
MAX_WORD = 200

# The worker's methods after which torch's cache is empty, or sized for something else.
FLUSHING = ("sleep", "wake_up", "discard", "reload_weights", "finish_weight_update")
# The engine core's methods that stop or start scheduling. A level-0 sleep reaches no worker.
PAUSING = ("sleep", "wake_up", "pause_scheduler", "resume_scheduler")
# The worker's methods that take GPU memory as it starts.
STARTING = ("load_model", "determine_available_memory", "initialize_from_config", "compile_or_warm_up_model")


@dataclass(frozen=True)
class Holdings:
    """What vLLM says that it holds, in bytes."""

    weights: int
    kv_cache: int
    # The extensible KV cache is mapped by vLLM itself, so torch's counters never show it.
    kv_cache_in_torch: bool
    # By sleep mode's tag: what torch still counts although it has left the device.
    asleep: Mapping[str, int] = field(default_factory=dict)


def _after_any(owner: Any, names: tuple[str, ...], callback: Callback) -> None:
    for name in names:
        if hasattr(owner, name):
            safe_hooks.after(owner, name, callback)


def ports() -> int:
    return int(os.environ.get(PORTS_ENV, "1"))


def _queue_limit(scheduler: Any, name: str) -> int | None:
    """A limit for the whole pod. In the multi-port mode, each rank has a queue of its own."""
    limit: int | None = getattr(scheduler, name, None)
    return limit and limit * ports()


def limits(config: Any) -> dict[str, Any]:
    model, scheduler, lora = config.model_config, config.scheduler_config, config.lora_config
    media = model.multimodal_config
    return {
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_queued_requests": _queue_limit(scheduler, "max_num_queued_reqs"),
        "max_queued_tokens": _queue_limit(scheduler, "max_num_queued_tokens"),
        "hidden_size": model.get_hidden_size(),
        "max_logprobs": model.max_logprobs,
        "vocab_size": model.get_vocab_size(),
        "resident_adapters": (lora.max_cpu_loras or lora.max_loras) if lora else 0,
        "pipeline_stages": config.parallel_config.pipeline_parallel_size,
        "thinking": bool(getattr(getattr(config, "reasoning_config", None), "enabled", False)),
        "speculative": config.speculative_config is not None,
        "images": bool(media and media.get_limit_per_prompt("image")),
    }


def command_line() -> list[str]:
    """vLLM's command line. The processes that it spawns inherit `sys.argv`."""
    return [word[:MAX_WORD] for word in sys.argv]


# The engine core


def on_core(callback: Callback, failed: Callback) -> None:
    from vllm.v1.engine.core import EngineCore

    # Plugins load inside EngineCore.__init__, too late to wrap that. It calls this method next.
    safe_hooks.watch(
        EngineCore, "_initialize_kv_caches", returned=lambda args, _: callback(args[0]), raised=failed
    )


def on_pause_or_resume(core: Any, callback: Callback) -> None:
    _after_any(core, PAUSING, callback)


def is_asleep(core: Any) -> bool:
    # The scheduler is made just after the hook above.
    return hasattr(core, "scheduler") and bool(core.is_sleeping())


# The worker


def on_worker(callback: Callback, failed: Callback) -> None:
    """Calls back with the worker instance. Hook that, not its class: subclasses skip `super()`."""
    base = importlib.import_module("vllm.v1.worker.worker_base")
    if not hasattr(base, "WorkerWrapperBase"):
        base = importlib.import_module("vllm.worker.worker_base")  # Up to 0.11.
    wrapper = base.WorkerWrapperBase
    safe_hooks.watch(wrapper, "init_device", returned=lambda args, _: callback(args[0].worker), raised=failed)


def on_start(worker: Any, ended: Callable[[str], object], failed: Callback) -> None:
    """Calls `ended` with the name of each stage of the start."""
    for name in STARTING:
        safe_hooks.watch(worker, name, raised=failed)
    safe_hooks.after(worker, "load_model", lambda *_: ended("weights"))
    safe_hooks.watch(worker, "compile_or_warm_up_model", before=lambda: ended("profile"))


def on_graphs(worker: Any, before: Callable[[], object], taken: Callable[[int], object]) -> None:
    """Calls `taken` with vLLM's own measure of the graphs. The last capture is the one that stays."""
    safe_hooks.watch(
        worker.model_runner, "capture_model", before=before, returned=lambda _, size: taken(size or 0)
    )


def on_captured(worker: Any, callback: Callback) -> None:
    safe_hooks.after(worker, "compile_or_warm_up_model", callback)


def on_flush(worker: Any, callback: Callback) -> None:
    _after_any(worker, FLUSHING, callback)


def on_step(worker: Any, before: Callable[[dict[str, int]], None], failed: Callback) -> None:
    """Calls `before` with each request's tokens by id, on the thread and stream that serve. The hot path."""
    execute, sample = worker.execute_model, getattr(worker, "sample_tokens", None)

    def execute_model(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            before(scheduler_output.num_scheduled_tokens)
        except Exception as error:
            safe_hooks.record("execute_model", error)
        try:
            return execute(scheduler_output, *args, **kwargs)
        except Exception as error:
            safe_hooks.attempt("failed step", failed, error)
            raise

    def sample_tokens(*args: Any, **kwargs: Any) -> Any:
        try:
            return sample(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            safe_hooks.attempt("failed step", failed, error)
            raise

    worker.execute_model = execute_model
    if sample is not None:
        worker.sample_tokens = sample_tokens


def device_of(worker: Any) -> Any:
    return worker.model_runner.device


def accelerator_name(worker: Any) -> str:
    """The device's model, if torch tells it. Unlike NVML's name, torch's also tells a MIG slice's size."""
    device = device_of(worker)
    ask = getattr(getattr(sys.modules.get("torch"), device.type, None), "get_device_name", None)
    return str(ask(device)) if ask else ""


def output_streams(worker: Any) -> list[Any]:
    """The streams on which results are copied out. Prompt logprobs of mixed widths allocate there."""
    names = ("output_copy_stream", "async_output_copy_stream")
    streams = (getattr(worker.model_runner, name, None) for name in names)
    return [stream for stream in streams if stream is not None]


def holdings(worker: Any) -> Holdings:
    runner = worker.model_runner
    if (extensible := getattr(runner, "extensible_kv_cache", None)) is not None:
        kv_cache = extensible.physical_bytes
    else:
        # Layers share storage, and a state-space layer has a list of tensors.
        layers = (layer if isinstance(layer, list | tuple) else [layer] for layer in runner.kv_caches)
        storages = (tensor.untyped_storage() for layer in layers for tensor in layer if tensor.is_cuda)
        kv_cache = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    asleep: collections.Counter[str] = collections.Counter()
    cumem = sys.modules.get("vllm.device_allocator.cumem")
    if pools := cumem and cumem.CuMemAllocator.instance:
        for data in list(pools.pointer_to_data.values()):
            asleep[data.tag] += data.handle[1] * getattr(data, "is_asleep", False)
    return Holdings(int(runner.model_memory_usage), int(kv_cache), extensible is None, asleep)


def worker_facts(worker: Any) -> dict[str, Any]:
    """Returns the part of a worker's report that is fixed once its graphs are captured."""
    parallel = worker.vllm_config.parallel_config
    sampler = getattr(worker.model_runner, "sampler", None)
    return {
        # With a dense model, `data_parallel_rank` is 0 in every engine.
        "engine": getattr(parallel, "data_parallel_index", parallel.data_parallel_rank),
        "rank": worker.rank,
        "world_size": parallel.world_size,
        "device": str(device_of(worker)),
        "command": command_line(),
        "headless": _is_headless(parallel),
        "graphs": _graphs(worker),
        "token_id_kernels": hasattr(sampler, "logprob_token_ids_state"),
        "engine_peak_bytes": _transient_peak(worker),
        "limits": limits(worker.vllm_config),
    }


def _is_headless(parallel: Any) -> bool:
    # Ray starts its workers itself. In a LeaderWorkerSet, the API server is in the pod of index 0.
    follows = os.environ.get("LWS_WORKER_INDEX", "0") != "0"
    return HEADLESS_ENV in os.environ or (follows and parallel.distributed_executor_backend == "ray")


def _graphs(worker: Any) -> str:
    from vllm.compilation.counter import compilation_counter

    if compilation_counter.num_cudagraph_captured:
        return "Captured"
    config = worker.vllm_config
    mode = getattr(config.compilation_config.cudagraph_mode, "name", "NONE")
    wanted = device_of(worker).type == "cuda" and not config.model_config.enforce_eager and mode != "NONE"
    return "Missing" if wanted else "Off"


def _transient_peak(worker: Any) -> int:
    """vLLM's own measure of what a step allocates. It takes none under --kv-cache-memory-bytes."""
    cache = getattr(worker.model_runner, "extensible_kv_cache", None)
    if cache is not None:
        return int(cache.reserved_headroom_bytes)
    # The versions that have `total_consumed` count the graphs' pool in the peak. No step allocates that.
    graphs = getattr(worker, "cudagraph_memory_estimate", 0) if hasattr(worker, "total_consumed") else 0
    return max(0, int(getattr(worker, "peak_activation_memory", 0) - graphs))
