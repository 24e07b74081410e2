import os

import pytest

from glowplug_agent.api.status import Sample
from glowplug_plugin import host

V1 = {"memory.stat": "rss 1\ntotal_cache 9000\ntotal_rss 500\ntotal_shmem 70\n"}
V2 = {"memory.stat": "anon 500\nfile 9000\nshmem 70\n"}
HYBRID = "4:memory:/kubepods/a\n1:cpu,cpuacct:/kubepods/a\n0::/\n"
LIMITED, UNLIMITED = {"used_bytes": 570, "limit_bytes": 4096}, {"used_bytes": 570, "limit_bytes": None}


@pytest.mark.parametrize(
    ("groups", "folder", "files", "expected"),
    [
        ("0::/\n", "", V2 | {"memory.max": "4096\n"}, LIMITED),
        ("0::/\n", "", V2 | {"memory.max": "max\n"}, UNLIMITED),
        ("0::/pods/cri:a\n", "pods/cri:a", V2 | {"memory.max": "4096\n"}, LIMITED),
        (HYBRID, "memory", V1 | {"memory.limit_in_bytes": "4096\n"}, LIMITED),
        (HYBRID, "memory/kubepods/a", V1 | {"memory.limit_in_bytes": "9223372036854771712\n"}, UNLIMITED),
        ("0::/\n", "", V2, None),
        ("0::/\n", "", {"memory.stat": "file 1\n", "memory.max": "max\n"}, None),
        ("", "", {}, None),
    ],
    ids=["v2", "v2 no limit", "v2 on a host", "v1", "v1 no limit", "root group", "odd kernel", "no groups"],
)
def test_container_memory_counts_shared_memory_and_no_page_cache(tmp_path, groups, folder, files, expected):
    tree = {"proc/self/statm": "9 3 1", "proc/self/cgroup": groups}
    for name, text in (tree | {f"sys/fs/cgroup/{folder}/{name}": files[name] for name in files}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.sample(tmp_path) == {"host_rss_bytes": 3 * os.sysconf("SC_PAGE_SIZE"), "host": expected}


def test_sample_of_this_machine_is_what_the_agent_expects():
    assert Sample.model_validate(host.sample()).host_rss_bytes > 1 << 20


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("processor\t: 0\nmodel\t: 85\nmodel name\t: Xeon: Gold\n\nmodel name\t: Other\n", "Xeon: Gold"),
        ("CPU implementer\t: 0x41\nCPU part\t: 0xd40\n", "CPU implementer 0x41, CPU part 0xd40"),
        ("processor\t: 0\n", ""),
        (None, ""),
    ],
)
def test_cpu_model_is_the_first_processors_or_empty(tmp_path, text, expected):
    if text:
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(text)
    assert host.cpu_model(tmp_path) == expected
