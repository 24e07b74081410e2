"""Users' traffic for a server whose model is called `m`. It shares nothing with the warm-up."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from tests.rigs import payloads
from tests.rigs.family_configs import CONTEXT, VOCAB

Options = dict[str, Any]
Post = Callable[[str, Options], Awaitable[None]]

USERS, WAVE = 1024, 64
_PROMPTS = ("prompt", "prompt_embeds", "messages")
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
PENALTIES: Options = {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.1}
TOP_P: Options = {"top_p": 0.9}
MIXES: dict[str, list[Options]] = {
    "temperature": [{}],
    "top-p": [TOP_P],
    "heavy": [{}] * 6 + [TOP_P] * 6 + [TOP_P | {"top_k": 40}, PENALTIES] * 2 + [{"logprobs": 5}],
}


# Everyday options, with a few of the rarer ones.
MIXED: list[Options] = [
    *[{}, TOP_P, TOP_P | {"top_k": 40}, {"temperature": 0}, PENALTIES] * 8,
    *({"seed": 1}, {"min_p": 0.05}, {"logprobs": 5}, {"logprobs": 20}),
    {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False},
]


def _ids(rng: random.Random, count: int) -> list[int]:
    # Random prompts keep the prefix cache out of the way.
    return rng.sample(range(1000, 100000), count)


def _run(url: str, work: Callable[[Post], Awaitable[object]]) -> None:
    async def main() -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(
            url, connector=connector, timeout=aiohttp.ClientTimeout(600)
        ) as http:

            async def post(path: str, body: Options) -> None:
                async with http.post(path, json={"model": "m"} | body) as response:
                    text = await response.read()
                    if response.status != 200 or b'data: {"error' in text:
                        options = {key: value for key, value in body.items() if key not in _PROMPTS}
                        raise RuntimeError(f"{response.status} {text[:300]!r} for {options}")

            await work(post)

    asyncio.run(main())


def ramp(url: str, mix: str, seconds: float = 12) -> None:
    """Users join, at most a wave at a time, until there are 1024. They stay a while, and leave.

    After each wave of users the ramp waits for an answer. Otherwise a starved engine would find hundreds of
    them waiting at once, and would skip the batch sizes in between.
    """
    end = math.inf

    async def user(post: Post, index: int) -> None:
        rng = random.Random(index)
        while True:
            prompt = _ids(rng, min(int(rng.lognormvariate(4.8, 1.0)) + 4, 2048))
            body = {
                "prompt": prompt,
                "max_tokens": rng.randint(50, 250),
                "temperature": 0.7,
                "ignore_eos": True,
            }
            await post("/v1/completions", body | rng.choice(MIXES[mix]))
            if time.monotonic() > end:
                return

    async def join(post: Post) -> None:
        nonlocal end
        start = time.monotonic()
        async with asyncio.TaskGroup() as users:
            for index in range(USERS):
                if index % WAVE == 0:
                    await post("/v1/completions", {"prompt": [1000], "max_tokens": 1})
                await asyncio.sleep(start + seconds * index / USERS - time.monotonic())
                users.create_task(user(post, index))
            end = time.monotonic() + seconds / 4

    _run(url, join)


def one_shape(url: str, seconds: float, users: int = 32) -> None:
    """The same request, again and again."""
    end = time.monotonic() + seconds

    async def user(post: Post, rng: random.Random) -> None:
        while time.monotonic() < end:
            await post("/v1/completions", {"prompt": _ids(rng, 2048), "max_tokens": 256, "ignore_eos": True})

    _run(url, lambda post: asyncio.gather(*(user(post, random.Random(index)) for index in range(users))))


def _structure(rng: random.Random) -> Options:
    grammar = 'root ::= "yes" | "no"'
    forms = [{"json": SCHEMA}, {"regex": "[a-z]{3}"}, {"choice": ["yes", "no"]}, {"grammar": grammar}]
    return {"structured_outputs": rng.choice([*forms, {"json_object": True}]), "ignore_eos": False}


def _token_ids(rng: random.Random) -> Options:
    count = rng.choice([rng.randint(1, 256), int(2 ** rng.uniform(0, 8))])
    return {"logprobs": 0, "logprob_token_ids": _ids(rng, count)}


# Each field of vLLM's completion request that reaches the sampler or the scheduler.
OPTIONS: list[Callable[[random.Random], Options]] = [
    lambda rng: {"temperature": rng.choice([0, 1, rng.uniform(0.1, 2)])},
    lambda rng: {"top_p": rng.uniform(0.1, 1)},
    lambda rng: {"top_k": rng.choice([1, 16, rng.randint(2, 500)])},
    lambda rng: {"min_p": rng.uniform(0, 0.3)},
    lambda rng: {"seed": rng.randrange(1 << 40)},
    lambda rng: {"frequency_penalty": rng.uniform(-2, 2)},
    lambda rng: {"presence_penalty": rng.uniform(-2, 2)},
    lambda rng: {"repetition_penalty": rng.uniform(0.5, 2)},
    lambda rng: {"logit_bias": {str(token): rng.uniform(-5, 5) for token in _ids(rng, rng.randint(1, 40))}},
    lambda rng: {"allowed_token_ids": _ids(rng, rng.randint(1, 40))},
    lambda rng: {"bad_words": ["zz", "abc def", "q"][: rng.randint(1, 3)]},
    lambda rng: {"min_tokens": rng.randint(1, 2), "stop_token_ids": _ids(rng, rng.randint(0, 17))},
    lambda _: {"stop": ["never"], "include_stop_str_in_output": True},
    lambda rng: {"logprobs": rng.randint(0, 20)},
    lambda rng: {"prompt_logprobs": rng.randint(0, 20)},
    lambda _: {"echo": True},
    lambda rng: {"n": rng.randint(2, 4)},
    lambda _: {"stream": True},
    lambda _: {"repetition_detection": {"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 60}},
    _token_ids,
    _structure,
]


def random_options(rng: random.Random, chance: float) -> Options:
    options: Options = {"temperature": 0.7, "ignore_eos": True}
    for draw in OPTIONS:
        if rng.random() < chance:
            options |= draw(rng)
    # What vLLM refuses together.
    if options["temperature"] == 0:
        options.pop("n", None)
    if "prompt_logprobs" in options:
        options.pop("stream", None)
    # The pretend GPU reads back no prompt token ids, and echoing their logprobs needs them.
    if "logprobs" in options:
        options.pop("echo", None)
    # A grammar needs some token that it can take: each single byte, and the end of the text.
    if options.keys() >= {"structured_outputs", "allowed_token_ids"}:
        options["allowed_token_ids"] += [*range(256), VOCAB - 1]
    return options


def _group(rng: random.Random, count: int, chance: float, tokens: int) -> Options:
    options = random_options(rng, chance)
    prompts = max(1, count // options.get("n", 1))
    # Logprobs cost the server's CPU for each prompt token, so only small groups have long prompts.
    budget = 2500 if options.keys() & {"prompt_logprobs", "echo"} else 12000
    lengths = (int(max(1, budget // prompts) ** rng.random()) for _ in range(prompts))
    return options | {"prompt": [_ids(rng, length) for length in lengths], "max_tokens": tokens}


def fuzz(url: str, seed: int, waves: int = 40) -> None:
    """Waves of 1 to 1024 sequences, each a mix of up to four random sets of options."""
    rng = random.Random(seed)
    sizes = [1, USERS, *(round(2 ** rng.uniform(0, 9)) for _ in range(waves - 2))]
    rng.shuffle(sizes)

    async def work(post: Post) -> None:
        for size in sizes:
            # One large group, and the others a few rows each: an option acts on the whole batch.
            few = [rng.randint(1, 3) for _ in range(min(rng.randint(0, 3), (size - 1) // 3))]
            tokens = 4 + size // 32
            bodies = [_group(rng, count, rng.choice([0.1, 0.3]), tokens * 2) for count in few]
            bodies.append(_group(rng, size - sum(few), 0.2 if size < 128 else 0.08, tokens))
            await asyncio.gather(*(post("/v1/completions", body) for body in bodies))
        beams = {"use_beam_search": True, "n": rng.randint(2, 8), "length_penalty": 0.8, "max_tokens": 3}
        await post("/v1/completions", {"prompt": "a beam"} | beams)
        talk = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4, "logprobs": True}
        await post("/v1/chat/completions", talk | {"top_logprobs": rng.randint(0, 20)})

    _run(url, work)


@dataclass(frozen=True)
class Features:
    """What an engine's model and flags let its users do, beyond text."""

    adapters: Sequence[str] = ()
    # The traffic loads these, each under its folder's name.
    later_adapters: Sequence[Path] = ()
    speculation: bool = False
    images: bool = False
    thinking: bool = False
    # The model's width, if it takes `prompt_embeds`.
    embedding_width: int = 0


