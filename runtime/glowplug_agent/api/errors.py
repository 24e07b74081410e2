"""The error for bad user input, and its wording."""

from typing import Self

from pydantic import ValidationError

from glowplug_agent.api.config import FILE_NAME, LOCAL_PATH


class InputError(Exception):
    """Bad input. The message is one line that names the place and the remedy."""

    # The path of the field at fault, such as `spec.args[0]`, if there is one.
    field = ""

    @classmethod
    def at(cls, field: str, problem: str) -> Self:
        error = cls(f"{field}: {problem}")
        error.field = field
        return error

    @classmethod
    def from_validation(cls, cause: ValidationError, prefix: str = "") -> Self:
        error = cls(prefix + describe(cause))
        error.field = prefix + _path(cause.errors()[0]["loc"])
        return error


def _path(parts: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")


def describe(error: ValidationError) -> str:
    """Names each wrong field, and never repeats its value, which may be a secret."""
    problems = []
    for item in error.errors()[:5]:
        problem = item["msg"].removeprefix("Value error, ").rstrip(".")
        if item["type"] == "extra_forbidden":
            problem = "unknown field; check its spelling, or remove it"
        elif item.get("ctx", {}).get("pattern") == LOCAL_PATH:
            problem = "should be a path on the engine, such as /v1/completions, with no host or query"
        elif item.get("ctx", {}).get("pattern") == FILE_NAME:
            problem = "should be a name such as clip.wav, of letters, digits and `-_.`, with no folder"
        elif item["type"] == "model_type":
            problem = "should be a mapping of fields"
        problems.append(f"{_path(item['loc'])}: {problem}" if item["loc"] else problem)
    return "; ".join(problems) + "."
