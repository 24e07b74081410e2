"""Suggests a setting when measured memory is clearly tight or wasted, and otherwise nothing."""

import math
from dataclasses import dataclass

from glowplug_agent.api.config import Step
from glowplug_agent.api.status import STALE_SECONDS, Growth, Outcome, Trend, Worker
from glowplug_agent.api.status import Status as Report
from glowplug_agent.warmup.messages import size
from glowplug_cli.status.model import Suggestion, own_ranks
from glowplug_plugin.arena import MARGIN

MIB, GIB = 1 << 20, 1 << 30
# Exact, where `--gpu-memory-utilization` means something else in each way that vLLM sizes its cache.
KV_FLAG = "--kv-cache-memory-bytes"
# Left free for what torch does not allocate, and for cached blocks that a step cannot use.
RESERVE_BYTES = GIB + 512 * MIB
KV_STEP_BYTES = 256 * MIB
# vLLM's own defaults leave up to a tenth of the GPU free.
WASTED_SHARE = 0.1
# A CUDA context and its libraries take less than this. More is probably another process.
OWN_OUTSIDE_BYTES = 3 * GIB
# A smaller rise in a floor is noise.
GROWTH_BYTES = 64 * MIB
HOST_TIGHT_SHARE = 0.9
HOST_MARGIN = 1.25


@dataclass(frozen=True)
class _Gpu:
    total: int
    free: int
    kv: int
    batch: int
    # What a full step may need, and what one may have.
    need: int
    room: int
    # The largest KV cache that leaves `need` and the reserve.
    best_kv: int
    is_tight: bool
    has_room_to_give: bool


def _is_growing(growth: Growth | None) -> bool:
    """Whether memory may be leaking. No setting fixes that, and the figures are about to change."""
    return growth is not None and growth.steady_bytes > GROWTH_BYTES


def _gpu(worker: Worker, max_batch: int) -> _Gpu | None:
    now, then = (sample and sample.allocator for sample in (worker.sample, worker.baseline))
    memory, arena, limit, batch = worker.memory, worker.arena, worker.limit_bytes, worker.largest_batch
    if not (now and then and memory and arena and limit and batch > 0 and memory.kv_cache_bytes > 0):
        return None
    trend = worker.trend or Trend()
    if worker.age_seconds > STALE_SECONDS or _is_growing(trend.live) or _is_growing(trend.outside):
        return None
    peak = max(arena.peak_bytes, now.allocated_peak_bytes - now.allocated_bytes)
    # At worst a step's need grows in proportion to its batch.
    need = int(peak * MARGIN * max(1, max_batch / batch))
    room = max(0, limit - now.reserved_bytes + memory.cached_bytes)
    best_kv = memory.kv_cache_bytes + memory.free_bytes + memory.cached_bytes - need - RESERVE_BYTES
    ran_out = now.retries > then.retries or now.ooms > then.ooms
    of_others = now.device_used_bytes - (now.process_used_bytes or now.device_used_bytes)
    is_shared = of_others > GIB or memory.outside_torch_bytes > OWN_OUTSIDE_BYTES
    return _Gpu(
        total=now.device_total_bytes,
        free=memory.free_bytes,
        kv=memory.kv_cache_bytes,
        batch=batch,
        need=need,
        room=room,
        best_kv=best_kv // KV_STEP_BYTES * KV_STEP_BYTES,
        is_tight=arena.short_of_memory or (ran_out and room < peak * MARGIN),
        has_room_to_give=not (ran_out or arena.problem or is_shared),
    )


def _flag_size(count: int) -> str:
    """Writes a size for a vLLM flag, where a capital letter is a power of two."""
    return f"{count // GIB}G" if count % GIB == 0 else f"{count // MIB}M"


def _kv_cache(gpu: _Gpu, *, tight: bool) -> Suggestion:
    value, change = _flag_size(gpu.best_kv), (gpu.best_kv - gpu.kv) / gpu.kv
    if tight:
        why = f"A full step may need {size(gpu.need)} of GPU memory, and torch has room for {size(gpu.room)}."
    else:
        why = f"{size(gpu.free)} of the GPU is unused, and a full step needs at most {size(gpu.need)}."
    return Suggestion(
        reason="Tight" if tight else "Wasted",
        setting=KV_FLAG,
        value=value,
        message=f"{why} {'Set' if tight else 'If nothing else will use this GPU, set'} `{KV_FLAG}={value}`: "
        f"the KV cache goes from {size(gpu.kv)} to {size(gpu.best_kv)} ({change:+.0%}).",
    )


def _fewer_sequences(gpu: _Gpu, max_batch: int) -> Suggestion:
    return Suggestion(
        reason="Tight",
        setting="--max-num-seqs",
        value=str(gpu.batch),
        message=f"torch has room for {size(gpu.room)}, in which the warm-up could run {gpu.batch} of "
        f"{max_batch} sequences. Set `--max-num-seqs={gpu.batch}`.",
    )


def _of_gpus(report: Report) -> Suggestion | None:
    max_batch = report.engine and report.engine.max_num_seqs
    gpus = [gpu for worker in report.workers if max_batch and (gpu := _gpu(worker, max_batch))]
    if not max_batch or len(gpus) < len(report.workers):
        return None
    # One flag sizes every rank, so the tightest decides.
    gpu = min(gpus, key=lambda each: each.best_kv)
    steps = report.warmup.steps if report.warmup else []
    full = next((step for step in steps if step.name == Step.FULL_BATCH), None)
    cut_short = full is not None and full.short_of_memory and gpu.batch < max_batch
    if cut_short or any(each.is_tight for each in gpus):
        if gpu.kv / 2 <= gpu.best_kv < gpu.kv:
            return _kv_cache(gpu, tight=True)
        return _fewer_sequences(gpu, max_batch) if cut_short else None
    # Without the full batch, the peak says nothing of what traffic will need.
    proven = full is not None and full.outcome in (Outcome.PASSED, Outcome.WARNING)
    can_spare = all(each.has_room_to_give for each in gpus)
    wasted = gpu.best_kv - gpu.kv > gpu.total * WASTED_SHARE
    return _kv_cache(gpu, tight=False) if proven and can_spare and wasted else None


def _of_host(worker: Worker) -> Suggestion | None:
    host, growth = worker.sample and worker.sample.host, worker.trend and worker.trend.host
    if not (host and host.limit_bytes and growth) or _is_growing(growth):
        return None
    # The floor, since one sample may be a passing peak.
    if not 0 < host.limit_bytes * HOST_TIGHT_SHARE < growth.floor_bytes:
        return None
    used = max(growth.floor_bytes, host.used_bytes)
    value = f"{math.ceil(used * HOST_MARGIN / GIB)}Gi"
    return Suggestion(
        reason="Tight",
        setting="resources.limits.memory",
        value=value,
        message=f"vLLM's container uses {size(used)} of its limit of {size(host.limit_bytes)}. "
        f"Set its `resources.limits.memory` to {value}.",
    )


def suggestions(report: Report) -> list[Suggestion]:
    """Returns at most one suggestion for a Ready pod's GPUs, and one for its host memory."""
    if not (report.ready and (own := own_ranks(report))):
        return []
    # Every rank of one pod sees the same container.
    return [each for each in (_of_gpus(report), _of_host(own[0])) if each]
