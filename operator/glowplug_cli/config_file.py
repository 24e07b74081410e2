"""Loads the `--config` file of `run`, `agent` and `inject`."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from glowplug_agent.api.config import AgentConfig, Strict
from glowplug_agent.api.errors import InputError
from glowplug_cli.yamledit.documents import locating_errors, read_documents
from glowplug_cli.yamledit.parser import unshared

Settings = TypeVar("Settings", bound=Strict)


def load_settings(path: str | None, model: type[Settings]) -> Settings:
    """Validates the file against `model`. With no path, or an empty file, returns the defaults."""
    documents = read_documents(path) if path else []
    if len(documents) > 1:
        raise InputError(f"{path}: {len(documents)} documents. Keep one, with a `warmup:` block.")
    try:
        return model.model_validate(_without_empty(unshared(documents[0].value)) if documents else {})
    except ValidationError as error:
        with locating_errors(str(path), documents[0]):
            raise InputError.from_validation(error) from None


def load_agent_config(path: str | None) -> AgentConfig:
    config = load_settings(path, AgentConfig)
    if path and config.warmup.requests_file:
        config.warmup.requests_file = str(Path(path).parent / config.warmup.requests_file)
    return config


def _without_empty(document: Any, levels: int = 2) -> Any:
    """Drops keys that have no value, so that they mean the default, as they do in a resource."""
    if not isinstance(document, dict) or not levels:
        return document
    return {key: _without_empty(value, levels - 1) for key, value in document.items() if value is not None}
