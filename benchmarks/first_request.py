"""The first request of each kind against later ones, on CPU vLLM with empty caches."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from benchmarks.common import publish
from tests.rigs import narrow, speech
from tests.rigs.engine import FLOAT32, SMALL, Engine
from tests.rigs.paths import MODELS
from tests.rigs.require import require_engine

LATER = 9
# Not the warm-up's schema: vLLM keeps the grammars that it has compiled.
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "logprobs": {"logprobs": 3},
    "JSON schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    },
}
SPEECH_KINDS: dict[str, dict[str, Any]] = {
    "transcription": {"language": "en"},
    "language detection": {},
    "timestamps": {"language": "en", "response_format": "verbose_json"},
}


@dataclass(frozen=True)
class Server:
    """How vLLM is started, what glowplug is told, and how a user asks."""

    args: Sequence[str] = ()
    warmup: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    chat: bool = False
    whisper: bool = False


SERVERS = {
    "default": Server(),
    "chat-only": Server(
        [*narrow.NEEDS_SYSTEM, *narrow.CHAT_ONLY], {"skip": ["completions", "full-batch"]}, chat=True
    ),
    "header": Server(narrow.NEEDS_TENANT, {"headers": narrow.TENANT_HEADERS}, narrow.TENANT),
    "whisper": Server(whisper=True),
}


def prepare(engine: Engine, server: Server, options: dict[str, Any], number: int) -> Callable[[], object]:
    """Returns the call to time. Each `number` gives another prompt or clip."""
    if server.whisper:
        clip = speech.tone(200 + 20 * number)
        return partial(speech.transcribe, engine, clip, max_completion_tokens=2, **options)
    # Short, so that the model's own time hides as little as possible.
    text, body = f"City {number}:", {"max_tokens": 2, "temperature": 0} | options
    if server.chat:
        body["messages"] = [narrow.MESSAGES[0], {"role": "user", "content": text}]
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]} if "logprobs" in body else {}
    else:
        body["prompt"] = text
    return partial(engine.post, "/v1/chat/completions" if server.chat else "/v1/completions", body)


def milliseconds(send: Callable[[], object]) -> float:
    started = time.perf_counter()
    send()
    return (time.perf_counter() - started) * 1000


def measure(folder: Path, server: Server, agent: Literal["run"] | None) -> dict[str, str]:
    caches = {name: str(folder / name) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")}
    (folder / "TMPDIR").mkdir(parents=True)
    model = [speech.WHISPER] if server.whisper else [str(MODELS / "smol"), "--max-model-len", "512"]
    args = [*model, *SMALL, *FLOAT32, *server.args]
    env = caches | (speech.DECODERS if server.whisper else narrow.ENV)
    with Engine(folder, "cpu", args, agent=agent, env=env, warmup=server.warmup) as engine:
        engine.headers = dict(server.headers)
        engine.wait_ready()
        column = {"Time to Ready (s)": f"{time.monotonic() - engine.started:.0f}"}
        for name, options in (SPEECH_KINDS if server.whisper else KINDS).items():
            first, *rest = (milliseconds(prepare(engine, server, options, n)) for n in range(1 + LATER))
            later = statistics.median(rest)
            column[f"{name}: first / later (ms)"] = f"{first:.0f} / {later:.0f}"
            column[f"{name}: within 2 times later + 100 ms"] = "yes" if first <= 2 * later + 100 else "no"
    return column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    for name in parser.parse_args().servers:
        whisper = SERVERS[name].whisper
        require_engine("audio" if whisper else "cpu")
        with tempfile.TemporaryDirectory() as scratch:
            columns = {
                "stock": measure(Path(scratch, "a"), SERVERS[name], None),
                "glowplug": measure(Path(scratch, "b"), SERVERS[name], "run"),
            }
        suffix = "" if name == "default" else f"-{name}"
        publish(
            f"first-request{suffix}",
            "CPU, whisper-tiny" if whisper else f"CPU, SmolLM2-135M, {name}",
            columns,
        )


if __name__ == "__main__":
    main()
