"""What vLLM compiles: where it keeps the results, what they depend on, and whether it found them."""

from pathlib import Path
from typing import Any

from glowplug_plugin.vllm_hooks import device_of, limits

_SAMPLER_SETTINGS = ("logprobs_mode", "logits_processors", "generation_config", "override_generation_config")
_NO_HIT = ("miss", "bypass")


def cache_root() -> Path:
    from vllm import envs

    return Path(envs.VLLM_CACHE_ROOT)


def cache_keys(worker: Any) -> tuple[Any, Any]:
    """Returns what tells one model's kernels from another's, and what decides which a request launches."""
    import torch
    import vllm

    try:
        from vllm.compilation.caching import aot_compile_hash_factors as compile_key
    except ImportError:
        compile_key = str  # Up to 0.11.

    config, model = worker.vllm_config, worker.vllm_config.model_config
    gpu = torch.cuda.get_device_properties(device_of(worker)) if device_of(worker).type == "cuda" else None
    # torch.compile's key leaves out the sampler's settings.
    configuration = [
        compile_key(config),
        {name: getattr(model, name, None) for name in _SAMPLER_SETTINGS},
        gpu and [gpu.name, gpu.multi_processor_count],
    ]
    shape = [model.architectures, model.get_hidden_size(), model.get_vocab_size(), model.dtype]
    layout = [model.quantization, config.parallel_config.world_size, gpu and [gpu.major, gpu.minor]]
    return [vllm.__version__, shape, layout], configuration


def sampler_facts(worker: Any) -> dict[str, Any] | None:
    """What `vllm_rehearsal` needs. None unless the worker has the sampler that it knows, on an NVIDIA GPU."""
    import torch

    model = worker.vllm_config.model_config
    is_known = type(worker.model_runner).__module__.startswith("vllm.v1.worker.gpu.")
    if not (is_known and model.runner_type == "generate" and torch.version.cuda):
        return None
    gpu = torch.cuda.get_device_properties(device_of(worker))
    return limits(worker.vllm_config) | {
        "dtype": str(model.dtype).removeprefix("torch."),
        "capability": 10 * gpu.major + gpu.minor,
        "processors": gpu.multi_processor_count,
    }


def model_compile() -> str:
    """Whether torch.compile `Built` or `Loaded` the model's graphs. Some models are traced either way."""
    from torch._dynamo.utils import counters
    from vllm.compilation.counter import compilation_counter

    graphs = counters["aot_autograd"] + counters["inductor"]
    if any(graphs[f"{cache}_cache_{result}"] for cache in ("autograd", "fxgraph") for result in _NO_HIT):
        return "Built"
    uses = (
        "num_inductor_compiles",
        "num_aot_compiles",
        "num_aot_artifacts_loaded",
        "num_compiled_artifacts_loaded",
    )
    return "Loaded" if any(getattr(compilation_counter, name, 0) for name in uses) else ""
