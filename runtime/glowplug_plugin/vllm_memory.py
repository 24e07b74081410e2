"""The size of the caches that vLLM fills as it serves. They are bounded, so their growth is no leak.

These run on a reporter's thread while vLLM changes the caches. So they take no lock, copy a dict in one
call, and never look an item up, which would change the order of eviction.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# An encoder's output is a view of its batch's tensor, which stays until the whole batch is evicted.
VIEW_FACTOR = 2


class Fill(NamedTuple):
    """What a cache holds, and the most that it should, in bytes. What is beyond that counts as a leak."""

    held: int
    capacity: int


def report(fills: Iterable[Fill]) -> dict[str, int]:
    """Adds up a process's caches in host memory. An empty one is taken to be unused."""
    used = [fill for fill in fills if fill.held > 0]
    return {
        "host_bytes": int(sum(min(fill) for fill in used)),
        "host_capacity_bytes": int(sum(fill.capacity for fill in used)),
    }


def _at(owner: Any, path: str) -> Any:
    """Follows a dotted path. None if this engine, or this version, has no such thing."""
    return functools.reduce(lambda found, name: getattr(found, name, None), path.split("."), owner)


def _processor_cache(cache: Any) -> Iterator[Fill]:
    if (ring := _at(cache, "_shm_cache.ring_buffer")) is not None:
        # The end counts on as the ring wraps. A page that was written once stays in memory.
        yield Fill(ring.data_buffer_end, ring.data_buffer_size)
    # A sender only mirrors the sizes of the items that the engine core holds.
    elif (items := _at(cache, "_cache")) is not None and "Sender" not in type(cache).__name__:
        yield Fill(items.currsize, items.maxsize)


def of_server(client: Any) -> dict[str, int]:
    paths = ("renderer._mm_processor_cache", "renderer._mm_processor_only_cache")
    return report(fill for path in paths for fill in _processor_cache(_at(client, path)))


def of_core(core: Any) -> dict[str, int]:
    fills = list(_processor_cache(_at(core, "mm_receiver_cache")))
    manager = _at(core, "structured_output_manager")
    for backend in list((_at(manager, "backends") or {}).values()) or [_at(manager, "backend")]:
        # Of the grammar backends, only xgrammar tells its size. A limit of -1 means none.
        if isinstance(limit := _at(backend, "compiler.cache_limit_bytes"), int) and limit > 0:
            fills.append(Fill(backend.compiler.get_cache_size_bytes(), limit))
    return report(fills)


def encoder_cache_tokens(core: Any) -> int | None:
    """The bound that the scheduler keeps the workers' encoder outputs to."""
    size = _at(core, "scheduler.encoder_cache_manager.cache_size")
    return size if isinstance(size, int) else None


def _storages(tensors: Iterable[Any]) -> dict[int, int]:
    """The bytes behind these tensors, by address. Views share theirs."""
    return {each.data_ptr(): each.nbytes() for each in (tensor.untyped_storage() for tensor in tensors)}


class WorkerCaches:
    """A worker's encoder outputs, which are on its device, and its LoRA adapters in host memory."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._token_bytes = 0
        self._before: dict[int, int] = {}
        self._adapter_bytes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def before_sample(self) -> None:
        """Only the outputs that are there both before and after a sample are surely in it."""
        self._before = self._encoder_outputs()

    def after_sample(self) -> dict[str, int]:
        held = sum(size for address, size in self._encoder_outputs().items() if address in self._before)
        encoder = Fill(held, self._encoder_capacity() if held else 0)
        if self._worker.model_runner.device.type == "cpu":
            return report([encoder, self._adapters()])
        return {"device_bytes": min(encoder), **report([self._adapters()])}

    def _encoder_outputs(self) -> dict[int, int]:
        cache = _at(self._worker, "model_runner.encoder_cache")
        outputs = getattr(cache, "encoder_outputs", cache) or {}
        # Early versions keep a dict for each request.
        tensors = [each for each in outputs.copy().values() if hasattr(each, "untyped_storage") and len(each)]
        self._token_bytes = max([self._token_bytes, *(each.nbytes // len(each) for each in tensors)])
        return _storages(tensors)

    @property
    def bytes_per_encoder_token(self) -> int:
        return VIEW_FACTOR * self._token_bytes

    def _encoder_capacity(self) -> int:
        # vLLM raises the configured size to that of the largest item, which is no longer than the context.
        # Only the engine core knows the result, so the agent lowers this bound to that.
        config = self._worker.vllm_config
        tokens: int = max(config.scheduler_config.encoder_cache_size, config.model_config.max_model_len)
        return tokens * self.bytes_per_encoder_token

    def _adapters(self) -> Fill:
        cache = _at(self._worker, "model_runner.lora_manager._adapter_manager._registered_adapters")
        sizes = [self._size_of(adapter) for adapter in (_at(cache, "_Cache__data") or {}).copy().values()]
        return Fill(sum(sizes), max(sizes) * cache.maxsize) if sizes else Fill(0, 0)

    def _size_of(self, adapter: Any) -> int:
        if adapter not in self._adapter_bytes:
            # A packed layer has a list of matrices, with None for a part that the adapter leaves alone.
            parts = [part for layer in adapter.loras.copy().values() for part in (layer.lora_a, layer.lora_b)]
            tensors = (each for part in parts for each in (part if isinstance(part, list) else [part]))
            on_host = (each for each in tensors if each is not None and each.device.type == "cpu")
            self._adapter_bytes[adapter] = sum(_storages(on_host).values())
        return self._adapter_bytes[adapter]
