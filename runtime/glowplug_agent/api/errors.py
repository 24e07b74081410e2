"""The error for bad user input, and its wording."""

from pydantic import ValidationError

from glowplug_agent.api.config import LOCAL_PATH


class InputError(Exception):
    """Bad input. The message is one line that names the place and the cure."""


def describe(error: ValidationError) -> str:
    """Names each wrong field, and never repeats its value, which may be a secret."""
    problems = []
    for item in error.errors()[:5]:
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in item["loc"])
        problem = item["msg"].removeprefix("Value error, ").rstrip(".")
        if item["type"] == "extra_forbidden":
            problem = "unknown field; check its spelling, or remove it"
        elif item.get("ctx", {}).get("pattern") == LOCAL_PATH:
            problem = "should be a path on the engine, such as /v1/completions, with no host or query"
        elif item["type"] == "model_type":
            problem = "should be a mapping of fields"
        problems.append(f"{field.lstrip('.')}: {problem}" if field else problem)
    return "; ".join(problems) + "."
