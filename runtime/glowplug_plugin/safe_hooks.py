"""Keeps the plugin's errors away from vLLM, and remembers them for the agent."""

import functools
import logging
from collections.abc import Callable
from typing import Any

# A child of vLLM's logger, so that it has the handlers and the format that the user chose.
log = logging.getLogger("vllm.glowplug")
errors: dict[str, str] = {}


def record(where: str, error: Exception) -> None:
    """Logs and keeps the first error of each place. Repeats from a step hook would flood the log."""
    if where not in errors:
        errors[where] = f"{where}: {type(error).__name__}: {error}"[:300]
        log.warning("glowplug failed in %s. vLLM goes on without that part.", where, exc_info=error)


def attempt(where: str, function: Callable[..., Any], *args: Any) -> Any:
    """Returns the function's result, or None if it raised."""
    try:
        return function(*args)
    except Exception as error:
        record(where, error)
        return None


def watch(
    owner: Any,
    name: str,
    *,
    before: Callable[[], object] | None = None,
    returned: Callable[[tuple[Any, ...], Any], object] | None = None,
    raised: Callable[[Exception], object] | None = None,
) -> None:
    """Wraps `owner.name`, whose results and errors stay as they are."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if before:
            attempt(name, before)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            if raised:
                attempt(name, raised, error)
            raise
        if returned:
            attempt(name, returned, args, result)
        return result

    setattr(owner, name, wrapped)


def after(owner: Any, name: str, callback: Callable[..., object]) -> None:
    """Calls `callback` with the positional arguments of `owner.name` whenever that has returned."""
    watch(owner, name, returned=lambda args, _: callback(*args))
