"""The request paths that are timed. Each is one that the warm-up takes too."""

import secrets
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from glowplug_agent.api.config import Step
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.media import wav


@dataclass(frozen=True)
class Path:
    """One kind of request to time."""

    name: str
    # Called for each request. The client adds a new `cache_salt`, so the prefix cache never helps.
    request: Callable[[], Request]
    # Why it is not sent.
    left_out: str = ""


@dataclass(frozen=True)
class Target:
    """What the requests must fit."""

    model: str
    may_speculate: bool = False
    batch: int = 1


def _chat_request(model: str, content: Any = requests.TEXT, **options: Any) -> Request:
    """A chat, which is sent again after a system message if the template refuses it."""
    plain = requests.chat(model, content, **options)
    body = {**plain.body, "messages": [requests.SYSTEM, *plain.body["messages"]]}
    return replace(plain, fallbacks=(replace(plain, body=body),))


def _new_clip() -> bytes:
    """A second of sound that vLLM has not cached, at a rate that it has to resample."""
    return wav(1, 22050, secrets.randbits(32))


def _speech_request(make: Callable[..., Request], model: str, **options: Any) -> Request:
    return make(model, _new_clip(), **options)


def openers(target: Target) -> list[Path]:
    """The first paths to time. Their answers show what else to send, without warming anything unmeasured."""
    model = target.model
    return [
        Path(Step.COMPLETIONS, partial(requests.completion, model)),
        Path(Step.CHAT, partial(_chat_request, model)),
        Path(Step.TRANSCRIPTION, partial(_speech_request, requests.transcription, model)),
    ]


def followers(target: Target, answered: Collection[str]) -> list[Path]:
    """The remaining paths, given which of the `openers` were answered."""
    if not answered:
        return _pooling(target)
    return [
        *(_options(target, answered) if Step.COMPLETIONS in answered or Step.CHAT in answered else ()),
        *(_chat(target.model) if Step.CHAT in answered else ()),
        *(_speech(target.model) if Step.TRANSCRIPTION in answered else ()),
    ]


def _options(target: Target, answered: Collection[str]) -> Iterator[Path]:
    # A chat template makes the prompt longer, and the model's own time hides a stall.
    bare = Step.COMPLETIONS in answered
    ask: Callable[..., Request] = partial(requests.completion if bare else _chat_request, target.model)
    logprobs: dict[str, Any] = {"logprobs": 5} if bare else {"logprobs": True, "top_logprobs": 5}
    # On the CPU, vLLM 0.32 dies of a top-k while it speculates.
    risk = "It can kill a CPU engine that speculates, and /metrics does not rule speculation out"

    yield Path(Step.STREAMING, partial(ask, **requests.STREAM))
    yield Path("greedy", partial(ask, **requests.GREEDY))
    yield Path("top-p", partial(ask, **requests.TOP_P))
    yield Path("top-k", partial(ask, **requests.TOP_K), risk if target.may_speculate else "")
    yield Path("seeded-top-p", partial(ask, **requests.SEEDED, **requests.TOP_P))
    yield Path("penalties", partial(ask, **requests.PENALTIES))
    yield Path(Step.LOGPROBS, partial(ask, **logprobs))
    # Even a warm server compiles each new schema. With a new one each time, that cancels out.
    yield Path(Step.JSON_SCHEMA, lambda: ask(**requests.json_schema(f"f{secrets.token_hex(4)}")))
    if bare:
        yield Path(Step.PROMPT_LOGPROBS, partial(ask, prompt_logprobs=1))
    if bare and target.batch > 1:
        yield Path("batch", partial(ask, [requests.TEXT] * target.batch, **requests.SEEDED, **requests.TOP_P))


def _chat(model: str) -> list[Path]:
    # vLLM keeps what it has made of an image, so each request has another.
    shades = iter(secrets.SystemRandom().sample(range(256), 256))
    return [
        Path(Step.RESPONSES, partial(requests.response, model)),
        Path(Step.MESSAGES, partial(requests.message, model)),
        Path(Step.TOOL_CALLS, partial(_chat_request, model, **requests.TOOLS)),
        Path(Step.IMAGES, lambda: _chat_request(model, requests.image(224, 224, next(shades)))),
        Path(Step.VIDEO, lambda: _chat_request(model, requests.video(224, 224, 4, secrets.randbits(24)))),
        Path(Step.AUDIO, lambda: _chat_request(model, requests.audio(_new_clip()))),
    ]


def _speech(model: str) -> list[Path]:
    ask = partial(_speech_request, requests.transcription, model)
    return [
        Path("speech-stream", partial(ask, **requests.SPEECH_STREAM)),
        Path("language-detection", partial(ask, language=None)),
        Path("timestamps", partial(ask, **requests.TIMESTAMPS)),
        Path(Step.TRANSLATION, partial(_speech_request, requests.translation, model)),
    ]


def _pooling(target: Target) -> list[Path]:
    model, texts = target.model, [requests.TEXT] * target.batch
    return [
        Path(Step.EMBEDDINGS, partial(requests.embedding, model, texts)),
        Path(Step.CLASSIFICATION, partial(requests.classification, model, texts)),
        Path(Step.SCORING, partial(requests.score, model)),
        Path("rerank", partial(requests.rerank, model)),
    ]
