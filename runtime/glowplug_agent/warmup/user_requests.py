"""Loads the user's own warm-up requests: the inline ones, and a JSON Lines file."""

import functools
import io
import json
import re
from pathlib import Path

from pydantic import ValidationError

from glowplug_agent.api.config import UserFile, UserRequest, Warmup, decode_content
from glowplug_agent.api.errors import InputError, describe
from glowplug_agent.api.files import TooLargeError, read_source
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.requests import GREEDY
from glowplug_agent.engine.uploads import Upload

# The most that a ConfigMap holds.
MAX_FILE_BYTES = 1 << 20
MAX_REQUESTS = 4096
# For the files beside the requests file, all together. The agent holds them in its memory.
MAX_UPLOAD_BYTES = 32 << 20
_NOT_LINES = {
    r"\[\s*({|$)": "a JSON array, which `jq -c '.[]'` turns into lines",
    "```": "a Markdown code fence",
    "#|//": "a comment, which JSON does not have",
}


def load_requests(warmup: Warmup) -> list[Request]:
    """Returns the inline requests and then the file's, each as many times as its `count`."""
    found = [(f"warmup.requests[{index}]", request) for index, request in enumerate(warmup.requests)]
    if warmup.requests_file:
        found += _read_lines(warmup.requests_file)
    if (total := sum(request.count for _, request in found)) > MAX_REQUESTS:
        raise InputError(
            f"{total} requests, counting copies, and the limit is {MAX_REQUESTS}. Keep a sample."
        )
    uploads = _Uploads(warmup.requests_file)
    loaded = [(_request(at, given, uploads.load(at, given.file)), given.count) for at, given in found]
    return [request for request, count in loaded for _ in range(count)]


def _request(place: str, given: UserRequest, file: Upload | None) -> Request:
    body, expect = given.body, given.expect.contains if given.expect else ""
    # A sampled answer would fail a good pod now and then. vLLM refuses several choices of a greedy one.
    if expect and body.get("temperature") is None and body.get("n") in (None, 1):
        body = body | GREEDY
    return Request(given.path, body, place, file=file, expect=expect)


class _Uploads:
    """Loads the requests' files. Those with no `content` lie beside the requests file, and are read once."""

    def __init__(self, requests_file: str | None) -> None:
        self._folder = Path(requests_file).parent if requests_file else None
        self._read: dict[str, bytes] = {}

    def load(self, place: str, file: UserFile | None) -> Upload | None:
        if file is None:
            return None
        if file.content is not None:
            return Upload(file.name, decode_content(file.content))
        if file.name not in self._read:
            self._read[file.name] = self._beside(f"{place}: file.name: {file.name}", file.name)
        return Upload(file.name, self._read[file.name])

    def _beside(self, place: str, name: str) -> bytes:
        if self._folder is None:
            raise InputError(f"{place} has no `content`. Give it, or set `requestsFile` to a file beside it.")
        room = MAX_UPLOAD_BYTES - sum(map(len, self._read.values()))
        try:
            # Opening a pipe would wait for ever.
            if not (self._folder / name).is_file():
                raise InputError(
                    f"{place} is not a file beside the requests file. Put it there (in a pod, in the "
                    "ConfigMap and in `requestsFrom.files`), or give `content`."
                )
            with (self._folder / name).open("rb") as opened:
                content = opened.read(room + 1)
        except OSError as error:
            raise InputError(f"{place}: {error.strerror}. Let the agent's user read it.") from None
        if len(content) > room:
            limit = f"{MAX_UPLOAD_BYTES >> 20} MiB"
            raise InputError(
                f"{place} takes the files over their limit of {limit} in all. Use a shorter one."
            )
        if not content:
            raise InputError(f"{place} is empty. Replace it.")
        return content


def _read_lines(path: str) -> list[tuple[str, UserRequest]]:
    name = Path(path).name
    too_large = InputError(f"{name}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Keep a sample.")
    try:
        text = read_source(path).text
    except TooLargeError:
        raise too_large from None
    if len(text.encode()) > MAX_FILE_BYTES:
        raise too_large
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    lines = io.StringIO(text, newline=None).read().split("\n")
    places = ((f"{name}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip())
    return [(place, _parse(place, line)) for place, line in places]


def _refuse_constant(place: str, name: str) -> None:
    raise InputError(f"{place}: {name} is not a JSON value. Write a number.")


def _parse(place: str, line: str) -> UserRequest:
    # Files that were joined with `cat` have a byte-order mark in the middle.
    line = line.removeprefix("\ufeff")
    for start, cause in _NOT_LINES.items():
        if re.match(start, line.lstrip()):
            raise InputError(f"{place}: {cause}. Write one JSON object on each line.")
    try:
        item = json.loads(line, parse_constant=functools.partial(_refuse_constant, place))
    except json.JSONDecodeError as error:
        remedy = "Write one JSON object on each line."
        raise InputError(f"{place}: {error.msg} at column {error.colno}. {remedy}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: nested too deeply, or a number is too long.") from None
    if isinstance(item, dict) and "url" in item and "path" not in item:
        # OpenAI's batch format.
        if str(item.pop("method", "POST")).upper() != "POST":
            raise InputError(f"{place}: method: only POST is supported.")
        item.pop("custom_id", None)
        item["path"] = item.pop("url")
    if not isinstance(item, dict) or "path" not in item:
        raise InputError(
            f'{place}: expected an object such as {{"path": "/v1/completions", "body": {{...}}}}.'
        )
    try:
        return UserRequest.model_validate(item)
    except ValidationError as error:
        raise InputError(f"{place}: {describe(error)}") from None
