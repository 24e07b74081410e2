"""The operator's log, as text or JSON. A message is one line of bounded length, whoever wrote its words."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

MAX_MESSAGE = 4096

# The namespace and name of the resource that the present task works for.
RESOURCE: ContextVar[tuple[str, str] | None] = ContextVar("resource", default=None)


def _bounded(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE else f"{message[: MAX_MESSAGE - 3]}..."


class Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Or a pod could forge a line, or send commands to the reader's terminal.
        message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in _bounded(record.message))
        return f"{self.formatTime(record)} {record.levelname} {message}"


class Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _bounded(record.getMessage()),
        }
        if resource := RESOURCE.get():
            line["namespace"], line["deployment"] = resource
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _is_news(record: logging.LogRecord) -> bool:
    """kopf logs every failed attempt of a watch, 30 a minute, for as long as a namespace is forbidden."""
    attempt = record.name.startswith("kopf") and re.match(r"Request attempt #(\d+) failed", str(record.msg))
    return not attempt or int(attempt[1]) % 30 == 1


def configure(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Json() if as_json else Text())
    handler.addFilter(_is_news)
    # Libraries stay at `warning`: below it they log whole objects, which hold users' variables.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("glowplug_operator").setLevel(level.upper())
    logging.getLogger("kubernetes").setLevel(logging.ERROR)
