"""The official vLLM on the pretend GPU. Every count is read from torch by the rig's own probe."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from glowplug_plugin import kernel_builder
from tests.rigs import traffic
from tests.rigs.counts import NOTHING, counting
from tests.rigs.engine import LLAMA, PROBE, Engine, caches_in, fetch, steps_of
from tests.rigs.paths import REPO, RIGS

pytestmark = pytest.mark.usefixtures("gpu_rig")


def ramped(engine, mix):
    with counting(engine) as change:
        traffic.ramp(engine.url, mix)
    print(change)
    return change


def fuzzed(engine, seeds=range(5)):
    with counting(engine) as change:
        for seed in seeds:
            traffic.fuzz(engine.url, seed)
    print(change)
    return change


def memory_split(engine):
    """In GiB, from a report that was made after this call."""
    time.sleep(1.5)
    worker = engine.wait(lambda: (w := engine.status()["workers"][0])["ageSeconds"] < 1.2 and w, "a report")
    assert min(worker["memory"].values()) >= 0
    assert sum(worker["memory"].values()) == worker["sample"]["allocator"]["deviceTotalBytes"]
    parts = {name.removesuffix("Bytes"): size / 2**30 for name, size in worker["memory"].items()}
    print(parts)
    return parts


def assert_split_agrees_with_the_log(engine, kv_cache=r"Extended KV cache to \d+ blocks \((\S+) GiB"):
    lines = {
        "weights": r"Model loading took (\S+) GiB",
        "kvCache": kv_cache,
        "graphs": r"Graph capturing finished in \d+ secs, took (\S+) GiB",
    }
    logged = {name: float(re.findall(line, engine.log)[-1]) for name, line in lines.items()}
    print(logged)
    parts = memory_split(engine)
    assert {name: parts[name] for name in logged} == pytest.approx(logged, rel=0.02)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Empty for the first engine that uses them. The probe counts a load from them as a compile."""
    return caches_in(tmp_path_factory.mktemp("caches"))


def test_arena_holds_against_torchs_allocator():
    pytest_ = ["python", "-m", "pytest", "-q", "-c", "/dev/null", "-p", "no:cacheprovider", "tests/gpu"]
    command = ["env", f"PYTHONPATH={REPO / 'runtime'}", RIGS / "gpu/run.sh", *pytest_]
    assert subprocess.run(command, cwd=REPO).returncode == 0


def test_stock_vllm_allocates_flushes_and_compiles_after_it_is_healthy(tmp_path):
    with Engine(tmp_path, "gpu", LLAMA + PROBE, agent=None) as engine:
        engine.wait_ready()
        assert "Extended KV cache" in engine.log
        change = ramped(engine, "heavy")
        assert change["allocs"] >= 20
        assert change["retries"] >= 1
        assert len(fuzzed(engine, [0])["compiles"]) >= 20


