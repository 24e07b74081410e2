"""Real CPU vLLM that hangs, that only looks as if it did, and that cannot start."""

import contextlib
import http.client
import http.server
import itertools
import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from glowplug_agent.api.config import Step
from glowplug_plugin.channel import SOCKET_FILE
from tests.rigs.engine import FLOAT32, LLAMA, Engine, fetch
from tests.rigs.paths import MODELS

pytestmark = pytest.mark.usefixtures("cpu_rig")
HANG_SECONDS = 24
ARGS = [
    *(str(MODELS / "tiny"), *FLOAT32, "--enforce-eager", "--kv-cache-memory-bytes", str(1 << 28)),
    # A prompt is read in small steps, so that a slowed worker's prefill is long and never still.
    *("--max-num-seqs", "1", "--max-num-batched-tokens", "2", "--distributed-executor-backend", "mp"),
]
OTHER_STEPS = [step for step in Step if step is not Step.COMPLETIONS]


def process(engine, title):
    family = psutil.Process(engine.process.pid).children(recursive=True)
    [found] = [each for each in family if title in " ".join(each.cmdline())]
    return found


@contextlib.contextmanager
def stopped(engine, title):
    found = process(engine, title)
    found.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.send_signal(signal.SIGCONT)


def complete(engine, **body):
    return fetch(f"{engine.url}/v1/completions", {"prompt": "hi", "max_tokens": 2, **body})[0]


def phases_during(engine, seconds):
    end, seen = time.monotonic() + seconds, set()
    while time.monotonic() < end:
        seen.add(engine.status()["phase"])
        time.sleep(0.2)
    return seen


@contextlib.contextmanager
def in_place_of_the_agent(engine):
    """Yields a function that sends the API server a command, and returns the report that answers it.

    The agent shows no counts, and would stop the engine at the end of a drain.
    """
    path, numbers = engine.folder / SOCKET_FILE, itertools.count(1)
    engine.kill_agent()
    path.unlink()
    try:
        with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as stack:
            listener.settimeout(120)
            listener.bind(str(path))
            listener.listen()
            role = None
            while role != "server":
                connection = stack.enter_context(listener.accept()[0])
                reports = map(json.loads, stack.enter_context(connection.makefile()))
                role = next(reports)["role"]

            def tell(command):
                number = next(numbers)
                connection.sendall(json.dumps({"do": command, "number": number}).encode() + b"\n")
                return next(report for report in reports if report["answered"] == number)

            yield tell
    finally:
        engine.start_agent()
        engine.wait_phase("Warm")


def post_on(connection, **body):
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "hi", **body}), headers)
    return connection.getresponse()


def assert_finishes(stream):
    text = stream.read()
    assert (b'"finish_reason":"length"' in text, text.endswith(b"[DONE]\n\n")) == (True, True)


