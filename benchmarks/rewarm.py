"""The longest wait between two tokens of a stream, in intervals with and without a Rewarm."""

import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.common import OUT, Gpu, publish
from tests.rigs.engine import Engine

STREAMS, INTERVALS, INTERVAL_SECONDS = 64, 7, 1.5


async def stream(http: aiohttp.ClientSession, arrivals: list[float]) -> None:
    body = {"prompt": "Hello", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "top_p": 0.9}
    async with http.post("/v1/completions", json=body) as response:
        response.raise_for_status()
        async for _ in response.content.iter_any():
            arrivals.append(time.monotonic())
    raise RuntimeError("A stream ended early.")


async def rewarm(engine: Engine, orders: Path, name: str) -> None:
    order = {"id": name, "boot": (await asyncio.to_thread(engine.status))["boot"], "action": "Rewarm"}
    await asyncio.to_thread(orders.write_text, json.dumps(order))
    while True:
        await asyncio.sleep(0.2)
        receipt = (await asyncio.to_thread(engine.status)).get("order") or {}
        if receipt.get("id") == name and receipt["state"] != "Running":
            if receipt["state"] == "Failed":
                raise RuntimeError(receipt["message"])
            return


async def measure(engine: Engine, orders: Path) -> dict[str, list[float]]:
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    gaps: dict[str, list[float]] = {"no Rewarm": [], "Rewarm": []}

    async def longest_gap(*work: Callable[[], Awaitable[None]]) -> float:
        first = len(streams[0]) - 1
        await asyncio.gather(asyncio.sleep(INTERVAL_SECONDS), *(each() for each in work))
        await asyncio.sleep(0.2)
        return max(b - a for a, b in itertools.pairwise(streams[0][first:])) * 1000

    async with (
        aiohttp.ClientSession(engine.url, timeout=aiohttp.ClientTimeout()) as http,
        asyncio.TaskGroup() as tasks,
    ):
        running = [tasks.create_task(stream(http, arrivals)) for arrivals in streams]
        while not all(streams):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for interval in range(INTERVALS):
            gaps["no Rewarm"].append(await longest_gap())
            gaps["Rewarm"].append(await longest_gap(partial(rewarm, engine, orders, str(interval))))
        for task in running:
            task.cancel()
    return gaps


def main() -> None:
    gpu = Gpu(__doc__, pretend_layers=4)
    with tempfile.TemporaryDirectory() as scratch:
        folder, orders = Path(scratch), Path(scratch, "order")
        with gpu.engine(folder, glowplug=True, triton=OUT / "triton", orders=orders) as engine:
            engine.wait_ready()
            gaps = asyncio.run(measure(engine, orders))
    columns = {
        name: {"Longest wait, median interval (ms)": f"{statistics.median(each):.0f}"}
        | {"in the worst interval (ms)": f"{max(each):.0f}"}
        for name, each in gaps.items()
    }
    publish("rewarm", gpu.label, columns)


if __name__ == "__main__":
    main()
