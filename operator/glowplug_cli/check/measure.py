"""Sends each path's requests, one at a time."""

import contextlib
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from glowplug_agent.engine.http import Address, RequestError
from glowplug_agent.warmup.messages import AUDIO_REMEDY, lacks_decoder
from glowplug_cli.check import paths, verdict
from glowplug_cli.check.paths import Path, Target
from glowplug_cli.check.server import CheckError, Server
from glowplug_cli.check.verdict import Report, Timing
from glowplug_cli.terminal import printable

# A rare stall can hit a first request and miss the few later ones, so a close call gets more samples.
NOISE_REQUESTS = 100
NOISE_SECONDS = 15
# A path that the server's owner has closed is one that it does not offer.
FORBIDDEN = 403

# Takes what is being sent, how many paths are done, and how many there are if that is known.
Progress = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Options:
    model: str | None
    repeats: int
    batch: int
    timeout: float


class _Run:
    def __init__(self, server: Server, repeats: int, progress: Progress) -> None:
        self._server, self._repeats, self._progress = server, repeats, progress
        self.taken: list[tuple[Path, Timing]] = []
        # What the server said, and the remedy, if it cannot decode sound.
        self.no_decoder = ""

    @property
    def timings(self) -> list[Timing]:
        return [timing for _, timing in self.taken]

    async def take(self, some: Sequence[Path], total: int | None) -> None:
        for path in some:
            self._progress(path.name, len(self.taken), total)
            timing = Timing(path.name, path.request().path, skipped=path.left_out)
            self.taken.append((path, timing))
            try:
                for _ in range(0 if path.left_out else 1 + self._repeats):
                    timing.milliseconds.append(await self._server.time(path.request()))
            except RequestError as error:
                if lacks_decoder(error) and not timing.milliseconds:
                    timing.skipped = f"{printable(str(error))}. {AUDIO_REMEDY}"
                    self.no_decoder = timing.skipped
                elif (error.is_refusal or error.status == FORBIDDEN) and not timing.milliseconds:
                    timing.skipped = printable(str(error))
                else:
                    timing.failed = printable(str(error))

    async def measure_noise(self) -> None:
        """Samples the server's jitter, with more requests on the first path that works."""
        self._progress("noise", len(self.taken), len(self.taken) + 1)
        path, timing = next(pair for pair in self.taken if pair[1].later)
        end = time.monotonic() + NOISE_SECONDS
        with contextlib.suppress(RequestError):
            for _ in range(NOISE_REQUESTS):
                timing.milliseconds.append(await self._server.time(path.request()))
                if time.monotonic() > end:
                    break


async def check(address: Address, tls: ssl.SSLContext, options: Options, progress: Progress) -> Report:
    """Times every path that the server offers, and judges the timings."""
    model, problem = None, ""
    async with contextlib.aclosing(Server(address, tls, options.timeout)) as server:
        run = _Run(server, options.repeats, progress)
        try:
            model = await server.model(options.model)
            await server.spare_kv_store()
            target = Target(model, await server.may_speculate(), options.batch)
            await run.take(paths.openers(target), None)
            rest = paths.followers(target, [timing.name for timing in run.timings if timing.later])
            await run.take(rest, len(run.taken) + len(rest))
            if verdict.is_close(run.timings):
                await run.measure_noise()
            if run.no_decoder and not any(timing.later for timing in run.timings):
                problem = f"{run.no_decoder}."
        except CheckError as error:
            problem = printable(str(error))
    return verdict.judge(address.url, model and printable(model), run.timings, problem)
