"""What the operator concludes from vLLM's flags: parallelism, the port, and likely mistakes."""

import re
from collections.abc import Mapping, Sequence

from glowplug_agent.api import flags
from glowplug_agent.api.flags import has as has
from glowplug_operator.api.types import Json, Notice

# The flags that decide how many GPUs an engine uses. argparse takes any unambiguous prefix of a long one.
_LONG_SIZES = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--data-parallel-size-local",
    "--prefill-context-parallel-size",
)
_SHORT_SIZES = ("-tp", "-pp", "-dp", "-dpl", "-pcp")
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|\[?::1\]?")
_SUPERVISOR_PORT, _FEWEST_RANKS = 9256, 2
RUST_HOST = "Give `vllm-rs` the flag --host 0.0.0.0"
VARIABLE = re.compile(r"\$\(([^)]+)\)")


def chooses_parallelism(args: Sequence[str]) -> bool:
    """Whether the flags set a parallel size, or name a config file that may set one."""
    return any(
        name in (*_SHORT_SIZES, "--config")
        or (len(name) > 3 and any(s.startswith(name) for s in _LONG_SIZES))
        for name, _ in flags.read(args)
    )


def port(args: Sequence[str], env: Mapping[str, str]) -> int | None:
    """Returns the last `--port`, if its number can be known before the container runs."""
    text = VARIABLE.sub(lambda match: env.get(match[1], match[0]), flags.last_value(args, "--por", "--port"))
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536 else None


def other_ports(args: Sequence[str], first: int) -> set[int]:
    """Returns the ports that the multi-port mode opens beside `first`: its supervisor's, and the ranks'."""
    if not flags.is_multi_port(args):
        return set()
    supervisor = flags.setting(args, "--data-parallel-supervisor-port", "--data-parallel-su") or ""
    ranks = flags.setting(args, "--data-parallel-size-local", "--data-parallel-size-", "-dpl") or ""
    count = int(ranks) if re.fullmatch("[0-9]{1,3}", ranks) else _FEWEST_RANKS
    own = int(supervisor) if re.fullmatch("[0-9]{1,5}", supervisor) else _SUPERVISOR_PORT
    return {own, *range(first + 1, first + count)}


def is_rust(args: Sequence[str]) -> bool:
    """Whether the command is `vllm-rs`, the Rust front end that starts its own engine."""
    return any(word.rpartition("/")[2] == "vllm-rs" for word in args)


def is_loopback(args: Sequence[str]) -> bool:
    """Whether `--host`, or its default, makes vLLM listen only to its own pod."""
    default = "127.0.0.1" if is_rust(args) and not any("$" in word for word in args) else ""
    return bool(_LOOPBACK.fullmatch(flags.last_value(args, "--hos", "--host") or default))


def container_port(args: Sequence[str], container: Json) -> int | None:
    """Like `port`, with the values that the container's `env` gives."""
    env = container.get("env") or []
    return port(args, {entry["name"]: str(entry["value"]) for entry in env if entry.get("value")})


def _problem(item: str) -> str | None:
    # Only a flag's name is ever repeated: its value may be a key.
    if flags.is_ignored_config(item):
        return f"{flags.IGNORED_CONFIG}. Write `--config` and the file as two items"
    if joined := re.match(rf"({flags.NAME})\s+\S", item):
        flag = joined[1][:64]
        return (
            f"vLLM rejects a flag and its value in one item with a space. Write `{flag}=VALUE`, or two items"
        )
    if re.fullmatch(rf"""(?:{flags.NAME}=)?(['"])\s*[{{\[].*[}}\]]\s*\1""", item, re.DOTALL):
        return "no shell removes the quotes around this JSON, so vLLM rejects it. Remove the inner pair"
    return None


def suspects(args: Sequence[str]) -> list[Notice]:
    """Returns a warning for each item that vLLM will reject or silently ignore."""
    return [
        Notice(reason="SuspectArgs", message=f"spec.args[{index}]: {problem}.")
        for index, item in enumerate(args)
        if (problem := _problem(item))
    ]
