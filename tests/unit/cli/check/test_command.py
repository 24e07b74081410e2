"""Against a stand-in that moves a virtual clock, so the machine's speed decides nothing."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from click.testing import CliRunner

from glowplug_cli.check import server
from glowplug_cli.main import main
from tests.rigs.engine import free_port
from tests.rigs.standin import read_form

KEY = "k-0123456789"
GENERATION = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
SPEECH = ("/v1/audio/transcriptions", "/v1/audio/translations")


class Vllm:
    """Like vLLM, it is slow for each new schema, image and prefix, however warm it is."""

    def __init__(self):
        self.now, self.routes, self.key, self.model = 0.0, GENERATION, "", "m"
        self.cold, self.seen, self.bodies, self.connections = {}, set(), [], set()
        self.metrics, self.fault, self.keeps_alive = "vllm:num_requests_running 0", lambda *_: None, True

    async def __call__(self, request):
        self.connections.add(request.transport.get_extra_info("peername"))
        response = await self._answer(request)
        if not self.keeps_alive:
            response.force_close()
        return response

    async def _answer(self, request):
        given = request.headers.get("Authorization")
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": f"{given} is wrong"}, status=401)
        if request.path == "/metrics":
            return web.Response(text=self.metrics)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "adapter", "parent": "m"}, {"id": self.model}]})
        if request.path not in self.routes:
            return web.json_response({"detail": "Not Found"}, status=404)
        body = await (read_form(request) if request.path in SPEECH else request.json())
        self.bodies.append(body)
        if (fault := self.fault(request.path, body)) == "hang":
            await asyncio.Event().wait()
        if isinstance(fault, web.Response):
            return fault
        if fault:
            return web.json_response({"error": {"message": f"\x1b[2J[red]{given}"}}, status=fault)
        self.now += 0.05 + sum(self.cold.pop(name) for name in [*body, request.path] if name in self.cold)
        cached = [str(body.get("response_format")), f"{body.get('cache_salt')}"]
        media = any(kind in str(body.get("messages")) for kind in ("_url", "input_audio"))
        for thing in cached + [str(body.get("messages"))] * media + [str(body.get("file"))]:
            self.now += 0.4 * (thing not in self.seen and thing != "None")
            self.seen.add(thing)
        if request.path in SPEECH:
            return web.json_response({"text": ""})
        return web.json_response({"usage": {"completion_tokens": 2, "total_tokens": 9}})


@pytest.fixture
def vllm(serve, monkeypatch):
    vllm = Vllm()
    vllm.url = serve(vllm)
    monkeypatch.setattr(server, "time", SimpleNamespace(perf_counter=lambda: vllm.now))
    return vllm


def check(*args, key=None, **env):
    return CliRunner().invoke(main, ["check", *args], env={"VLLM_API_KEY": key, "FORCE_COLOR": None, **env})


def verdicts(url, *args):
    result = check("--json", url, *args)
    return result.exit_code, {path["name"]: path["verdict"] for path in json.loads(result.stdout)["paths"]}


def test_cold_paths_are_named_and_a_second_check_finds_them_warm(vllm):
    vllm.cold = {"logprobs": 11.05, "response_format": 5.95}
    first, second = check(vllm.url), check(vllm.url)
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert "Cold: logprobs, json-schema. First requests took 17.0 s longer" in first.stdout
    assert "logprobs 11.5 s 450 ms cold" in " ".join(first.stdout.split())
    assert "a second one will call them warm" in first.stdout
    assert "only the first check after a start" in second.stdout
    assert first.stderr == ""


def test_no_cache_makes_later_requests_faster_than_the_first(vllm):
    report = json.loads(check("--json", vllm.url).stdout)
    assert len(report["paths"]) == 18
    assert [path["name"] for path in report["paths"] if path["firstMs"] != path["laterMs"]] == []
    assert len({body["cache_salt"] for body in vllm.bodies}) == len(vllm.bodies)


def test_it_is_gentle_and_stays_on_one_connection(vllm):
    assert check(vllm.url).exit_code == 0
    assert (len(vllm.bodies), len(vllm.connections)) == (102, 1)
    assert {body.get("max_tokens") or body["max_output_tokens"] for body in vllm.bodies} == {2}
    assert {body["model"] for body in vllm.bodies} == {"m"}
    assert not any(isinstance(body.get("prompt"), list) for body in vllm.bodies)
    assert verdicts(vllm.url, "--batch", "4")[1]["batch"] == "warm"
    assert any(body.get("prompt") == [vllm.bodies[0]["prompt"]] * 4 for body in vllm.bodies)


@pytest.mark.parametrize("store", ["", "# TYPE vllm:kv_offload_store_bytes_total counter"])
def test_requests_opt_out_of_a_kv_store_only_if_there_is_one(vllm, store):
    vllm.metrics += f"\n{store}"
    assert check(vllm.url).exit_code == 0
    assert {"kv_transfer_params" in body for body in vllm.bodies} == {bool(store)}


def test_a_close_call_is_settled_by_more_samples_of_the_noise(vllm):
    def stall_twice(_path, _body):
        vllm.now += 0.6 * (len(vllm.bodies) in (7, 150))

    vllm.fault = stall_twice
    assert check(vllm.url).exit_code == 0
    assert len(vllm.bodies) == 202


@pytest.mark.parametrize("metrics", ["vllm:num_requests_running 0\nvllm:spec_decode_num_drafts 0", "other 1"])
def test_no_top_k_goes_to_an_engine_that_may_speculate(vllm, metrics):
    vllm.metrics = metrics
    assert verdicts(vllm.url)[1]["top-k"] == "skipped"
    assert {body.get("top_k", -1) for body in vllm.bodies} == {-1}


@pytest.mark.parametrize(
    ("routes", "cold", "named"),
    [
        (["/v1/embeddings", "/v1/score"], "/v1/embeddings", "embeddings"),
        (["/classify", "/v1/score", "/v2/rerank"], "/v2/rerank", "rerank"),
        (["/v1/chat/completions"], "top_logprobs", "logprobs"),
        (["/v1/completions"], "logprobs", "logprobs"),
    ],
)
def test_each_kind_of_server_gets_the_requests_that_it_takes(vllm, routes, cold, named):
    vllm.routes, vllm.cold = routes, {cold: 6}
    code, found = verdicts(vllm.url)
    assert (code, [name for name in found if found[name] not in ("warm", "skipped")]) == (1, [named])


def test_a_server_that_takes_nothing_is_not_warm(vllm):
    vllm.routes = ()
    result = check(vllm.url)
    assert result.exit_code == 2
    assert "Cannot tell. The server took none" in result.stdout


def test_a_busy_server_gets_no_more_requests(vllm):
    vllm.fault = lambda *_: len(vllm.bodies) > 8 and 429
    result = check(vllm.url)
    assert (result.exit_code, len(vllm.bodies)) == (2, 9)
    assert "is busy" in result.stdout


def test_a_request_that_hangs_ends_the_check(vllm):
    vllm.fault = lambda *_: "hang"
    result = check("--timeout", "1", "--model", "m", vllm.url)
    assert result.exit_code == 2
    assert "Raise --timeout" in result.output


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_failing_path_is_not_warm_and_the_servers_text_is_harmless(vllm, form):
    vllm.key, vllm.model = KEY, "[bold]m\x1b]0;title\x07\x9b"
    vllm.fault = lambda path, _: path == "/v1/responses" and 500
    result = check(vllm.url, *form, key=f"{KEY}\n", COLUMNS="120")
    assert result.exit_code == 2
    assert "Requests failed for responses" in result.stdout
    assert "[red]Bearer ***" in result.stdout
    assert "[bold]m" in result.stdout
    assert not any(bad in result.output for bad in (KEY, "\x1b", "u001b", "\x9b"))


@pytest.mark.parametrize(("key", "what"), [(None, "needs a key"), ("k-wrong", "refused the key")])
def test_a_missing_or_wrong_key_names_the_variable(vllm, key, what):
    vllm.key = KEY
    result = check(vllm.url, key=key)
    assert (result.exit_code, result.output) == (
        2,
        f"Error: {vllm.url} {what} (401). Set VLLM_API_KEY to its key.\n",
    )


def test_the_key_goes_only_to_a_server_whose_certificate_is_trusted(vllm, serve, certificate):
    tls, ca_file = certificate
    url = serve(vllm, tls)
    refused = check(url, key=KEY)
    assert (refused.exit_code, vllm.connections) == (2, set())
    assert "--ca-file" in refused.stderr
    assert check(url, "--ca-file", ca_file).exit_code == 0


def test_a_slow_handshake_is_not_counted(vllm, serve, certificate):
    def slow(*_):
        vllm.now += 5

    tls, ca_file = certificate
    tls.sni_callback, vllm.keeps_alive, vllm.routes = slow, False, ["/v1/embeddings"]
    report = json.loads(check("--json", "--ca-file", ca_file, serve(vllm, tls)).stdout)
    assert vllm.now > 30
    assert [path["firstMs"] for path in report["paths"] if path["firstMs"]] == [450]


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_written_as_for_a_client(ending):
    assert server.address_of(f"https://host/team{ending}", "").url == "https://host/team"
    assert server.address_of(f"localhost:8000{ending}", "").url == "http://localhost:8000"


@pytest.mark.parametrize(
    ("args", "key", "remedy"),
    [
        (["ftp://127.0.0.1"], None, "such as http://localhost:8000"),
        (["http://127.0.0.1:port"], None, "such as http://localhost:8000"),
        (["http://me:hunter2@127.0.0.1:{free}"], None, "Put the key in VLLM_API_KEY"),
        (["{url}?key=hunter2"], None, "Put the key in VLLM_API_KEY"),
        (["{url}"], "hunter2\nmore", "Set it to the bare key"),
        (["127.0.0.1:{free}"], None, "Check the port"),
        (["{url}/elsewhere"], None, "Check the URL and the key, or give --model"),
        (["{url}", "--model", "other"], None, "one of: m, adapter"),
        (["{url}", "--ca-file", "missing.pem"], None, "No such file"),
        (["{url}", "--ca-file", __file__], None, "Give a PEM file"),
    ],
)
def test_bad_input_gets_one_line_with_the_remedy(vllm, args, key, remedy):
    result = check(*(arg.format(url=vllm.url, free=free_port()) for arg in args), key=key)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert remedy in result.stderr
    assert "hunter2" not in result.stderr


def test_json_is_printed_even_when_nothing_answers():
    result = check("--json", f"127.0.0.1:{free_port()}")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (2, "unknown")


def test_progress_goes_to_a_terminals_standard_error(vllm):
    result = check("--json", vllm.url, FORCE_COLOR="1", TERM="xterm")
    assert json.loads(result.stdout)["verdict"] == "warm"
    assert "17/18" in result.stderr


def test_chat_only_server_whose_template_wants_a_system_message_is_timed(vllm):
    vllm.routes, vllm.cold = ("/v1/chat/completions",), {"top_logprobs": 9}
    vllm.fault = lambda _, body: 400 if body["messages"][0]["role"] != "system" else None
    code, found = verdicts(vllm.url)
    assert (code, found["chat"], found["logprobs"]) == (1, "warm", "cold")


def test_server_that_only_transcribes_is_timed_with_a_new_clip_each_time(vllm):
    vllm.routes, vllm.cold = SPEECH, {"response_format": 4}
    code, found = verdicts(vllm.url)
    warm = {name for name in found if found[name] == "warm"}
    assert (code, found["timestamps"]) == (1, "cold")
    assert warm == {"transcription", "speech-stream", "language-detection", "translation"}
    assert len({body["file"] for body in vllm.bodies}) == len(vllm.bodies)


def test_speech_server_with_no_audio_decoder_is_told_the_remedy(vllm):
    vllm.routes = SPEECH
    vllm.fault = lambda *_: web.json_response({"error": "Invalid or unsupported audio file."}, status=400)
    result = check("--json", vllm.url)
    assert (result.exit_code, "pip install 'vllm[audio]'" in json.loads(result.stdout)["message"]) == (
        2,
        True,
    )


def test_chat_server_with_no_audio_decoder_can_still_be_warm(vllm):
    missing = {"error": "Please install vllm[audio] for audio support"}
    vllm.fault = lambda _, body: "input_audio" in str(body) and web.json_response(missing, status=500)
    code, found = verdicts(vllm.url)
    assert (code, found["audio"], found["video"]) == (0, "skipped", "warm")
