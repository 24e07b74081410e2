"""The agent's settings: the `warmup` and `lifecycle` blocks of the resource, and of a `--config` file."""

import json
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic.alias_generators import to_camel

MAX_INLINE_REQUESTS = 64
MAX_COUNT = 1024
# One leading slash and no scheme, host, query or dot: a request cannot leave the pod's own engine.
LOCAL_PATH = r"^(/[A-Za-z0-9_-]+)+$"


class Step(StrEnum):
    """The built-in steps that `skip` can name, in the order in which they run."""

    COMPLETIONS = "completions"
    CHAT = "chat"
    STREAMING = "streaming"
    LOGPROBS = "logprobs"
    JSON_SCHEMA = "json-schema"
    RESPONSES = "responses"
    MESSAGES = "messages"
    TOOL_CALLS = "tool-calls"
    IMAGES = "images"
    EMBEDDINGS = "embeddings"
    CLASSIFICATION = "classification"
    SCORING = "scoring"
    SAMPLER_KERNELS = "sampler-kernels"
    LOGPROB_TOKEN_IDS = "logprob-token-ids"
    SPECULATION = "speculation"
    LORA = "lora"
    LONG_PROMPT = "long-prompt"
    PROMPT_LOGPROBS = "prompt-logprobs"
    FULL_BATCH = "full-batch"
    ARENA = "arena"
    VERIFY = "verify"


class Strict(BaseModel):
    """What a user writes: camel-case fields, and no unknown ones."""

    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True, extra="forbid"
    )


class UserRequest(Strict):
    path: str = Field(
        pattern=LOCAL_PATH,
        max_length=256,
        description="A path on the pod's own engine, such as `/v1/chat/completions`.",
    )
    body: dict[str, Any] = Field(description="The JSON to post. `model` defaults to the served name.")
    count: int = Field(1, ge=1, le=MAX_COUNT, description="How many copies to send at once.")

    @field_validator("body")
    @classmethod
    def _is_json(cls, body: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError("should hold only JSON values") from None
        return body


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
    drain_seconds: int = Field(
        300, ge=0, le=86400, description="How long running requests get to finish before vLLM is stopped."
    )
    hang_seconds: int = Field(
        300,
        ge=0,
        le=86400,
        description="An engine that has work and takes no step for this long is restarted. 0 turns that off.",
    )


class AgentConfig(Strict):
    warmup: Warmup = Field(default_factory=Warmup)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    # Measure, and leave the engine as stock vLLM would be.
    observe_only: bool = False
