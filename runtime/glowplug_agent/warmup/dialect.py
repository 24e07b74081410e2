"""How a server wants to be asked, and the rewriting of our requests to suit it. It does no I/O.

The plan is written in plain completions and chats. A server may close one of those routes, have a template
that wants more than one user message, or run under a flag that narrows the sampling options.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request, RequestError
from glowplug_agent.engine.requests import CHAT_PATH, COMPLETIONS_PATH, Options
from glowplug_agent.warmup.actions import Action, Batch, Beside, Ladder, Together

# How many of the user's own chats are tried as the base for ours.
MAX_BASES = 4
# How much of a base's last user message is kept, since each of hundreds of requests holds a copy.
MAX_BASE_CHARACTERS = 4096
_SYSTEM_FIELDS = {"/v1/responses": "instructions", "/v1/messages": "system"}
# The options that each built-in chat chooses for itself. A base's others, such as `user`, go with ours.
_OURS = {
    *("model", "messages", "n", "best_of", "stream", "stream_options", "echo", "request_id", "cache_salt"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("temperature", "top_p", "top_k", "min_p", "seed", "use_beam_search", "truncate_prompt_tokens"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "allowed_token_ids"),
    *("bad_words", "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("response_format", "structured_outputs", "tools", "tool_choice", "kv_transfer_params"),
}


@dataclass(frozen=True)
class ChatForm:
    """A conversation that a template accepts. Our content is added to its last user message."""

    messages: Sequence[Options] = ({"role": "user", "content": ""},)
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def system(self) -> str:
        return next((m["content"] for m in self.messages if m.get("role") in ("system", "developer")), "")

    def around(self, content: str | list[Options]) -> list[Options]:
        messages = list(self.messages)
        last = max(place for place, message in enumerate(messages) if message.get("role") == "user")
        if theirs := messages[last]["content"][:MAX_BASE_CHARACTERS]:
            parts = [{"type": "text", "text": theirs}]
            content = f"{theirs} {content}" if isinstance(content, str) else [*parts, *content]
        messages[last] = messages[last] | {"content": content}
        return messages


def chat_forms(own: Sequence[Request]) -> list[ChatForm]:
    """The forms to try, in order: a user message, one after a system message, and the user's own chats."""
    chats = {request.origin: request.body for request in own if request.path == CHAT_PATH}
    bases = {json.dumps([form.messages, form.options]): form for form in map(_base, chats.values()) if form}
    shortest = [bases[text] for text in sorted(bases, key=len)[:MAX_BASES]]
    return [ChatForm(), ChatForm((requests.SYSTEM, *ChatForm().messages)), *shortest]


def _base(body: Mapping[str, Any]) -> ChatForm | None:
    messages = body.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    if not any(message.get("role") == "user" for message in messages):
        return None
    texts = [message | {"content": _text(message.get("content"))} for message in messages]
    return ChatForm(texts, {name: value for name, value in body.items() if name not in _OURS})


def _text(content: object) -> str:
    """A message without its media, which a prompt that is cut to length could not hold."""
    if isinstance(content, list):
        return " ".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return str(content or "")


@dataclass(frozen=True)
class Dialect:
    """What is known of the requests that a server accepts. The default is stock vLLM's."""

    # Whether completions are sent as they are. If not, each becomes a chat.
    completions: bool = True
    chat: ChatForm | None = field(default_factory=ChatForm)
    # What each route answered, if it accepted no form of request.
    completions_refusal: RequestError | None = None
    chat_refusal: RequestError | None = None
    # `--return-sampling-mask` wants a top-k and a temperature in every request.
    sampling_mask: bool = False
    # vLLM 0.32 accepts no other temperature than 1 for a diffusion model.
    unit_temperature: bool = False
    encoder_only: bool = False

    def variants(self) -> Iterator["Dialect"]:
        """This dialect, and those to try if a plain completion is refused."""
        yield self
        if not self.sampling_mask:
            yield replace(self, sampling_mask=True)
        yield replace(self, unit_temperature=True)

    def fit(self, action: Action, *, tokenizer: bool = True) -> Action:
        def one(request: Request) -> Request:
            return self.fit_request(request, tokenizer=tokenizer)

        match action:
            case Batch(size, bulk, beside):
                return Batch(size, one(bulk), beside and one(beside))
            case Beside(running, others):
                return Beside(one(running), [one(request) for request in others])
            case Ladder():
                # It fits each request as it makes it.
                return action
            case Together(together):
                return Together([one(request) for request in together])
            case Request(body={"prompt": [[*_], *_] as prompts}) if not self.completions:
                # A chat has one prompt.
                return Together([one(replace(action, body={**action.body, "prompt": p})) for p in prompts])
            case _:
                return one(action)

    def fit_request(self, request: Request, *, tokenizer: bool = True) -> Request:
        """Rewrites one built-in request that generates. Any other stays as it is."""
        if request.origin or not request.generates:
            return request
        path, body = request.path, dict(request.body)
        if self.sampling_mask:
            body["temperature"] = body["temperature"] or requests.PLAIN["temperature"]
            body |= {} if body.get("top_k", 0) > 0 else requests.TOP_K
        if self.unit_temperature:
            body["temperature"] = 1
        if not tokenizer and "logprobs" in body:
            body["return_tokens_as_token_ids"] = True
        if path == COMPLETIONS_PATH and not self.completions:
            path, body = CHAT_PATH, _as_chat(body)
        if self.chat and path == CHAT_PATH:
            body = {**self.chat.options, **body, "messages": self.chat.around(body["messages"][0]["content"])}
        elif self.chat and path in _SYSTEM_FIELDS:
            body = {**self.chat.options, **body}
            body |= {_SYSTEM_FIELDS[path]: self.chat.system} if self.chat.system else {}
        return replace(request, path=path, body=body, encodes=self.encoder_only)


def _as_chat(completion: Options) -> Options:
    body = dict(completion)
    content = body.pop("prompt")
    if not isinstance(content, str):
        if isinstance(content[0], list):
            # A chat has one prompt, but can have as many answers unless it is greedy.
            body["n"], content = len(content) if body["temperature"] else 1, max(content, key=len)
        # vLLM cuts the rendered chat to the prompt's length, so the step has the size that was planned.
        body["truncate_prompt_tokens"] = len(content)
        content = "a " * len(content)
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body | {"messages": [{"role": "user", "content": content}]}
