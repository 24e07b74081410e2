"""The arena against torch's own allocator, with no vLLM.

`make test-gpu` runs this on a real GPU. CI runs it on the pretend one, where the times mean nothing.
"""

import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from glowplug_plugin.allocator import ASK_NVML_EVERY, OUTSIDE_TORCH_BYTES, Allocator
from glowplug_plugin.arena import Arena
from glowplug_plugin.nvml import Processes

MIB = 1 << 20
VOCAB, SEQS = 128256, 1024
DEVICE = torch.device("cuda", 0)


def configure(settings):
    setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (setter or torch.cuda.memory._set_allocator_settings)(settings)


@pytest.fixture
def allocator():
    torch.zeros(1, device=DEVICE)
    torch.cuda.empty_cache()
    yield Allocator(DEVICE)
    configure("expandable_segments:False")
    torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


def block(size):
    return torch.empty(size, dtype=torch.uint8, device=DEVICE)


def step(seqs):
    """A sampler's tensors."""
    logits = torch.zeros(seqs, VOCAB, dtype=torch.bfloat16, device=DEVICE)
    probabilities = (logits.float() / 0.7).softmax(-1)
    probabilities.argmax(-1)


def growth_in_traffic(allocator):
    before, rng = allocator.read(), random.Random(0)
    for seqs in [*range(8, SEQS + 1, 8), *(rng.randint(1, SEQS) for _ in range(100))]:
        step(seqs)
    after = allocator.read()
    return after["device_allocs"] - before["device_allocs"], after["retries"] - before["retries"]


def warmed(allocator, **options):
    arena = Arena(allocator, 0, **options)
    arena.prepare()
    step(SEQS)
    return arena


def cap_at(allocator, more):
    now = allocator.read()
    torch.cuda.set_per_process_memory_fraction(
        (now["reserved_bytes"] + more) / now["device_total_bytes"], DEVICE
    )


def test_rising_batch_allocates_again_and_again_without_an_arena(allocator):
    cap_at(allocator, 3072 * MIB)
    allocations, retries = growth_in_traffic(allocator)
    assert allocations > 50
    assert retries > 0


@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
def test_nothing_is_allocated_after_the_arena(allocator, settings):
    configure(settings)
    report = warmed(allocator).lay(0)
    assert growth_in_traffic(allocator) == (0, 0)
    assert report["peak_bytes"] < allocator.read()["reserved_bytes"] <= 1.15 * report["peak_bytes"]


def test_arena_allocated_again_does_not_grow(allocator):
    arena = warmed(allocator)
    first, reserved = arena.lay(0), allocator.read()["reserved_bytes"]
    assert [arena.lay(0) for _ in range(3)] == [first] * 3
    assert allocator.read()["reserved_bytes"] == reserved


def test_arena_grows_by_what_it_lacked(allocator):
    arena = warmed(allocator)
    assert arena.lay(0)["size_bytes"] + 300 * MIB == arena.lay(300 * MIB)["size_bytes"]


def test_arena_stays_under_vllms_cap(allocator):
    arena = warmed(allocator)
    torch.cuda.empty_cache()
    cap_at(allocator, 800 * MIB)
    ooms, report = allocator.read()["ooms"], arena.lay(0)
    assert 400 * MIB < report["size_bytes"] < 800 * MIB < report["wanted_bytes"]
    # A step has the arena in use, so torch cannot give it back to make room for another stream.
    live = block(20 * MIB)
    with torch.cuda.stream(torch.cuda.Stream(DEVICE)):
        block(200 * MIB)
    assert allocator.read()["ooms"] == ooms
    del live


@pytest.mark.parametrize("free", [1000 * MIB, 100 * MIB])
def test_arena_leaves_the_device_room(allocator, free):
    arena = Arena(allocator, 1500 * MIB)
    kv_cache = block(torch.cuda.mem_get_info(DEVICE)[0] - free)
    before, report = torch.cuda.mem_get_info(DEVICE)[0], arena.lay(0)
    assert torch.cuda.mem_get_info(DEVICE)[0] >= min(before, OUTSIDE_TORCH_BYTES)
    assert (report["size_bytes"] > 0) == (free > OUTSIDE_TORCH_BYTES)
    del kv_cache


