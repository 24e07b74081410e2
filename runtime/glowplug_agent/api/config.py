"""The agent's settings: the `warmup` and `lifecycle` blocks of the resource, and of a `--config` file."""

import base64
import json
import re
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel

MAX_INLINE_REQUESTS = 64
MAX_COUNT = 1024
# One leading slash and no scheme, host, query or dot: a request cannot leave the pod's own engine.
LOCAL_PATH = r"^(/[A-Za-z0-9_-]+)+$"
# A ConfigMap's key that does not begin with a dot: a name cannot leave the requests file's folder.
FILE_NAME = r"^[A-Za-z0-9_-][A-Za-z0-9._-]*$"
# The form's field that holds a request's file, as in OpenAI's API.
FILE_FIELD = "file"
# The routes whose generated text the agent can read, under any prefix.
TEXT_ROUTE = "/(completions(/batch)?|responses|messages|transcriptions|translations|invocations)$"

MAX_HEADERS = 32
# To download, load and compile a large model. A crash is noticed at once, so a long budget costs little.
ENGINE_START_SECONDS = 3600
# How long a drained vLLM gets to exit by itself. The grace period leaves it 30 s.
KILL_SECONDS = 20
# The agent sets these itself, and a request with another value would fail or reach the wrong engine.
_OWN_HEADERS = ("content-length", "content-type", "transfer-encoding", "x-request-id", "x-data-parallel-rank")
_ONE_SOURCE = "give either value or valueFrom"
_DELAY_FITS = "drainDelaySeconds is a part of drainSeconds; lower it, or raise drainSeconds"
_NEEDS_TEXT = (
    "expect needs generated text, from a completions, chat completions, responses, messages, transcriptions "
    "or translations route; remove it, or change the path"
)
# The options with which an answer is not just the generated text.
_NOT_WITH_EXPECT = {"echo": "puts the prompt in the answer", "background": "leaves the answer empty"}


def _in_crd(rule: str, message: str) -> ConfigDict:
    """Has the API server check what a model's validator checks."""
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": [{"rule": rule, "message": message}]})


class Step(StrEnum):
    """The built-in steps that `skip` can name, in the order in which they run."""

    COMPLETIONS = "completions"
    CHAT = "chat"
    RECORDED_KERNELS = "recorded-kernels"
    STREAMING = "streaming"
    LOGPROBS = "logprobs"
    JSON_SCHEMA = "json-schema"
    RESPONSES = "responses"
    MESSAGES = "messages"
    TOOL_CALLS = "tool-calls"
    IMAGES = "images"
    VIDEO = "video"
    AUDIO = "audio"
    TRANSCRIPTION = "transcription"
    TRANSLATION = "translation"
    SPEECH_OPTIONS = "speech-options"
    EMBEDDINGS = "embeddings"
    CLASSIFICATION = "classification"
    SCORING = "scoring"
    SAMPLER_KERNELS = "sampler-kernels"
    LOGPROB_TOKEN_IDS = "logprob-token-ids"
    SPECULATION = "speculation"
    LORA = "lora"
    PROMPT_EMBEDS = "prompt-embeds"
    PREFILL_SIZES = "prefill-sizes"
    LONG_PROMPT = "long-prompt"
    FULL_CONTEXT = "full-context"
    PROMPT_LOGPROBS = "prompt-logprobs"
    FULL_BATCH = "full-batch"
    ARENA = "arena"
    VERIFY = "verify"
    SPEED = "speed"