class TestHangs:
    """One engine, in this order. The last test ends it."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, tmp_path_factory):
        options = {"warmup": {"skip": OTHER_STEPS}, "lifecycle": {"hangSeconds": HANG_SECONDS}}
        with Engine(tmp_path_factory.mktemp("e"), "cpu", ARGS, agent="sidecar", **options) as engine:
            assert engine.wait_phase("Warm")["pluginErrors"] == []
            yield engine

    @pytest.mark.slow
    def test_idle_engine_is_left_alone(self, engine):
        posts = engine.log.count("POST /v1/")
        assert phases_during(engine, HANG_SECONDS + 2) == {"Warm"}
        assert engine.log.count("POST /v1/") == posts

    @pytest.mark.slow
    def test_prefill_that_outlasts_the_limit_is_no_hang(self, engine):
        worker, done = process(engine, "Worker"), threading.Event()

        def crawl():
            while not done.is_set():
                worker.suspend()
                done.wait(0.5)
                worker.resume()
                time.sleep(0.02)

        with ThreadPoolExecutor() as pool:
            pool.submit(crawl)
            try:
                answer = pool.submit(complete, engine, prompt=[5] * 900, max_tokens=1)
                assert phases_during(engine, HANG_SECONDS + 2) == {"Warm"}
                assert not answer.done()
            finally:
                done.set()
            assert answer.result() == 200

    @pytest.mark.slow
    def test_paused_engine_with_a_waiting_request_is_no_hang(self, engine):
        with ThreadPoolExecutor() as pool:
            with stopped(engine, "Worker"):
                answer = pool.submit(complete, engine, max_tokens=200, ignore_eos=True)
                time.sleep(0.5)
            engine.post("/pause?mode=keep")
            engine.wait_phase("Asleep")
            assert phases_during(engine, HANG_SECONDS + 2) == {"Asleep"}
            assert not answer.done()
            engine.post("/resume")
            assert answer.result() == 200
        assert engine.wait_phase("Warm")["hangs"] == 0

    def test_server_counts_requests_but_not_probes_and_closes_connections_once_it_drains(self, engine):
        pooled = http.client.HTTPConnection("127.0.0.1", engine.port, timeout=120)
        with in_place_of_the_agent(engine) as tell, contextlib.closing(pooled):
            before = tell("report")["begun"]

            def counts():
                report = tell("report")
                return report["open"], report["begun"] - before

            assert [fetch(engine.url + path)[0] for path in ("/health", "/metrics")] == [200, 200]
            assert counts() == (0, 0)

            # vLLM's own count misses a request whose body is still to come.
            with socket.create_connection(("127.0.0.1", engine.port)) as upload:
                upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n")
                engine.wait(lambda: counts() == (1, 1), "open upload", 120)
            engine.wait(lambda: counts() == (0, 1), "end of the upload", 120)

            with stopped(engine, "Worker"):
                stream = post_on(pooled, max_tokens=8, ignore_eos=True, stream=True)
                assert (stream.headers["Connection"], counts()) == (None, (1, 2))
                tell("drain")
            assert_finishes(stream)
            last = post_on(pooled, max_tokens=1)
            assert (last.status, last.headers["Connection"]) == (200, "close")
            engine.wait(lambda: counts() == (0, 3), "end of the requests", 120)

    def test_stopped_core_takes_the_pod_out_although_health_is_200(self, engine):
        with stopped(engine, "EngineCore"):
            assert "takes no step" in engine.wait_phase("Draining")["message"]
            assert fetch(f"{engine.url}/health")[0] == 200
        assert engine.wait_phase("Warm")["hangs"] == 0

    def test_stopped_worker_has_vllm_stopped_for_a_restart(self, engine):
        with stopped(engine, "Worker"):
            engine.wait_phase("Draining")
            assert fetch(f"{engine.url}/health")[0] == 200
            engine.process.wait(120)
        assert (engine.status()["hangs"], (engine.folder / "restart").exists()) == (1, True)


@pytest.mark.slow
def test_drain_lets_a_stream_finish_and_then_stops_vllm_under_a_shell(tmp_path):
    engine = Engine(tmp_path, "cpu", ARGS, agent="sidecar", warmup={"skip": OTHER_STEPS})
    engine.launcher = ["sh", "-c", '"$@"; exit $?', "sh", *engine.launcher]
    with engine, contextlib.closing(http.client.HTTPConnection("127.0.0.1", engine.port)) as pooled:
        engine.wait_phase("Warm")
        with stopped(engine, "Worker"):
            stream = post_on(pooled, max_tokens=8, ignore_eos=True, stream=True)
            # As the preStop hook does.
            (tmp_path / "stopping").touch()
            engine.wait_phase("Draining")
            assert phases_during(engine, 12) == {"Draining"}
            assert (tmp_path / "stopping").exists()
        assert_finishes(stream)
        last = post_on(pooled, max_tokens=1)
        assert (last.status, last.headers["Connection"]) == (200, "close")
        engine.process.wait(120)


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def cause_of(folder, rig, args, launcher=()):
    log = folder / "termination-log"
    engine = Engine(folder, rig, args, env={"GLOWPLUG_TERMINATION_LOG": str(log)})
    engine.launcher += launcher
    with engine:
        assert engine.process.wait(600) != 0
    assert log.exists(), engine.log[-6000:]
    return log.read_text()


def test_bad_flag_is_named_without_its_value(tmp_path):
    cause = cause_of(tmp_path, "cpu", [*ARGS, "--api-kye=hunter2"])
    assert cause.startswith("glowplug: BadFlag: vLLM does not take `--api-kye`")
    assert "hunter2" not in cause


@pytest.mark.slow
def test_missing_model_is_named(tmp_path):
    assert cause_of(tmp_path, "cpu", ["acme/absent"]).startswith("glowplug: ModelNotFound: ")


@pytest.mark.slow
def test_gated_model_is_named(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = ["env", "HF_HUB_OFFLINE=0", f"HF_ENDPOINT=http://127.0.0.1:{hub.server_port}"]
        assert cause_of(tmp_path, "cpu", ["acme/gated"], online).startswith("glowplug: ModelGated: ")
        hub.shutdown()


@pytest.mark.slow
def test_model_that_does_not_fit_the_gpu_is_named_with_the_figures(tmp_path, gpu_rig):
    huge = [*LLAMA, "--enforce-eager", "--hf-overrides", '{"num_hidden_layers": 256}']
    cause = cause_of(tmp_path, "gpu", huge)
    assert cause.startswith("glowplug: OutOfGPUMemory: ")
    assert "on a GPU of 79.65 GiB" in cause
