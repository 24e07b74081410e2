"""The flags and entry points of vLLM under which the agent cannot warm it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from glowplug_agent.api import flags


class Outcome(Enum):
    """What an agent makes of such a vLLM."""

    # No HTTP server reports to it, so it never learns that vLLM has started.
    UNSEEN = auto()
    # The warm-up fails at once, so `onFailure` applies.
    FAILS = auto()


@dataclass(frozen=True)
class Obstacle:
    """`why` is a clause that follows the flag's name, and `remedy` a sentence. Neither has a full stop."""

    flag: str
    why: str
    remedy: str
    outcome: Outcome = Outcome.UNSEEN


def _runs(module: str) -> Callable[[Sequence[str]], bool]:
    """Matches a module of `vllm.entrypoints`, run with `python -m` or by its path."""
    pattern = re.compile(rf"(-m|.*/)?vllm[./]entrypoints[./]{module}(\.py)?")
    return lambda words: any(map(pattern.fullmatch, words))


def _has_subcommand(words: Sequence[str], name: str, program: str = "vllm") -> bool:
    return any(path.rpartition("/")[2] == program and word == name for path, word in pairwise(words))


def _wants_client_certificate(words: Sequence[str]) -> bool:
    # 2 is ssl.CERT_REQUIRED. It does nothing without a certificate, which a config file may name.
    has_tls = flags.has(words, "--config") or flags.setting(words, "--ssl-certfile", "--ssl-certf")
    return bool(has_tls) and flags.setting(words, "--ssl-cert-reqs", "--ssl-cert-") == "2"


_NO_HTTP = "serves gRPC and no HTTP, which the warm-up's requests need"
_SERVE = "Run `vllm serve`"

_TABLE: dict[Obstacle, Callable[[Sequence[str]], bool]] = {
    Obstacle("--grpc", _NO_HTTP, "Remove the flag"): (
        lambda words: flags.setting(words, "--grpc", "--grpc") is not None
    ),
    Obstacle("vllm.entrypoints.grpc_server", _NO_HTTP, _SERVE): _runs("(launchers[./])?grpc_server"),
    Obstacle(
        "--uds", "listens on a Unix socket, which the agent cannot reach", "Use --port", Outcome.FAILS
    ): (lambda words: bool(flags.setting(words, "--uds", "--ud"))),
    Obstacle(
        "--ssl-cert-reqs",
        "requires a client certificate, which the agent does not have",
        "Remove the flag, and check certificates in a proxy or a mesh",
        Outcome.FAILS,
    ): _wants_client_certificate,
    Obstacle(
        "--jit-monitor-mode=error",
        "makes every compile fatal, and the warm-up compiles on purpose",
        "Use --jit-monitor-mode=warn",
        Outcome.FAILS,
    ): lambda words: flags.setting(words, "--jit-monitor-mode", "--jit-monitor-m") == "error",
    Obstacle(
        "vllm.entrypoints.api_server", "is a demo server without the OpenAI API that the warm-up uses", _SERVE
    ): _runs("api_server"),
    Obstacle("vllm launch render", "only renders prompts, and has no engine to warm", _SERVE): (
        lambda words: (
            (_has_subcommand(words, "launch") and "render" in words)
            or _runs("launchers[./]render[./]entry")(words)
        )
    ),
    Obstacle("vllm-rs render", "only renders prompts, and has no engine to warm", "Run `vllm-rs serve`"): (
        lambda words: _has_subcommand(words, "render", "vllm-rs")
    ),
    Obstacle("vllm run-batch", "works through a file and serves no requests", _SERVE): (
        lambda words: _has_subcommand(words, "run-batch") or _runs("(openai|launchers)[./]run_batch")(words)
    ),
}


def find(words: Sequence[str]) -> Obstacle | None:
    """Returns the first obstacle in a command and its arguments. A shell script must be split into words."""
    return next((obstacle for obstacle, is_in in _TABLE.items() if is_in(words)), None)