class Strict(BaseModel):
    """What a user writes: camel-case fields, and no unknown ones."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, extra="forbid"
    )


def decode_content(content: str) -> bytes:
    """Decodes base64, which may be wrapped over several lines."""
    return base64.b64decode("".join(content.split()), validate=True)


class UserFile(Strict):
    name: str = Field(pattern=FILE_NAME, max_length=253, description="The file's name, such as `clip.wav`.")
    content: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9+/=\s]+$",
        max_length=1 << 20,
        repr=False,
        description="Its bytes, in base64. By default, those of that file beside the requests file.",
    )

    @model_validator(mode="before")
    @classmethod
    def _is_not_a_bare_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError('should be a mapping, such as {"name": "clip.wav"}')
        return given

    @field_validator("content", mode="before")
    @classmethod
    def _is_base64(cls, content: Any) -> Any:
        try:
            is_empty = isinstance(content, str) and not decode_content(content)
        except ValueError:
            raise ValueError(
                "should be what `base64 FILE` prints, whole and with no `data:` prefix"
            ) from None
        if is_empty:
            raise ValueError("is empty; give what `base64 FILE` prints")
        return content


class Expect(Strict):
    contains: str = Field(
        min_length=1, max_length=1024, description="Text that the generated text must hold, in the same case."
    )

    @model_validator(mode="before")
    @classmethod
    def _is_a_mapping(cls, given: Any) -> Any:
        if not isinstance(given, dict | cls) or given == {}:
            raise ValueError('should be a mapping such as {"contains": "Paris"}')
        return given

    @field_validator("contains", mode="before")
    @classmethod
    def _is_text(cls, given: Any) -> Any:
        if given is None or given == "":
            raise ValueError("is empty; give a word of the right answer, or remove `expect`")
        if isinstance(given, list):
            raise ValueError("should be one string; repeat the request for each string")
        if not isinstance(given, str):
            raise ValueError("should be a string; put it in quotes")
        return given


class UserRequest(Strict):
    model_config = _in_crd(f"!has(self.expect) || self.path.matches('{TEXT_ROUTE}')", _NEEDS_TEXT)

    path: str = Field(
        pattern=LOCAL_PATH,
        max_length=256,
        description="A path on the pod's own engine, such as `/v1/chat/completions`.",
    )
    body: dict[str, Any] = Field(
        description="The JSON to post, or the form's fields beside a `file`. `model` defaults to the served "
        "name."
    )
    file: UserFile | None = Field(
        None, description="A file to upload, as for `/v1/audio/transcriptions`. It makes the request a form."
    )
    count: int = Field(1, ge=1, le=MAX_COUNT, description="How many copies to send at once.")
    expect: Expect | None = Field(
        None,
        description="What the answer must be, or the warm-up fails. With it, `temperature` defaults to 0.",
    )

    @field_validator("body")
    @classmethod
    def _is_json(cls, body: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("should hold only JSON values") from None
        return body

    @field_validator("expect")
    @classmethod
    def _has_text_to_check(cls, expect: Expect | None, info: ValidationInfo) -> Expect | None:
        if expect is None:
            return None
        if "path" in info.data and not re.search(TEXT_ROUTE, info.data["path"]):
            raise ValueError(_NEEDS_TEXT.removeprefix("expect "))
        for option, effect in _NOT_WITH_EXPECT.items():
            if info.data.get("body", {}).get(option):
                raise ValueError(
                    f"cannot be checked with `{option}`, which {effect}; remove that from `body`"
                )
        return expect

    @field_validator("file")
    @classmethod
    def _has_a_form(cls, file: UserFile | None, info: ValidationInfo) -> UserFile | None:
        body = info.data.get("body", {}) if file else {}
        if FILE_FIELD in body:
            raise ValueError(f"`body` has a `{FILE_FIELD}` too; remove that one")
        if not all(name and name.isprintable() for name in body):
            raise ValueError("a form's fields need printable names; correct the one in `body`")
        try:
            json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise ValueError("`body` has half of a surrogate pair, which a form cannot; remove it") from None
        return file


class Header(Strict):
    model_config = _in_crd("has(self.value) != has(self.valueFrom)", _ONE_SOURCE)

    name: str = Field(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128, description="The header's name."
    )
    value: str | None = Field(None, max_length=8192, repr=False, description="Its value.")
    value_from: dict[str, Any] | None = Field(
        None, description="Where its value comes from, such as a `secretKeyRef`, as in a container's `env`."
    )

    @field_validator("name")
    @classmethod
    def _is_not_ours(cls, name: str) -> str:
        if name.lower() in _OWN_HEADERS:
            raise ValueError("glowplug sets this header itself; remove it")
        return name

    @field_validator("value")
    @classmethod
    def _is_one_line(cls, value: str | None) -> str | None:
        if value and not value.strip().isprintable():
            raise ValueError("should be one line with no control character")
        return value

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.value is None) == (self.value_from is None):
            raise ValueError(_ONE_SOURCE)
        return self


class WarmupOptions(Strict):
    timeout_seconds: int = Field(
        900,
        ge=1,
        le=86400,
        description="How long the warm-up may take, counted from when the engine first answers.",
    )
    on_failure: Literal["Block", "Serve"] = Field(
        "Block",
        description="After a failed warm-up, `Block` keeps the pod unready and `Serve` lets it serve.",
    )
    skip: list[Step] = Field(default_factory=list, max_length=32, description="Built-in steps to leave out.")
    requests: list[UserRequest] = Field(
        default_factory=list,
        max_length=MAX_INLINE_REQUESTS,
        description="Your own requests, sent beside the built-in ones.",
    )
    headers: list[Header] | None = Field(
        None,
        max_length=MAX_HEADERS,
        description="HTTP headers for every request of the agent's, for a middleware that wants them.",
    )

    @field_validator("headers")
    @classmethod
    def _names_each_once(cls, headers: list[Header] | None) -> list[Header] | None:
        names = [header.name.lower() for header in headers or ()]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"names {repeated[0]} twice; remove one")
        return headers or None


class Warmup(WarmupOptions):
    requests_file: str | None = Field(
        None, description="A JSON Lines file of more requests. A relative path starts at the config file."
    )

    @model_validator(mode="before")
    @classmethod
    def _has_no_config_map(cls, given: Any) -> Any:
        if isinstance(given, dict) and "requestsFrom" in given:
            raise ValueError("`requestsFrom` needs a cluster. In a config file, use `requestsFile`")
        return given


class Lifecycle(Strict):
    model_config = _in_crd(
        "!has(self.drainDelaySeconds) || self.drainDelaySeconds <= self.drainSeconds", _DELAY_FITS
    )

    drain_seconds: int = Field(
        300, ge=0, le=86400, description="How long running requests get to finish before vLLM is stopped."
    )
    hang_seconds: int = Field(
        300,
        ge=0,
        le=86400,
        description="An engine that has work and takes no step for this long is restarted. 0 turns that off.",
    )
    drain_delay_seconds: int | None = Field(
        None,
        ge=0,
        le=86400,
        description="How long a pod that has left its Service goes on taking requests, for load balancers "
        "that learn slowly. It counts towards `drainSeconds`, and is 5 if it is not set.",
    )

    @model_validator(mode="after")
    def _delay_fits(self) -> Self:
        if (self.drain_delay_seconds or 0) > self.drain_seconds:
            raise ValueError(_DELAY_FITS)
        return self


class AgentConfig(Strict):
    warmup: Warmup = Field(default_factory=Warmup)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    # Measure, and leave the engine as stock vLLM would be.
    observe_only: bool = False
