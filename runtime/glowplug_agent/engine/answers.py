"""Reads an answer as it arrives, and tells whether its generated text holds what the user expects."""

import asyncio
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# A document is a whole answer, or one event of a stream. With logprobs it runs to megabytes.
MAX_DOCUMENT_BYTES = 16 << 20
# Any number of answers may hold this much of a document. Past it, they take turns.
SMALL_BYTES = 16 << 10
EXCERPT_CHARACTERS = 120

_DELTAS = (
    "response.output_text.delta",
    "response.function_call_arguments.delta",
    "response.custom_tool_call_input.delta",
    "transcript.text.delta",
)


class TooLargeError(Exception):
    """A document is past `MAX_DOCUMENT_BYTES`."""


@dataclass(slots=True)
class Choice:
    """What is kept of one choice's text: its start for an excerpt, and its end for a match across chunks."""

    start: str = ""
    end: str = ""
    is_cut: bool = False
    matches: bool = False

    def add(self, text: str, expected: str) -> None:
        start, end = self.start + text, self.end + text
        self.start, self.end = start[:EXCERPT_CHARACTERS], end[-len(expected) :]
        self.is_cut = self.is_cut or len(start) > EXCERPT_CHARACTERS
        self.matches = self.matches or expected in end


def bytes_per_choice(expected: str) -> int:
    """The most memory that a `Choice` takes."""
    return 4 * (EXCERPT_CHARACTERS + len(expected)) + 320


class Reader:
    """Looks for `expected` in one answer. Call `feed` for each packet, then `finish`, and always `close`.

    All the readers of a client share `turn`, so that only one of them holds a large document. The others
    stop reading, which leaves their answers with the server. With `may_be_plain`, an answer that is no JSON
    object is itself the text.
    """

    def __init__(self, expected: str, turn: asyncio.Lock, *, is_stream: bool, may_be_plain: bool) -> None:
        self._expected, self._turn = expected, turn
        self._is_stream, self._may_be_plain = is_stream, may_be_plain
        self._held, self._has_turn = bytearray(), False
        self.choices: dict[int, Choice] = {}
        # An error that came after the status 200.
        self.error: object = None

    async def feed(self, packet: bytes) -> None:
        *ends, rest = packet.split(b"\n") if self._is_stream else [packet]
        for end in ends:
            self._held += end
            self.finish()
        self._held += rest
        if len(self._held) > MAX_DOCUMENT_BYTES:
            raise TooLargeError
        if len(self._held) <= SMALL_BYTES:
            self.close()
        elif not self._has_turn:
            self._has_turn = await self._turn.acquire()

    def finish(self) -> None:
        """Reads the document that is held."""
        data, self._held = self._held, bytearray()
        if self._is_stream:
            document = _parse(data.removeprefix(b"data:")) if data.startswith(b"data:") else None
        elif not isinstance(document := _parse(data), dict) and self._may_be_plain:
            document = {"text": data.decode(errors="replace")}
        self.error = self.error or _error_in(document)
        for index, text in _texts(document):
            self.choices.setdefault(index, Choice()).add(text, self._expected)

    def close(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._turn.release()

    def wrong_choice(self) -> tuple[int, Choice] | None:
        """The first choice that lacks the expected text. An answer with no choice lacks it too."""
        choices = sorted(self.choices.items()) or [(0, Choice())]
        return next(((index, choice) for index, choice in choices if not choice.matches), None)


def _parse(data: bytearray) -> Any:
    try:
        # Logprobs are dropped as they are parsed, since as objects they take several times their size.
        return json.loads(data, object_hook=lambda fields: None if "logprob" in fields else fields)
    except (ValueError, RecursionError):
        return None


def _error_in(document: Any) -> object:
    match document:
        case {"error": error} | {"response": {"error": error}}:
            return error
        case {"type": "error"}:
            return document
    return None


def _texts(document: Any) -> Iterator[tuple[int, str]]:
    """Yields each piece of generated text, with the index of its choice."""
    match document:
        case {"choices": [*choices]}:
            for choice in choices:
                index = choice.get("index") if isinstance(choice, dict) else None
                yield index if isinstance(index, int) else 0, "".join(_pieces(choice))
        case _ if text := "".join(_pieces(document)):
            yield 0, text


def _pieces(node: Any) -> Iterator[str]:
    """Yields the text and the tool calls in one part of an answer, and leaves out reasoning."""
    match node:
        case str():
            yield node
        case [*items]:
            for item in items:
                yield from _pieces(item)
        # Anthropic's tool call. In a stream its input is empty, and follows in deltas.
        case {"type": "tool_use", "name": name, "input": arguments}:
            yield from _call(name, json.dumps(arguments, ensure_ascii=False) if arguments else "")
        case {"type": "function_call" | "custom_tool_call"}:
            yield from _call(node.get("name"), node.get("arguments") or node.get("input"))
        case {"function": dict(function)}:
            yield from _call(function.get("name"), function.get("arguments"))
        case (
            {"type": "message", "content": inner}
            | {"type": "text" | "text_delta" | "output_text", "text": inner}
            | {"type": "input_json_delta", "partial_json": inner}
            | {"type": "content_block_start", "content_block": inner}
            | {"type": "content_block_delta", "delta": inner}
            | {"type": "response.output_item.added", "item": inner}
        ):
            yield from _pieces(inner)
        case {"type": kind}:
            # The Responses API's other events repeat the deltas, or the request.
            yield from _pieces(node.get("delta") if kind in _DELTAS else None)
        case {"message": dict(message)} | {"delta": dict(message)}:
            yield from _pieces([message.get("content"), message.get("tool_calls")])
        case {"output": list(inner)} | {"text": str(inner)}:
            yield from _pieces(inner)


def _call(name: object, arguments: object) -> Iterator[str]:
    if name:
        yield f"\n{name}\n"
    if isinstance(arguments, str):
        yield arguments
