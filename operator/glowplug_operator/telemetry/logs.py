"""The operator's log, as text or JSON. Each message is one line of limited length."""

import json
import logging
import re
from contextvars import ContextVar
from datetime import UTC, datetime

from glowplug_agent.api.text import sanitise

MAX_MESSAGE = 4096

# The namespace and name of the resource that the present task works for.
RESOURCE: ContextVar[tuple[str, str] | None] = ContextVar("resource", default=None)


def _bounded(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE else f"{message[: MAX_MESSAGE - 3]}..."


class Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = sanitise(_bounded(record.message), escape=True)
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


class _OncePerMinute(logging.Filter):
    """Drops a message that kopf logged within the last minute, unless it has a traceback.

    kopf logs each retry of a failing watch as an error, 30 times a minute, and has no setting for that. The
    retries differ only in their first number, which counts the attempts.
    """

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("kopf") or record.exc_info:
            return True
        self._logged_at = {text: at for text, at in self._logged_at.items() if record.created - at < 60}
        text = re.sub(r"\d+", "", record.getMessage(), count=1)
        is_new = text not in self._logged_at
        self._logged_at.setdefault(text, record.created)
        return is_new


def configure(level: str, *, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Json() if as_json else Text())
    handler.addFilter(_OncePerMinute())
    # Libraries stay at `warning`: below it they log whole objects, which hold users' variables.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("glowplug_operator").setLevel(level.upper())
    logging.getLogger("kubernetes").setLevel(logging.ERROR)