class TestDefaultFlags:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory, caches):
        with Engine(
            tmp_path_factory.mktemp("e"), "gpu", LLAMA + PROBE, agent="sidecar", env=caches
        ) as engine:
            engine.wait_ready()
            yield engine

    def test_every_stage_is_confirmed(self, engine):
        status = engine.status()
        assert "Extended KV cache" in engine.log
        assert (status["warnings"], status["pluginErrors"]) == ([], [])
        assert (status["workers"][0]["graphs"], status["workers"][0]["largestBatch"]) == ("Captured", 1024)
        passed = {name: step for name, step in steps_of(status).items() if step["outcome"] == "Passed"}
        assert set(passed) == {
            *("engine", "completions", "chat", "streaming", "logprobs", "json-schema", "responses"),
            *("messages", "sampler-kernels", "logprob-token-ids", "prefill-sizes", "long-prompt"),
            *("full-context", "prompt-logprobs", "full-batch", "arena", "verify", "speed"),
        }
        assert all(step["tokens"] and "refused" not in step["detail"] for step in list(passed.values())[1:])

    def test_speed_probe_times_three_parts_and_compiles_and_allocates_nothing(self, engine):
        status = engine.status()
        step, speed = steps_of(status)["speed"], status["speed"]
        print(step, speed)
        assert (step["compiles"], "device allocation" in step["detail"]) == (0, False)
        assert speed["device"].startswith("NVIDIA")
        sizes = {timing["name"]: timing["size"] for timing in speed["timings"]}
        assert sizes == {"prefill": 1024, "decode": 16, "batch": 256}

    def test_memory_split_and_start_up_times_agree_with_vllms_log(self, engine):
        assert_split_agrees_with_the_log(engine)
        stages = {stage["name"]: stage["seconds"] for stage in engine.status()["startup"]}
        assert list(stages) == ["imports", "weights", "profile", "capture", "server"]
        assert stages["weights"] >= float(re.search(r"memory and (\S+) seconds", engine.log)[1])

    @pytest.mark.parametrize(
        "mix",
        [pytest.param(mix, marks=[] if mix == "heavy" else [pytest.mark.slow]) for mix in traffic.MIXES],
    )
    def test_ramp_to_1024_users_allocates_nothing(self, engine, mix):
        assert ramped(engine, mix) == NOTHING

    def test_random_traffic_compiles_and_allocates_nothing(self, engine):
        assert fuzzed(engine) == NOTHING
        assert engine.status()["workers"][0]["lateCompileCount"] == 0

    def test_killed_agent_neither_restarts_nor_rewarms_the_engine(self, engine):
        before = engine.status()
        engine.kill_agent()
        assert engine.post("/v1/completions", {"prompt": "hi"})["usage"]["completion_tokens"] > 0
        posts = engine.log.count("POST /v1/")
        engine.start_agent()
        after = engine.wait_phase("Warm")
        assert engine.log.count("POST /v1/") == posts
        assert (after["boot"], after["warmup"]) == (before["boot"], before["warmup"])
        assert after["workers"][0]["baseline"] == before["workers"][0]["baseline"]

    def test_metrics_agree_with_torch(self, engine):
        engine.probe("flush")
        expected = 'glowplug_allocator_reserved_bytes{engine="0",rank="0"} '
        reserved = engine.probe()["reserved"] << 20

        def exported():
            return float(engine.agent_get("/metrics")[1].split(expected)[1].split()[0])

        assert engine.wait(lambda: exported() == reserved, "a new sample", 20)
        assert reserved < engine.status()["workers"][0]["baseline"]["allocator"]["reservedBytes"]

    def test_builder_makes_the_kernels_that_the_sweeps_need_and_no_other(self, engine):
        """How far the engine's own builder got depends on the machine's load, so this runs another."""
        assert (engine.folder / kernel_builder.STARTED_FILE).exists()
        cache = Path(engine.env["TRITON_CACHE_DIR"])
        kernels = ("_fill_logprob_token_ids_kernel", "_topp_sb_stats_kernel")
        removed = [path for name in kernels for path in sorted(cache.glob(f"*/__grp__{name}.json"))[::16]]
        for path in removed:
            path.unlink()
        sampler = {"vocab_size": 128256, "max_num_seqs": 1024, "max_logprobs": 20}
        sampler |= {"dtype": "bfloat16", "capability": 90, "processors": 132}
        given = json.dumps([["sampler-kernels", "logprob-token-ids"], sampler, 2, os.getpid()])
        env = engine.env | {
            "PYTHONPATH": str(REPO / "runtime"),
            "CUDA_VISIBLE_DEVICES": "",
            "VLLM_PLUGINS": "",
        }
        command = [*engine.launcher, "python3", "-m", kernel_builder.__name__, given]
        assert len(subprocess.check_output(command, env=env)) == len(removed) > 10
        assert all(path.exists() for path in removed)

    def test_next_start_builds_nothing_shortens_the_sweep_and_is_as_warm(self, engine):
        compiled = sum(step["compiles"] for step in engine.status()["warmup"]["steps"])
        engine.stop()
        engine.start()
        status = engine.wait_phase("Warm")
        assert_loaded_from_records(status, compiled)
        assert (status["caches"]["source"], status["caches"]["savedSeconds"] is None) == ("Disk", False)
        assert fuzzed(engine, [0]) == NOTHING
        assert ramped(engine, "heavy") == NOTHING


