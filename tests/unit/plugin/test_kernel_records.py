"""A worker's records on real files. Triton is imitated here, and is real in tests/engine."""

import json
import shutil
import threading
from types import SimpleNamespace

import pytest

from glowplug_plugin import kernel_records, safe_hooks, triton_hooks
from glowplug_plugin.kernel_records import Records
from glowplug_plugin.kernel_store import Store, digest


def record(name, digest_of_kernel=None):
    return {"name": name, "hash": digest_of_kernel or name}


class Start:
    """One start of a worker. `memory` is Triton's table of compiled kernels."""

    def __init__(self, monkeypatch, root, rank=0, configuration="flags", seconds=60):
        self.memory, self.placed, self._idle = {}, [], threading.Event()

        def variant_of(found):
            name = found["name"]
            return SimpleNamespace(
                key=name, in_memory=self.memory, compile=lambda: SimpleNamespace(hash=name)
            )

        monkeypatch.setattr(triton_hooks, "variant_of", variant_of)
        monkeypatch.setattr(triton_hooks, "load_module", self._place)
        self.records = Records(Store(root, "model", configuration), rank, 0, self._idle.set)
        self.records.load(seconds)
        self.settle()

    def _place(self, kernel):
        if kernel.hash == "too large":
            raise RuntimeError
        self.placed.append(kernel.hash)

    def settle(self):
        while self.records.report()["loading"]:
            self._idle.wait(0.01)
        return self.records.report()

    def sweep(self, *compiled):
        for each in compiled:
            self.records.add(each, in_sweep=True)
        self.records.swept("sweep")
        self.settle()


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(safe_hooks, "errors", {})
    monkeypatch.setattr(triton_hooks, "use_device", lambda _: None)
    monkeypatch.setattr(triton_hooks, "cache_folder", lambda: "/triton")
    yield lambda root=tmp_path, **options: Start(monkeypatch, root, **options)
    assert safe_hooks.errors == {}


def test_next_start_loads_what_was_compiled_and_needs_no_sweep(start):
    start().sweep(record("a"), record("b"))
    later = start()
    assert (set(later.memory), later.placed, later.settle()["covered"]) == ({"a", "b"}, [], ["sweep"])
    later.records.place()
    assert sorted(later.placed) == ["a", "b"]


def test_next_start_learns_the_largest_arena_that_a_sweep_called_for(start):
    for size in (300, 500, 400):
        begun = start()
        begun.records.swept("sweep", size)
        begun.settle()
    assert (start().records.arena_bytes, start(rank=1).records.arena_bytes) == (500, 0)


def test_compile_with_no_record_costs_only_its_own_sweep_the_note(start):
    first = start()
    first.sweep(record("a"), None)
    first.records.begin_sweep()
    first.records.swept("sweep")
    first.records.swept("next")
    first.settle()
    assert start().settle()["covered"] == ["next"]


@pytest.mark.parametrize("other", [{"rank": 1}, {"configuration": "other flags"}])
def test_another_rank_or_configuration_gets_the_kernels_but_sweeps_again(start, other):
    start().sweep(record("a"))
    later = start(**other)
    assert (set(later.memory), later.settle()["covered"]) == ({"a"}, [])


@pytest.mark.parametrize("damage", ["", "[]", json.dumps(record("c")), None])
def test_damaged_or_missing_record_is_not_loaded_and_its_sweep_runs_again(start, tmp_path, damage):
    start().sweep(record("a"), record("b"))
    [path] = tmp_path.rglob(f"{digest(record('b'))}.json")
    path.unlink() if damage is None else path.write_text(damage)
    later = start()
    assert (set(later.memory), later.settle()["covered"]) == ({"a"}, [])
    later.sweep(record("b"))
    assert start().settle()["covered"] == ["sweep"]


def test_kernel_with_another_hash_never_reaches_a_launch(start):
    start().sweep(record("a", "of other source"))
    later = start()
    assert (later.memory, later.records.dropped, later.settle()["covered"]) == ({}, 1, [])


def test_sweep_with_a_compile_that_has_no_record_always_runs(start):
    start().sweep(record("a"), None)
    assert start().settle()["covered"] == []


def test_sweep_needs_the_kernels_that_it_found_loaded(start, tmp_path):
    start(configuration="earlier").sweep(record("a"))
    start().sweep(record("b"))
    next(tmp_path.rglob(f"{digest(record('a'))}.json")).unlink()
    assert start().settle()["covered"] == []


def test_copying_two_pods_folders_together_merges_their_records(start, tmp_path):
    for name in "ab":
        start(tmp_path / name).sweep(record(name))
        shutil.copytree(tmp_path / name, tmp_path / "both", dirs_exist_ok=True)
    assert set(start(tmp_path / "both").memory) == {"a", "b"}


def test_kernel_that_does_not_fit_the_gpu_is_left_to_its_launch(start):
    start().sweep(record("too large"), record("b"))
    later = start()
    later.records.place()
    assert (set(later.memory), later.placed) == ({"b"}, ["b"])
    assert (later.records.dropped, later.settle()["covered"]) == (1, [])


def test_rank_that_compiles_nothing_in_a_sweep_needs_no_sweep(start):
    start().sweep()
    assert start().settle()["covered"] == ["sweep"]


def test_loading_stops_at_its_deadline(start):
    start().sweep(record("a"))
    assert start(seconds=0).memory == {}


def test_records_that_load_are_limited_in_number(start, monkeypatch):
    monkeypatch.setattr(kernel_records, "MAX_RECORDS", 2)
    start().sweep(record("x", "stale"), record("y", "stale"))
    full = start()
    full.sweep(*map(record, "abc"))
    assert "the limit" in full.settle()["problem"]
    later = start()
    assert (set(later.memory), later.settle()["covered"]) == ({"a", "b"}, [])


def test_only_the_first_starts_time_is_kept(start):
    found = []
    for seconds in (90, 40, 30):
        each = start()
        each.records.warmed(seconds)
        found.append(each.settle()["first_start_seconds"])
    assert found == [None, 90, 90]


def test_folder_that_cannot_be_written_is_named_with_the_remedy(start, tmp_path):
    (tmp_path / "glowplug").touch()
    first = start()
    first.sweep(record("a"))
    assert str(tmp_path) in first.settle()["problem"]
    assert "VLLM_CACHE_ROOT" in first.settle()["problem"]
