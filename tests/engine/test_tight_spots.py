"""The pretend GPU with too little memory, a skipped step, and a plugin that fails everywhere."""

import json
from pathlib import Path

import pytest

from glowplug_plugin.kernel_store import digest
from tests.rigs.engine import LLAMA, PROBE, Engine, steps_of

pytestmark = pytest.mark.usefixtures("gpu_rig")
EAGER = [*LLAMA, "--enforce-eager"]
RARE = {"prompt": "hi", "logprobs": 0, "logprob_token_ids": [7, 8, 9]}


class TestLittleRoom:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        args = [*EAGER, *PROBE, "--kv-cache-memory-bytes", str(73 << 30), "--no-enable-extensible-kv-cache"]
        skip = {"skip": ["logprob-token-ids", "sampler-kernels"]}
        folder = tmp_path_factory.mktemp("e")
        # With no records, which other tests leave in the rig's cache.
        env = {"VLLM_CACHE_ROOT": str(folder / "vllm")}
        with Engine(folder, "gpu", args, warmup=skip, env=env) as engine:
            engine.wait_ready()
            yield engine

    def test_warm_up_shrinks_to_fit_and_says_what_to_change(self, engine):
        status = engine.status()
        assert status["workers"][0]["sample"]["allocator"]["ooms"] == 0
        assert status["workers"][0]["graphs"] == "Off"
        assert steps_of(status)["full-batch"]["outcome"] == "Warning"
        assert "of 1024 sequences were sent" in status["message"]
        assert 256 < status["workers"][0]["largestBatch"] < 1024
        assert "--gpu-memory-utilization" in status["message"]

    def test_late_compile_is_counted_and_named_in_eager_mode(self, engine):
        engine.post("/v1/completions", RARE)
        late = engine.wait(lambda: engine.status()["workers"][0]["lateCompiles"], "a late compile", 20)
        assert "_fill_logprob_token_ids_kernel(NUM_TOPK=0, PADDED_COLS=4)" in [each["name"] for each in late]
        assert 'glowplug_late_compiles_total{engine="0",rank="0"} 0.0' not in engine.agent_get("/metrics")[1]

    def test_late_kernel_is_not_late_in_the_next_start_and_altered_records_are_dropped(self, engine):
        def records():
            return [path for path in engine.folder.rglob("kernels/*.json") if "_fill_log" in path.read_text()]

        engine.post("/v1/completions", RARE)
        [path] = engine.wait(records, "the record", 20)
        engine.stop()
        # One has the constants of another variant, and the other is no longer what its name says.
        record = json.loads(path.read_text())
        variant = json.loads(record["variant"]) | {"constant_vals": [0, 8], "key": "other"}
        altered = record | {"variant": json.dumps(variant)}
        path.with_stem(digest(altered)).write_text(json.dumps(altered))
        path.with_stem("0" * 32).write_text(path.read_text())

        engine.start()
        assert engine.wait_phase("Warm")["workers"][0]["kernels"]["dropped"] == 2
        before = engine.probe()
        engine.post("/v1/completions", RARE)
        after = engine.probe()
        assert (after["compiles"], after["loads"]) == (before["compiles"], before["loads"])


def test_plugin_that_raises_in_every_hook_leaves_vllm_serving(tmp_path):
    raised = tmp_path / "raised"
    raised.mkdir()
    env = {"PYTHONPATH": str(Path(__file__).with_name("sabotage")), "SABOTAGE_MARKS": str(raised)}
    # With no records, so that there is a compile to hook.
    env["VLLM_CACHE_ROOT"] = str(tmp_path / "vllm")
    args = [*EAGER, "--max-num-seqs", "8", "--enable-sleep-mode"]
    with Engine(tmp_path, "gpu", args, env=env, warmup={"skip": ["logprob-token-ids"]}) as engine:
        engine.wait_ready()
        (raised / "fail-reports").touch()
        engine.wait(lambda: len(list(raised.glob("*.report"))) == 3, "failed reports", 20)
        engine.post("/sleep?level=1")
        engine.post("/wake_up")
        assert engine.post("/v1/completions", {"prompt": "hi"})["usage"]["completion_tokens"] > 0
        hooks = (raised / "hooks").read_text().split()
        assert len(hooks) > 15
        assert [hook for hook in hooks if not (raised / hook).exists()] == []
        assert any("sabotaged" in error for error in engine.status()["pluginErrors"])
        assert "glowplug failed in execute_model" in engine.log