class _VariedUsers:
    """Each public method is one kind of traffic."""

    def __init__(self, post: Post, features: Features, seed: int) -> None:
        self._post, self._features, self._rng = post, features, random.Random(f"varied {seed}")
        self._models = ["m", *features.adapters, *(path.name for path in features.later_adapters)]

    async def _ask(self, prompt: object, tokens: int, options: Options | None = None) -> None:
        body = {"model": self._rng.choice(self._models), "prompt": prompt, "max_tokens": tokens}
        await self._post("/v1/completions", body | {"ignore_eos": True} | (options or {}))

    def _length(self, most: int) -> int:
        return round(most ** self._rng.random())

    def _prompt(self, most: int) -> list[int]:
        return _ids(self._rng, self._length(most))

    def _options(self, chance: float) -> Options:
        options = random_options(self._rng, chance)
        if self._features.thinking and self._rng.random() < 2 * chance:
            options["thinking_token_budget"] = self._rng.randint(0, 20)
        return options

    async def load_adapters(self) -> None:
        for path in self._features.later_adapters:
            await self._post("/v1/load_lora_adapter", {"lora_name": path.name, "lora_path": str(path)})

    async def prompt_lengths(self) -> None:
        """One at a time, so that a step has just that many tokens."""
        lengths, size = list(range(1, 257)), 256.0
        while size < CONTEXT * 0.7:
            # Triton builds one kernel for multiples of 16, and another for the other numbers.
            aligned = round(size * self._rng.uniform(1, 1.08) / 16) * 16
            lengths += [aligned, aligned + self._rng.randint(1, 15)]
            size *= 1.08 if size < 8192 else 1.5
        self._rng.shuffle(lengths)
        for length in lengths:
            await self._ask(_ids(self._rng, length), 1)
        await self._ask(_ids(self._rng, CONTEXT - self._rng.randint(9, 99)), 8)

    async def batch_sizes(self) -> None:
        """The last is more than the engine runs at once."""
        for size in [*range(1, 34), 48, 64, *self._rng.sample(range(34, 128), 8), 150]:
            prompts = [self._prompt(self._rng.choice([4, 300])) for _ in range(size)]
            await self._ask(prompts, 4 + size // 12, self._rng.choice(MIXES["heavy"]))

    async def shared_prefixes(self) -> None:
        for length in (16, 100, 1100, 2500, 9000):
            prefix, model = _ids(self._rng, length), {"model": self._rng.choice(self._models)}
            await self._ask(prefix, 2, model)
            await self._ask(prefix, 2, model)
            await self._ask(prefix + self._prompt(2000), 2, model)
            await self._ask([prefix + self._prompt(200) for _ in range(self._rng.randint(2, 9))], 4, model)

    async def prefills_beside_decodes(self) -> None:
        for rows in (1, self._rng.randint(2, 15), self._rng.randint(17, 60)):
            async with asyncio.TaskGroup() as tasks:
                decodes = tasks.create_task(self._ask([self._prompt(200) for _ in range(rows)], 60))
                while not decodes.done():
                    await self._ask([self._prompt(10000) for _ in range(self._rng.randint(1, 2))], 2)

    async def repetitive_prompts(self) -> None:
        """An n-gram drafter proposes only where the text repeats."""
        for rows in (1, 2, 5, 16, 37) if self._features.speculation else ():
            prompts = [_ids(self._rng, self._rng.randint(2, 9)) * self._length(200) for _ in range(rows)]
            await self._ask(prompts, 24, {"temperature": self._rng.choice([0, 0.8])})

    async def options(self) -> None:
        for _ in range(50):
            groups = [[self._prompt(60) for _ in range(self._length(10))] for _ in range(self._length(4))]
            await asyncio.gather(*(self._ask(group, 6, self._options(0.2)) for group in groups))
        limits: list[Options] = [
            {"min_tokens": 2},
            {"min_tokens": 2, "stop_token_ids": _ids(self._rng, 3)},
            {"bad_words": ["zz"]},
            {"allowed_token_ids": [*range(256), VOCAB - 1]},
        ]
        for limit in limits:
            await self._ask(self._prompt(60), 6, _structure(self._rng) | limit)

    async def thinking_budgets(self) -> None:
        for rows in (1, 3, 16, 21) if self._features.thinking else ():
            await self._ask(["Why? <think>"] * rows, 8, {"thinking_token_budget": self._rng.randint(0, 6)})

    async def prompt_embeds(self) -> None:
        width = self._features.embedding_width
        for lengths in ([1], [16], [333], [7, 64, 21], [1030]) if width else ():
            embeds = {"prompt_embeds": [payloads.saved_tensor(length, width) for length in lengths]}
            await asyncio.gather(self._ask(None, 4, embeds), self._ask(self._prompt(100), 4))

    async def images(self) -> None:
        async def show(sizes: Sequence[tuple[int, int]]) -> None:
            urls = [payloads.png_url(*size, self._rng.randbytes(3)) for size in sizes]
            parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            message = {"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}
            await self._post("/v1/chat/completions", {"messages": [message], "max_tokens": 3})

        def some(count: int) -> list[tuple[int, int]]:
            return [(30 + self._length(1200), self._rng.randint(30, 900)) for _ in range(count)]

        if self._features.images:
            for size in [(28, 28), (512, 512), (640, 480), (1920, 1080), (1600, 1600), *some(10)]:
                await show([size])
            await asyncio.gather(*(show(some(self._rng.randint(1, 3))) for _ in range(6)))


def varied(url: str, features: Features, seed: int = 0) -> None:
    """Many shapes of prompt and batch, for an engine of tests/rigs/families.py."""

    async def work(post: Post) -> None:
        users = _VariedUsers(post, features, seed)
        await users.load_adapters()
        await users.prompt_lengths()
        await users.batch_sizes()
        await users.shared_prefixes()
        await users.prefills_beside_decodes()
        await users.repetitive_prompts()
        await users.options()
        await users.thinking_budgets()
        await users.prompt_embeds()
        await users.images()

    _run(url, work)
