"""Real vLLM that accepts only some requests becomes warm, and a user's first logprobs compile nothing."""

import json

import pytest

from tests.engine.test_images import write_llava
from tests.rigs import narrow
from tests.rigs.engine import FLOAT32, LLAMA, PROBE, SMALL, Engine, fetch, steps_of
from tests.rigs.paths import MODELS

pytestmark = pytest.mark.slow

TINY = [str(MODELS / "tiny"), *SMALL, *FLOAT32, "--max-model-len", "512"]
CLASSIFIER = [*TINY, "--convert", "classify", "--load-format", "dummy"]
SAMPLING = {"streaming", "logprobs", "sampler-kernels", "long-prompt", "prompt-logprobs", "verify", "speed"}
CHAT = "/v1/chat/completions"
CHAT_LOGPROBS = (CHAT, {"messages": narrow.MESSAGES, "max_tokens": 2, "logprobs": True, "top_logprobs": 3})
LOGPROBS = {"prompt": [5, 6, 7], "max_tokens": 2, "logprobs": 3, "return_tokens_as_token_ids": True}
MASK = ["--return-sampling-mask", "--logprobs-mode", "processed_logprobs"]


def passed(engine):
    """Waits for a warm-up with no warning, and returns the steps that passed, each with tokens."""
    status = engine.wait_phase("Warm")
    assert (status["warnings"], status["pluginErrors"]) == ([], [])
    steps = {name: step for name, step in steps_of(status).items() if step["outcome"] == "Passed"}
    assert [name for name, step in steps.items() if not step["tokens"]] == ["engine"]
    return set(steps)


def late_compiles(engine, path, body):
    """Sends a user's request, and counts what the worker has compiled since it was Ready."""
    assert engine.post(path, body)["choices"][0]["logprobs"]
    # A worker reports once a second. Two falls of its age are a report that began after the answer.
    for _ in range(2):
        ages = [engine.status()["workers"][0]["ageSeconds"]]

        def has_reported(ages=ages):
            ages.append(engine.status()["workers"][0]["ageSeconds"])
            return ages[-1] < ages[-2]

        engine.wait(has_reported, "a report", 60)
    return engine.status()["workers"][0]["lateCompileCount"]


