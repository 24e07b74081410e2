"""The kinds of request that the warm-up and `glowplug check` send."""

import base64
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from glowplug_agent.engine import media
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.uploads import Upload

Options = dict[str, Any]

COMPLETIONS_PATH, CHAT_PATH = "/v1/completions", "/v1/chat/completions"
TEXT = "Name a colour."
# Some chat templates refuse a conversation that does not begin with one.
SYSTEM: Options = {"role": "system", "content": "Be brief."}
# A model's generation config may set any of these, and a step must choose its own path in the sampler.
PLAIN: Options = {"temperature": 0.7, "top_p": 1.0, "top_k": -1}
GREEDY: Options = {"temperature": 0}
TOP_P: Options = {"top_p": 0.9}
TOP_K: Options = {"top_k": 40}
SEEDED: Options = {"seed": 1}
PENALTIES: Options = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1}
STREAM: Options = {"stream": True, "stream_options": {"include_usage": True}}
# Options of the speech routes.
SPEECH_STREAM: Options = {"stream": True, "stream_include_usage": True}
# They have no `ignore_eos`. At this temperature an answer seldom ends early.
ENDLESS: Options = {"temperature": 2}
# vLLM answers 500 if it is to find timestamps in an answer that ended at once.
TIMESTAMPS: Options = {"response_format": "verbose_json"} | ENDLESS | SEEDED


def _schema(field: str) -> Options:
    return {"type": "object", "properties": {field: {"type": "boolean"}}, "required": [field]}


def json_schema(field: str) -> Options:
    return {
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": _schema(field)},
        },
        # A grammar ends in the end-of-sequence token, and cannot go past it.
        "ignore_eos": False,
    }


SCHEMA = _schema("warm")
JSON_SCHEMA = json_schema("warm")
TOOLS: Options = {
    "tools": [{"type": "function", "function": {"name": "say", "description": "Say", "parameters": SCHEMA}}]
}
NAMED_TOOL: Options = {"tool_choice": {"type": "function", "function": {"name": "say"}}, "ignore_eos": False}
# A model's own generation config may hold a top-k, which kills a CPU engine that speculates.
_NO_TOP_K: Options = {"temperature": 0}


def completion(model: str, prompt: Any = TEXT, **options: Any) -> Request:
    body = {"model": model, "prompt": prompt, "max_tokens": 2, "ignore_eos": True}
    return Request(COMPLETIONS_PATH, body | PLAIN | options)


def chat(model: str, content: Any = TEXT, **options: Any) -> Request:
    messages = [{"role": "user", "content": content}]
    body = {"model": model, "messages": messages, "max_tokens": 2, "ignore_eos": True}
    return Request(CHAT_PATH, body | PLAIN | options)


def response(model: str, **options: Any) -> Request:
    body = {"model": model, "input": TEXT, "max_output_tokens": 2, "store": False}
    return Request("/v1/responses", body | _NO_TOP_K | options)


def message(model: str, **options: Any) -> Request:
    body = {"model": model, "messages": [{"role": "user", "content": TEXT}], "max_tokens": 2}
    return Request("/v1/messages", body | _NO_TOP_K | options)


def embedding(model: str, texts: Any = TEXT, **options: Any) -> Request:
    return Request("/v1/embeddings", {"model": model, "input": texts} | options)


def classification(model: str, texts: Any = TEXT) -> Request:
    return Request("/classify", {"model": model, "input": texts})


def pooling(model: str, texts: Any = TEXT) -> Request:
    return Request("/pooling", {"model": model, "input": texts})


def score(model: str) -> Request:
    return Request("/v1/score", {"model": model, "text_1": TEXT, "text_2": ["Red.", "Seven."]})


def rerank(model: str) -> Request:
    return Request("/v2/rerank", {"model": model, "query": TEXT, "documents": ["Red.", "Seven."]})


def transcription(model: str, clip: bytes, **options: Any) -> Request:
    body = {"model": model, "language": "en", "max_completion_tokens": 2}
    return Request("/v1/audio/transcriptions", body | options, file=Upload("clip.wav", clip))


def translation(model: str, clip: bytes, **options: Any) -> Request:
    return replace(transcription(model, clip, **options), path="/v1/audio/translations")


def smallest_transcription(model: str) -> Request:
    """A second of sound, in English or else in whichever language the model takes it for."""
    forms = [transcription(model, media.wav(1), language=language) for language in ("en", None)]
    return replace(forms[0], fallbacks=(forms[1],))


# For each task of a pooling model, the request that takes texts or token ids.
POOLED: dict[str, Callable[..., Request]] = {
    "embed": embedding,
    "classify": classification,
    "token_embed": pooling,
    "token_classify": pooling,
}
# The tasks with which a model may score and rerank.
SCORING_TASKS = {"embed", "classify", "token_embed", "score"}
# For each task, a request that makes the engine take one step.
SMALLEST: dict[str, Callable[[str], Request]] = {
    "generate": lambda model: completion(model, [0], max_tokens=1),
    **POOLED,
    "transcription": smallest_transcription,
}


def first_accepted(forms: Sequence[Request]) -> Request | None:
    """One request that tries each of the forms, and their own fallbacks, until the engine accepts one."""
    flat = [replace(each, fallbacks=()) for form in forms for each in (form, *form.fallbacks)]
    return replace(flat[0], fallbacks=tuple(flat[1:])) if flat else None


def pooled(tasks: Collection[str], model: str, inputs: object) -> Request | None:
    """A request for a pooling model, which may list several tasks of which vLLM serves one."""
    return first_accepted([make(model, inputs) for task, make in POOLED.items() if task in tasks])


def tokens(count: int, vocab_size: int, offset: int = 0) -> list[int]:
    """Makes a prompt of exactly `count` token ids, clear of the special ones at a vocabulary's ends."""
    return [vocab_size // 8 + (offset + index) % (vocab_size // 8) for index in range(count)]


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _picture(width: int, height: int, shade: int, tint: int) -> str:
    return _base64(media.png(width, height, ((shade * 0x010101 + tint) % (1 << 24)).to_bytes(3)))


def _with_question(part: Options) -> list[Options]:
    return [part, {"type": "text", "text": TEXT}]


def image(width: int, height: int, shade: int = 128, tint: int = 0) -> list[Options]:
    """A chat message's content: a PNG and a question. It is grey, and each `tint` gives another colour."""
    url = f"data:image/png;base64,{_picture(width, height, shade, tint)}"
    return _with_question({"type": "image_url", "image_url": {"url": url}})


def video(width: int, height: int, frames: int, tint: int = 0) -> list[Options]:
    """A chat message's content: a clip as a list of frames, which needs no video decoder, and a question."""
    # vLLM calls this form JPEG, and tells each frame's format by its content.
    pictures = ",".join(_picture(width, height, 8 * frame, tint) for frame in range(frames))
    return _with_question({"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{pictures}"}})


def audio(clip: bytes) -> list[Options]:
    """A chat message's content: a WAV file and a question."""
    return _with_question({"type": "input_audio", "input_audio": {"data": _base64(clip), "format": "wav"}})
