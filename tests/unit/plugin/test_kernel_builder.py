"""When the builder runs. What it builds is checked against real vLLM in tests/engine."""

import os
import sys

import psutil
import pytest

from glowplug_plugin import host, kernel_builder
from glowplug_plugin.channel import DIR_ENV

GIB = 1 << 30


def limit(monkeypatch, cores=None, memory=None):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(host, "cpu_limit", lambda: cores)
    monkeypatch.setattr(host, "sample", lambda: {"host": {"used_bytes": 3 * GIB, "limit_bytes": memory}})


@pytest.mark.parametrize(
    ("cores", "memory", "threads"),
    [(None, None, 4), (0.5, None, 0), (1.9, None, 0), (2, None, 1), (16, 9 * GIB, 4), (16, 8 * GIB, 0)],
)
def test_builder_leaves_vllm_a_core_and_its_memory(monkeypatch, cores, memory, threads):
    limit(monkeypatch, cores, memory)
    assert kernel_builder.threads() == threads


def test_pod_gets_one_builder_with_no_gpu_and_the_lowest_priority(monkeypatch, tmp_path):
    program = tmp_path / "python"
    program.write_text("#!/bin/sh\nexec sleep 100\n")
    program.chmod(0o755)
    limit(monkeypatch)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setenv(DIR_ENV, str(tmp_path))
    first, second, others = kernel_builder.Builder(), kernel_builder.Builder(), psutil.Process().children()
    for builder in (first, second):
        builder.start(["sampler-kernels"], {}, "/cache")
    [child] = set(psutil.Process().children()) - set(others)
    try:
        # It is empty for a moment while a process starts another program.
        while not (env := child.environ()):
            pass
        assert (child.nice(), env["CUDA_VISIBLE_DEVICES"], DIR_ENV in env) == (19, "", False)
    finally:
        first.stop()
    assert child.wait(60) == -9


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 0.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("0::/", {}, None),
    ],
)
def test_cpu_limit_is_read_from_either_version_of_control_groups(tmp_path, groups, files, cores):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert host.cpu_limit(tmp_path) == cores
