"""The count of compiles, with stand-in compilers. tests/engine/test_compilers.py has the real ones."""

import importlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from glowplug_plugin import cache_folders, cache_offer, cache_watch, compiler_hooks, safe_hooks
from glowplug_plugin.cache_watch import CacheWatch
from glowplug_plugin.compiler_hooks import Hook
from glowplug_plugin.compiles import Compiles
from glowplug_plugin.own_writes import WRITES

KERNEL = bytes(64 << 10)
LIBRARY = """
def build(name, work=lambda: None):
    work()
    return name
"""


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """Watches the module `acme`, which is not imported yet."""
    (tmp_path / "acme.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(safe_hooks, "errors", {})
    hooks = [Hook("Acme", "acme", "build", lambda name, *_: name), Hook("Moved", "acme", "Gone.build", str)]
    monkeypatch.setattr(compiler_hooks, "HOOKS", hooks)
    made = Compiles()
    made.watch()
    yield made
    sys.modules.pop("acme", None)
    assert safe_hooks.errors == {}


@pytest.fixture
def watch(compiles, tmp_path):
    made = CacheWatch({name: str(tmp_path / name) for name in cache_folders.CACHES}, compiles)
    made.begin(time.time() - 1)
    return made


def acme():
    return importlib.import_module("acme")


def names(compiles):
    return [f"{each['compiler']}: {each['name']}" for each in compiles.recent]


def write(path: Path, content=KERNEL):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_as_another_pod(path):
    with WRITES.explained():
        write(path)


def test_library_that_is_imported_late_is_counted_from_its_first_build(compiles):
    assert ("acme" in sys.modules, compiles.unseen) == (False, set())
    assert acme().build("gemm") == "gemm"
    assert (names(compiles), compiles.count) == (["Acme: gemm"], 1)


def test_compiler_whose_hook_does_not_fit_is_unseen(compiles):
    acme()
    assert compiles.unseen == {"Moved"}


def test_compiler_that_another_calls_is_not_counted_again(compiles):
    acme().build("outer", lambda: acme().build("inner"))
    assert names(compiles) == ["Acme: outer"]


def test_failed_build_raises_as_ever_and_hides_no_later_one(compiles):
    with pytest.raises(ZeroDivisionError):
        acme().build("bad", lambda: 1 / 0)
    acme().build(name="good", work=lambda: None)
    assert names(compiles) == ["Acme: unknown"]


def test_build_with_no_hook_is_counted_once_and_named_by_its_largest_file(watch, compiles, tmp_path):
    entry = tmp_path / "deep-gemm/cache/gemm.1f"
    write(entry / "kernel.cu", b"source")
    subprocess.run(["head", "-c", "65536", "/dev/zero"], stdout=(file := (entry / "kernel.cubin").open("w")))
    file.close()
    for _ in range(3):
        watch.check(time.time(), fresh=True)
    assert names(compiles) == ["DeepGEMM: deep-gemm/cache/gemm.1f/kernel.cubin"]


def test_file_that_appears_just_after_the_writes_is_counted(watch, compiles, tmp_path):
    write(tmp_path / "deep-gemm/tmp/1/kernel.cubin")
    watch.check(time.time(), fresh=True)
    assert compiles.count == 0
    (tmp_path / "deep-gemm/tmp/1").rename(tmp_path / "deep-gemm/gemm")
    watch.check(time.time(), fresh=True)
    assert compiles.count == 1


def test_what_others_write_is_not_counted_and_no_folder_is_read(watch, compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_folders, "written_since", None)
    write_as_another_pod(tmp_path / "deep-gemm/gemm/kernel.cubin")
    write(tmp_path / "log", b"A line of the log.\n" * 50)
    watch.check(time.time(), fresh=True)
    assert compiles.count == 0


def test_own_build_does_not_bring_in_what_others_wrote_before_it(watch, compiles, tmp_path):
    watch.begin(time.time() - 60)
    write_as_another_pod(theirs := tmp_path / "deep-gemm/theirs/kernel.cubin")
    os.utime(theirs, (0, time.time() - 30))
    watch.check(time.time())
    write(tmp_path / "deep-gemm/ours/kernel.cubin")
    watch.check(time.time(), fresh=True)
    assert names(compiles) == ["DeepGEMM: deep-gemm/ours/kernel.cubin"]


def test_packing_the_offer_is_not_taken_for_a_build(watch, compiles, tmp_path):
    with (tmp_path / "offer.tar").open("w") as archive:
        cache_offer._reap(subprocess.Popen(["head", "-c", "65536", "/dev/zero"], stdout=archive))
    write_as_another_pod(tmp_path / "deep-gemm/gemm/kernel.cubin")
    watch.check(time.time(), fresh=True)
    assert compiles.count == 0


def test_files_of_a_hooked_compile_and_its_record_are_not_counted_again(watch, compiles, tmp_path):
    acme().build("sampler", lambda: [write(tmp_path / each) for each in ("triton/A/k.cubin", "cuda/1/2/f")])
    watch.check(time.time(), fresh=True)
    assert names(compiles) == ["Acme: sampler"]
    (tmp_path / "cuda/1/2/f").unlink()
    write(tmp_path / "triton/B/launcher.so")
    write(tmp_path / "glowplug/model/record.json")
    watch.check(time.time(), fresh=True)
    assert names(compiles) == ["Acme: sampler"]


def test_builders_files_are_not_counted_and_later_ones_are(watch, compiles, tmp_path, monkeypatch):
    watch._is_helped = lambda: True
    write(tmp_path / "triton/A/ahead.cubin")
    watch.check(time.time(), fresh=True)
    watch._is_helped = lambda: False
    watch.check(time.time())
    write(late := tmp_path / "triton/B/late.cubin")
    later = time.time() + cache_watch.TRAIL_SECONDS + 1
    os.utime(late, (0, later))
    watch.check(later, fresh=True)
    assert names(compiles) == ["Triton: triton/B/late.cubin"]


def test_fresh_report_has_the_latest_build(watch, compiles, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_watch, "CHECK_SECONDS", None)
    monkeypatch.setattr(cache_watch, "WAIT_SECONDS", 60)
    watch.start()
    write(file := tmp_path / "humming/gemm/kernel.cubin")
    # A file's time comes from a coarser clock.
    for each in (file, file.parent):
        os.utime(each, (0, time.time()))
    watch.obey({"do": "report"})
    assert names(compiles) == ["Humming: humming/gemm/kernel.cubin"]


def test_deep_gemm_is_unseen_only_once_it_has_a_kernel(watch, compiles, tmp_path, monkeypatch):
    def unseen():
        watch.check(time.time(), fresh=True)
        return compiles.unseen

    write_as_another_pod(tmp_path / "humming/gemm/kernel.cubin")
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", sys)
    assert unseen() == set()
    write_as_another_pod(tmp_path / "deep-gemm/gemm/kernel.cubin")
    assert unseen() == {"DeepGEMM"}