@pytest.mark.usefixtures("cpu_rig")
class TestOnTheCpu:
    def test_chat_only_server_that_wants_a_header_and_a_system_message(self, tmp_path):
        args = [*TINY, *narrow.NEEDS_SYSTEM, *narrow.CHAT_ONLY, *narrow.NEEDS_TENANT]
        warmup = {"headers": narrow.TENANT_HEADERS}
        with Engine(tmp_path, "cpu", args, env=narrow.ENV, warmup=warmup) as engine:
            assert passed(engine) >= SAMPLING | {"chat", "json-schema", "responses", "messages", "full-batch"}
            steps = steps_of(engine.status())
            assert steps["completions"]["outcome"] == "Skipped"
            # The logprobs kernel is compiled here, so the count below could rise.
            assert steps["logprobs"]["compiles"] > 0
            assert engine.status()["workers"][0]["largestBatch"] == 8
            assert fetch(engine.url + CHAT, CHAT_LOGPROBS[1])[0] == 401
            engine.headers = narrow.TENANT
            assert late_compiles(engine, *CHAT_LOGPROBS) == 0

    def test_chat_only_server_with_completions_and_the_full_batch_skipped(self, tmp_path):
        args, warmup = (
            [*TINY, *narrow.NEEDS_SYSTEM, *narrow.CHAT_ONLY],
            {"skip": ["completions", "full-batch"]},
        )
        with Engine(tmp_path, "cpu", args, env=narrow.ENV, warmup=warmup) as engine:
            assert passed(engine) >= SAMPLING | {"chat"}
            assert late_compiles(engine, *CHAT_LOGPROBS) == 0

    def test_server_that_wants_a_header_and_is_given_an_adapter(self, tmp_path):
        args = [*TINY, *narrow.NEEDS_TENANT, "--enable-lora", "--max-lora-rank", "8", "--dtype", "bfloat16"]
        env = narrow.ENV | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        load = {
            "path": "/v1/load_lora_adapter",
            "body": {"lora_name": "a", "lora_path": f"{MODELS}/tiny-lora"},
        }
        warmup = {"headers": narrow.TENANT_HEADERS, "requests": [load]}
        with Engine(tmp_path, "cpu", args, agent="sidecar", env=env, warmup=warmup) as engine:
            expected = SAMPLING | {"completions", "chat", "requests", "lora", "full-batch"}
            assert passed(engine) >= expected
            engine.headers = narrow.TENANT
            assert late_compiles(engine, "/v1/completions", LOGPROBS | {"model": "a"}) == 0
            # An agent that has lost its record warms the same boot again.
            engine.kill_agent()
            (tmp_path / "state.json").unlink()
            engine.start_agent()
            assert passed(engine) >= expected

    @pytest.mark.parametrize("flag", ["--skip-tokenizer-init", "--tokens-only"])
    def test_engine_with_no_tokenizer(self, tmp_path, flag):
        with Engine(tmp_path, "cpu", [*TINY, flag]) as engine:
            assert passed(engine) >= SAMPLING | {"completions", "full-batch"}
            assert late_compiles(engine, "/v1/completions", LOGPROBS) == 0

    def test_pooling_model_with_no_tokenizer(self, tmp_path):
        # Not an embedder: vLLM's scoring API, which that has, does not start without a tokenizer.
        with Engine(tmp_path, "cpu", [*CLASSIFIER, "--skip-tokenizer-init"]) as engine:
            assert passed(engine) >= {"classification", "long-prompt", "full-batch", "verify"}

    def test_model_that_only_classifies_tokens(self, tmp_path):
        args = [*CLASSIFIER, "--pooler-config", '{"task": "token_classify"}']
        with Engine(tmp_path, "cpu", args) as engine:
            assert passed(engine) >= {"long-prompt", "full-batch", "verify"}
            assert steps_of(engine.status())["classification"]["outcome"] == "Skipped"


@pytest.mark.usefixtures("gpu_rig")
class TestOnThePretendGpu:
    """The sampling mask needs the newer model runner, and the arena needs CUDA. The CPU build has neither."""

    ARGS = (*LLAMA, *PROBE, "--enforce-eager", "--max-num-seqs", "32")

    def test_sampling_mask(self, tmp_path):
        with Engine(tmp_path, "gpu", [*self.ARGS, *MASK], warmup={"skip": ["logprob-token-ids"]}) as engine:
            assert passed(engine) >= SAMPLING | {"completions", "chat", "full-batch", "arena"}
            before = engine.probe()
            engine.post("/v1/completions", LOGPROBS | {"top_k": 40})
            after = engine.probe()
            assert (after["allocs"], after["compiles"]) == (before["allocs"], before["compiles"])

    def test_chat_only_server(self, tmp_path):
        args = [*self.ARGS, *narrow.NEEDS_SYSTEM, *narrow.CHAT_ONLY, "--max-logprobs", "3"]
        with Engine(tmp_path, "gpu", args, env=narrow.ENV) as engine:
            assert passed(engine) >= SAMPLING | {"chat", "logprob-token-ids", "full-batch", "arena"}
            before = engine.probe()
            engine.post(*CHAT_LOGPROBS)
            after = engine.probe()
            assert (after["allocs"], after["compiles"]) == (before["allocs"], before["compiles"])

    def test_encoder_only_instance(self, tmp_path):
        producer = {"ec_connector": "ECExampleConnector", "ec_role": "ec_producer"}
        producer["ec_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "encoded")}
        args = [write_llava(tmp_path / "llava"), "--load-format", "dummy", "--enforce-eager"]
        args += [
            "--mm-encoder-only",
            "--no-enable-prefix-caching",
            "--ec-transfer-config",
            json.dumps(producer),
        ]
        with Engine(tmp_path, "gpu", args) as engine:
            assert passed(engine) >= {"chat", "images", "verify"}
