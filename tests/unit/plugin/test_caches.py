"""Packing and unpacking compile caches inside vLLM's container."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from glowplug_agent.caches.handshake import prepare
from glowplug_plugin import cache_files, cache_offer, cache_restore
from glowplug_plugin.cache_files import Fetched, Offered, Packed, Proved, Start
from tests.rigs.archives import archive_of, enter_container, files_in, put, tar_of


class Container:
    def __init__(self, folder, monkeypatch):
        self.home, self.folder = folder / "home", folder / "shared" / cache_files.SUBDIR
        self.triton, self.vllm = self.home / ".triton/cache", self.home / ".cache/vllm"
        self.folder.parent.mkdir(parents=True)
        prepare(self.folder)
        enter_container(monkeypatch, self.home, self.folder.parent)

    def give(self, *archives):
        gifts = [archive_of(data) | {"pod": "donor"} for data in archives]
        for gift, data in zip(gifts, archives, strict=True):
            put(cache_files.archive_path(self.folder, cache_files.FETCHED, gift["digest"]), data)
        Fetched(archives=gifts).save(self.folder)

    def start(self, *archives):
        if archives:
            self.give(*archives)
        cache_restore.begin_start(self.folder)
        return Start.load(self.folder)

    def become_warm(self):
        Proved(Start.load(self.folder).id).save(self.folder)

    def pack(self, share=True):
        cache_offer.run_job(self.folder, "job", share=share)
        return Offered.load(self.folder)

    def path(self, archive):
        return cache_files.archive_path(self.folder, cache_files.OFFERED, archive["digest"])

    def names(self, archive):
        with tarfile.open(self.path(archive)) as tar:
            return set(tar.getnames())

    def offered_names(self):
        self.start()
        return self.names(self.pack().base)


@pytest.fixture
def box(tmp_path, monkeypatch):
    return Container(tmp_path, monkeypatch)


def reasons(start):
    return [failure["reason"] for failure in start.failures.values()]


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


# What is packed


def test_files_arrive_with_their_bytes_modes_and_exact_times(box, tmp_path, monkeypatch):
    name, data, when = (
        f".cache/flashinfer/{'long' * 40}/é.so",
        os.urandom(2_500_000),
        1_700_000_000_123_456_789,
    )
    put(box.home / name, data).chmod(0o700)
    os.utime(box.home / name, ns=(when, when))
    put(box.triton / "empty", b"")
    box.start()
    archive = box.path(box.pack().base).read_bytes()
    other = Container(tmp_path / "other", monkeypatch)
    assert other.start(archive).files == 2
    file = other.home / name
    assert (file.read_bytes(), file.stat().st_mtime_ns, file.stat().st_mode & 0o100) == (data, when, 0o100)
    assert files_in(other.home) == {name, ".triton/cache/empty"}
    assert not list(other.folder.glob("fetched-*"))


def test_only_compile_caches_are_packed(box):
    for name in (
        ".cache/huggingface/hub/blob",
        ".cache/vllm/assets/a.png",
        ".cache/vllm/startup_plan/plan.json",
        ".cache/vllm/gpu_p2p_access_cache_for_0.json",
        ".cache/vllm/modelinfos/m.json",
        ".cache/vllm/torch_compile_cache/a/rank_0_0/backbone/cache_key_factors.json",
        ".cache/flashinfer/ops/.ninja_log",
        ".humming/cache/k",
        "scratch/torchinductor_me/ab/c.py",
        "scratch/torchinductor_me/locks/a",
        "scratch/me/cutlass_python_cache/k",
        *(
            f".triton/cache/{each}"
            for each in ("A/k", "A/k.lock", "A/tmp.pid_1/k", "m.safetensors", "m.1.tmp")
        ),
    ):
        put(box.home / name)
    (box.triton / "folder-link").symlink_to(box.home / ".cache/huggingface")
    (box.triton / "file-link").symlink_to(box.home / ".cache/huggingface/hub/blob")
    os.mkfifo(box.triton / "pipe")
    assert box.offered_names() == {
        "model-infos/m.json",
        "flashinfer/ops/.ninja_log",
        "humming/k",
        "inductor/ab/c.py",
        "cute-dsl/k",
        "triton/A/k",
    }


@pytest.mark.parametrize("named_by", ["HF_HOME", "VLLM_CACHE_ROOT", "--download-dir"])
def test_folder_that_holds_other_things_is_left_out_and_named(box, monkeypatch, named_by):
    data = box.home / "data"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(data))
    if named_by.startswith("--"):
        sys.argv.append(f"{named_by}={data}/hub")
    else:
        monkeypatch.setenv(named_by, f"{data}/hub")
    box.start()
    put(data / "hub/blob")
    put(box.home / ".humming/cache/k")
    assert box.names(box.pack().base) == {"humming/k"}
    assert f"{data} (TRITON_CACHE_DIR) is left out" in Packed.load(box.folder).problem


def test_nested_and_equal_folders_are_packed_once(box, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(box.triton / "inner"))
    monkeypatch.setenv("QUACK_CACHE_DIR", str(box.triton))
    put(box.triton / "a")
    put(box.triton / "inner/b")
    assert box.offered_names() == {"triton/a", "inductor/b"}


@pytest.mark.parametrize("level", ["", "torch_aot_compile/"])
def test_configuration_in_use_and_the_newest_others_are_handed_on(box, monkeypatch, level):
    root = box.vllm / "torch_compile_cache"
    for age in range(12):
        os.utime(put(root / f"{level}c{age}/rank_0/model"), (1000 - age, 1000 - age))
    box.start()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", f"{root}/{level}c11/inductor_cache")
    assert box.names(box.pack().base) == {f"torch-compile/{level}c{n}/rank_0/model" for n in (*range(7), 11)}


def test_learned_holds_new_files_and_all_records_and_the_previous_one_stays(box):
    put(box.triton / "early")
    put(box.vllm / "glowplug/record")
    box.start()
    first = box.pack()
    assert box.pack() == first
    put(box.triton / "late")
    second = box.pack()
    put(box.triton / "later")
    third = box.pack()
    assert (third.base, third.previous) == (first.base, second.learned)
    assert box.names(third.learned) == {"glowplug/record", "triton/late", "triton/later"}
    assert box.path(second.learned).exists()
    assert not box.path(first.learned).exists()


def test_cache_that_is_too_large_is_left_out_and_named(box, monkeypatch):
    monkeypatch.setattr(cache_files, "MAX_BYTES", 60_000)
    monkeypatch.setattr(cache_offer, "MAX_LEARNED_BYTES", 20_000)
    put(box.triton / "huge", bytes(50_000))
    put(box.home / ".humming/cache/k")
    assert box.offered_names() == {"humming/k"}
    assert "the cache `triton`" in Packed.load(box.folder).problem


def test_no_offer_is_made_without_room_for_it(box, monkeypatch):
    put(box.triton / "a")
    box.start()
    monkeypatch.setattr(cache_files, "SPARE_BYTES", 1 << 60)
    assert box.pack().base is None
    assert Packed.load(box.folder).failed


def test_pod_that_does_not_share_is_only_measured(box):
    put(box.triton / "a", bytes(123))
    box.start()
    assert box.pack(share=False).base is None
    assert Packed.load(box.folder).size_bytes == 123


def test_agent_can_read_everything_whatever_the_umask(box):
    put(box.triton / "a")
    umask = os.umask(0o077)
    try:
        box.offered_names()
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in box.folder.iterdir()} == {0o644}


# What is unpacked

SPARSE = {"GNU.sparse.size": "4096", "GNU.sparse.map": "0,0"}
BAD = {
    "parent": tar_of("triton/good", "triton/../../escaped"),
    "absolute": tar_of("triton/good", "/triton/a"),
    "absolute-within": tar_of("triton/good", "triton//a"),
    "unknown-cache": tar_of("triton/good", "weights/a"),
    "the-folder-itself": tar_of("triton/good", "triton"),
    "symlink": tar_of("triton/good", member("triton/a", type=tarfile.SYMTYPE, linkname="good")),
    "hard-link": tar_of("triton/good", member("triton/a", type=tarfile.LNKTYPE, linkname="triton/good")),
    "pipe": tar_of("triton/good", member("triton/a", type=tarfile.FIFOTYPE)),
    "sparse": tar_of("triton/good", member("triton/a", pax_headers=SPARSE)),
    "bad-time": tar_of("triton/good", member("triton/a", pax_headers={"mtime": "1e30"})),
    "long-name": tar_of("triton/good", "triton/" + "a" * 300),
    "cut-short": tar_of("triton/good", member("triton/a", size=9000))[:4000],
    "compressed": tar_of("triton/good", mode="w:gz"),
    "rubbish": b"rubbish" * 999,
    "empty": b"",
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_archive_is_refused_and_leaves_nothing(box, kind):
    start = box.start(BAD[kind], tar_of("triton/learned"))
    assert (reasons(start), start.state, start.accepted) == (["Refused"], "done", [])
    assert files_in(box.home) == set()
    assert not list(box.folder.glob("fetched-*"))
    assert not box.start().dropped


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 1), ("MAX_BYTES", 2000)])
def test_archive_over_a_limit_is_refused(box, monkeypatch, limit, value):
    monkeypatch.setattr(cache_files, limit, value)
    assert reasons(box.start(tar_of("triton/a", "triton/b"))) == ["Refused"]
    assert files_in(box.home) == set()


def test_nothing_is_written_through_a_link_that_is_already_there(box):
    box.triton.mkdir(parents=True)
    (box.triton / "out").symlink_to(box.home / "scratch")
    assert reasons(box.start(tar_of("triton/good", "triton/out/deeper/a"))) == ["Refused"]
    assert files_in(box.home) == set()


def test_existing_file_is_neither_replaced_nor_dropped(box):
    own = put(box.triton / "a", b"from the image")
    assert box.start(tar_of("triton/a", "triton/b")).files == 1
    assert box.start().dropped
    assert (files_in(box.triton), own.read_bytes()) == ({"a"}, b"from the image")


def test_refused_learned_archive_costs_nothing_else(box):
    start = box.start(tar_of("triton/a"), BAD["symlink"], tar_of("triton/b"))
    assert (reasons(start), files_in(box.triton)) == (["Refused"], {"a", "b"})


def test_space_is_checked_before_anything_is_written(box, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6000, total=10**6))
    assert reasons(box.start(tar_of("triton/a", "humming/b"))) == ["NoSpace"]
    assert files_in(box.home) == set()


@pytest.mark.parametrize(("free", "expected"), [(151, []), (150, ["NoSpace"]), (100, ["NoSpace"]), (90, [])])
def test_unpacking_never_takes_a_disk_past_an_eviction_threshold(box, monkeypatch, free, expected):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=free * 2**30, total=1000 * 2**30)
    )
    assert reasons(box.start(tar_of("triton/a"))) == expected


def test_file_that_another_pod_has_written_since_is_not_dropped(box):
    box.start(tar_of("triton/a", "triton/b"))
    put(box.triton / "b", b"another pod's")
    assert box.start().dropped
    assert files_in(box.triton) == {"b"}


def test_files_that_another_pod_unpacks_first_are_no_failure(box, monkeypatch):
    monkeypatch.setattr(os, "utime", lambda *_, **__: put(box.triton / "a"))
    assert reasons(box.start(tar_of("triton/a"))) == []


def fail_at(monkeypatch, content, error):
    utime = os.utime

    def failing(path, **times):
        if Path(path).read_text() == content:
            raise error
        utime(path, **times)

    monkeypatch.setattr(os, "utime", failing)


def test_disk_that_fills_halfway_is_left_as_it_was(box, monkeypatch):
    fail_at(monkeypatch, "humming/b", OSError(errno.ENOSPC, "No space left on device"))
    assert reasons(box.start(tar_of("triton/A/a", "humming/a", "humming/b"))) == ["NoSpace"]
    assert files_in(box.home) == set()
    assert not box.triton.exists()


def test_unpacking_ends_at_the_deadline_and_leaves_nothing(box, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: now + 31 * (box.triton / "a").exists())
    assert reasons(box.start(tar_of("triton/a", "triton/b"))) == ["TooSlow"]
    assert files_in(box.home) == set()


def test_read_only_folder_does_not_cost_the_others(box, monkeypatch):
    fail_at(monkeypatch, "triton/b", OSError(errno.EROFS, "Read-only file system"))
    start = box.start(tar_of("triton/a", "triton/b", "humming/c"))
    assert (reasons(start), start.unwritable) == ([], [str(box.triton)])
    assert files_in(box.home) == {".humming/cache/c"}


def test_no_writable_folder_is_reported(box):
    put(box.home / ".triton")
    assert reasons(box.start(tar_of("triton/a"))) == ["NoSpace"]


# Restarts


def test_start_that_is_killed_while_it_unpacks_is_cleaned_up(box, monkeypatch):
    with monkeypatch.context() as patch:
        fail_at(patch, "triton/b", KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            box.start(tar_of("triton/a", "triton/b"))
    assert files_in(box.triton) == {"a"}
    assert box.start().dropped
    assert files_in(box.home) == set()


def test_caches_of_a_start_that_became_warm_stay(box):
    box.start(tar_of("triton/a"))
    box.become_warm()
    assert not box.start().dropped
    assert not box.start().dropped
    assert files_in(box.triton) == {"a"}


def test_own_offer_is_dropped_too_if_vllm_dies_with_it(box):
    put(box.triton / "a")
    box.offered_names()
    box.become_warm()
    shutil.rmtree(box.triton)
    assert box.start().files == 1
    assert box.start().dropped
    assert files_in(box.home) == set()
    assert not list(box.folder.glob("offered*"))


def test_later_process_of_a_start_does_nothing(box):
    script = "from glowplug_plugin import cache_restore; cache_restore.restore(); print(flush=True); input()"
    box.give(tar_of("triton/a"))
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as first:
        first.stdout.readline()
        began = Start.load(box.folder)
        subprocess.run([sys.executable, "-c", script], input=b"\n", check=True)
        assert (Start.load(box.folder), files_in(box.triton)) == (began, {"a"})
        first.communicate(b"\n")
    subprocess.run([sys.executable, "-c", script], input=b"\n", check=True)
    assert Start.load(box.folder).dropped


def test_vllm_waits_while_the_agent_fetches(box):
    with (box.folder / cache_files.FETCHING_LOCK).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        thread = threading.Thread(target=box.start)
        thread.start()
        thread.join(0.2)
        box.give(tar_of("triton/a"))
    thread.join()
    assert files_in(box.triton) == {"a"}


def test_vllm_goes_on_with_what_has_come_if_the_agent_never_lets_go(box, monkeypatch):
    monkeypatch.setattr(cache_restore, "WAIT_SECONDS", 0.1)
    with (box.folder / cache_files.FETCHING_LOCK).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert box.start(tar_of("triton/a")).files == 1