def assert_loaded_from_records(status, count):
    [worker], steps = status["workers"], steps_of(status)
    assert (status["warnings"], status["pluginErrors"], worker["modelCompile"]) == ([], [], "Loaded")
    kernels = {name: worker["kernels"][name] for name in ("built", "builtAhead", "recorded", "dropped")}
    assert kernels == {"built": 0, "builtAhead": 0, "recorded": count, "dropped": 0}
    assert steps["logprob-token-ids"]["requests"] == 3
    assert "only spot checks" in steps["sampler-kernels"]["detail"]
    assert {steps[name]["outcome"] for name in ("json-schema", "full-batch", "arena", "verify")} == {"Passed"}


@pytest.mark.slow
def test_kernels_are_found_although_vllm_moves_tritons_cache(tmp_path):
    """With no TRITON_CACHE_DIR, as in an injected pod. Unlike Llama, this model has an AOT compile."""
    qwen = ["--hf-overrides", '{"architectures": ["Qwen3ForCausalLM"]}']
    env = caches_in(tmp_path) | {"TRITON_HOME": str(tmp_path)}
    engine = Engine(tmp_path, "gpu", LLAMA + PROBE + qwen, env=env)
    engine.command[:0] = ["env", "-u", "TRITON_CACHE_DIR"]
    with engine:
        first = engine.wait_phase("Warm")
        assert first["workers"][0]["modelCompile"] == "Built"
    with engine:
        compiled = sum(step["compiles"] for step in first["warmup"]["steps"])
        assert_loaded_from_records(engine.wait_phase("Warm"), compiled)
        assert fuzzed(engine) == NOTHING


@pytest.mark.slow
def test_nothing_is_cold_with_the_extensible_cache_off(tmp_path, caches):
    args = [*LLAMA, *PROBE, "--no-enable-extensible-kv-cache", "--enable-sleep-mode"]
    with Engine(tmp_path, "gpu", args, env=caches) as engine:
        engine.wait_ready()
        assert "Extended KV cache" not in engine.log
        assert_split_agrees_with_the_log(engine, r"Available KV cache memory: (\S+) GiB")
        assert fuzzed(engine) == NOTHING
        engine.post("/sleep?level=1")
        asleep = memory_split(engine)
        assert asleep["weights"] + asleep["kvCache"] < 0.01


def wait_ready_beside_an_early_user(engine):
    engine.wait_healthy()
    codes = set()
    while (status := engine.status())["phase"] in ("Starting", "Warming"):
        # To repeat all of the long sweep beside this user would take minutes.
        sweep = steps_of(status).get("logprob-token-ids") if status["warmup"] else None
        if not (sweep and sweep["outcome"] == "Running" and sweep["requests"] > 40):
            early = {"prompt": "early", "top_p": 0.5, "max_tokens": 4}
            codes.add(fetch(f"{engine.url}/v1/completions", early)[0])
        time.sleep(0.2)
    assert (codes, engine.status()["phase"]) == ({200}, "Warm")


@pytest.mark.slow
def test_nothing_is_cold_after_a_sleep_and_a_wake_in_two_parts(tmp_path, caches):
    args, warmup = [*LLAMA, *PROBE, "--enable-sleep-mode"], {"timeoutSeconds": 2400}
    with Engine(tmp_path, "gpu", args, agent="sidecar", env=caches, warmup=warmup) as engine:
        wait_ready_beside_an_early_user(engine)
        posts = engine.log.count("POST /v1/")
        engine.post("/sleep?level=0")
        assert not engine.wait_phase("Asleep")["ready"]
        engine.post("/wake_up")
        engine.wait_ready()

        engine.post("/sleep?level=1")
        engine.wait_phase("Asleep")
        asleep = memory_split(engine)
        assert asleep["weights"] + asleep["kvCache"] < 0.01
        engine.post("/wake_up?tags=weights")
        half = memory_split(engine)
        assert half["weights"] > 3 > half["kvCache"]
        # A new agent has to find out for itself that the engine is half awake.
        engine.kill_agent()
        engine.start_agent()
        engine.wait_phase("Asleep")
        assert engine.log.count("POST /v1/") == posts
        engine.post("/wake_up?tags=kv_cache")
        assert engine.wait_phase("Warm")["warnings"] == []
        assert_split_agrees_with_the_log(engine)
        assert fuzzed(engine) == NOTHING
