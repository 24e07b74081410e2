import pytest

from glowplug_plugin import startup_errors
from glowplug_plugin.memory_split import Graphs, split
from glowplug_plugin.vllm_hooks import Holdings

COUNTERS = {
    "reserved_bytes": 130,
    "allocated_bytes": 105,
    "device_used_bytes": 640,
    "device_total_bytes": 800,
}
GRAPHS = Graphs(total=8, reserved=6, allocated=1)


def parts(counters, held):
    return list(split(COUNTERS | counters, held, GRAPHS).values())


def test_kv_cache_is_counted_once_whether_torch_holds_it_or_not():
    expected = [100, 500, 8, 4, 20, 8, 160]
    assert parts({}, Holdings(100, 500, False)) == expected
    assert parts({"reserved_bytes": 630, "allocated_bytes": 605}, Holdings(100, 500, True)) == expected


def test_what_sleeps_is_not_counted_although_torch_still_reports_it():
    asleep = Holdings(100, 0, False, {"weights": 106, "cudagraph": 6})
    assert parts({"device_used_bytes": 28}, asleep) == [0, 0, 2, 0, 18, 8, 772]


def test_figures_that_do_not_add_up_give_no_split():
    assert split(COUNTERS | {"device_used_bytes": 28}, Holdings(100, 0, False), GRAPHS) is None


@pytest.mark.parametrize(
    ("text", "reason", "words"),
    [
        ("You are trying to access a gated repo. hf_secret", "ModelGated", "HF_TOKEN"),
        ("Free memory on device cuda:0 (3.1/79.2 GiB) on startup", "OutOfGPUMemory", "3.1 of the GPU's 79.2"),
        (
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.65 GiB",
            "OutOfGPUMemory",
            "2.00 GiB on a GPU of 79.65 GiB",
        ),
        ("1 validation error for CacheConfig\n input_value='hf_secret'", "BadFlag", "its CacheConfig"),
        ("Failed to infer device type", "NoGPU", "sees no GPU"),
    ],
)
def test_cause_is_found_down_the_chain_and_repeats_nothing_but_figures(text, reason, words):
    outer = RuntimeError("Engine core initialization failed")
    outer.__cause__ = ValueError(text)
    found, message = startup_errors.of_error(outer)
    assert (found, words in message, "hf_secret" in message) == (reason, True, False)


@pytest.mark.parametrize(
    ("complaint", "words"),
    [
        ("unrecognized arguments: --api-kye=hf_secret", "`--api-kye`"),
        ("unrecognized arguments: hf_secret", "its command line"),
        ("argument --dtype: invalid choice: 'hf_secret'", "value of `--dtype`"),
    ],
)
def test_bad_flag_is_named_and_its_value_is_not(complaint, words):
    _, message = startup_errors.of_usage(complaint)
    assert (words in message, "hf_secret" in message) == (True, False)


def test_first_known_cause_stays(tmp_path, monkeypatch):
    monkeypatch.setenv(startup_errors.FILE_ENV, str(tmp_path / "log"))
    for text in ("unknown", "CUDA out of memory", "gated repo"):
        startup_errors.note(RuntimeError(text))
    assert (tmp_path / "log").read_text().startswith("glowplug: OutOfGPUMemory: vLLM ran out")
    assert "gated" not in (tmp_path / "log").read_text()