@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
def test_room_counts_what_is_only_cached(allocator, settings):
    configure(settings)
    empty = allocator.room()
    block(1000 * MIB)
    assert allocator.room() == empty
    live = block(1000 * MIB)
    assert allocator.room() == empty - live.numel()


def test_second_arena_is_not_stacked_on_a_pinned_one(allocator):
    arena = warmed(allocator)
    size = arena.lay(0)["size_bytes"]
    first_half, pin = block(size // 2), block(20 * MIB)
    del first_half
    reserved, pinned = allocator.read()["reserved_bytes"], arena.lay(0)
    assert pinned["pinned"]
    assert pinned["size_bytes"] < pinned["peak_bytes"]
    assert allocator.read()["reserved_bytes"] <= reserved
    del pin
    assert arena.lay(0)["size_bytes"] == size
    assert growth_in_traffic(allocator) == (0, 0)


def test_max_split_size_is_named_and_the_warm_cache_is_kept():
    """torch reads this setting into its statistics only once, so it takes a new process."""
    code = """
from test_arena import *
torch.zeros(1, device=DEVICE)
arena = warmed(allocator := Allocator(DEVICE))
before = allocator.read()
print(arena.lay(0)["setting"], allocator.read() == before)
"""
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.split() == ["max_split_size_mb", "True"]


def test_side_stream_has_a_cache_too_and_the_serving_stream_stays_current(allocator):
    side, serving = torch.cuda.Stream(DEVICE), torch.cuda.current_stream(DEVICE)
    warmed(allocator, side_streams=[side]).lay(0)
    assert torch.cuda.current_stream(DEVICE) == serving
    before = allocator.read()["device_allocs"]
    with torch.cuda.stream(side):
        block(MIB // 2)
    assert allocator.read()["device_allocs"] == before


def test_segment_freed_while_the_driver_is_asked_does_not_pass_for_memory_outside_torch(
    allocator, monkeypatch
):
    def used(_):
        torch.cuda.empty_cache()
        return {os.getpid(): torch.cuda.memory_reserved(DEVICE) + 600 * MIB}

    monkeypatch.setattr(Processes, "used", used)
    for _ in range(3 * ASK_NVML_EVERY):
        now = allocator.read()
        assert now["process_used_bytes"] - now["reserved_bytes"] == 600 * MIB
        block(100 * MIB)


def test_print_the_times_of_an_allocation_a_retry_and_a_rewarm(allocator, capsys):
    """It asserts only that what it timed is what happened."""

    def median_ms(prepare, work, counter, rises):
        times = []
        for _ in range(9):
            prepare()
            torch.cuda.synchronize(DEVICE)
            before, started = allocator.read()[counter], time.perf_counter()
            work()
            torch.cuda.synchronize(DEVICE)
            times.append((time.perf_counter() - started) * 1000)
            assert (allocator.read()[counter] > before) == rises
        return statistics.median(times)

    def fragment():
        torch.cuda.empty_cache()
        for size in range(400, 500, 20):
            block(size * MIB)

    def logits():
        block(500 * MIB)

    arena = warmed(allocator)
    torch.cuda.empty_cache()
    cap_at(allocator, 2400 * MIB)
    figures = {
        "500 MiB from the device": median_ms(torch.cuda.empty_cache, logits, "device_allocs", True),
        "500 MiB after a flush and retry": median_ms(fragment, logits, "retries", True),
        "a rewarm": median_ms(fragment, lambda: arena.lay(0), "device_frees", True),
        "500 MiB from the arena": median_ms(lambda: None, logits, "device_allocs", False),
    }
    with capsys.disabled():
        print(f"\nOn {torch.cuda.get_device_name(DEVICE)}, the median of 9:")
        print(*(f"  {name}: {ms:.3f} ms" for name, ms in figures.items()), sep="\n")
