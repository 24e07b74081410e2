"""The steps that send images, video and sound: in chats, and to vLLM's speech routes. It does no I/O."""

import random
import secrets
from collections.abc import Collection
from dataclasses import replace

from glowplug_agent.api.config import Step
from glowplug_agent.engine import requests
from glowplug_agent.engine.http import Request
from glowplug_agent.engine.media import SPEECH_RATE, wav
from glowplug_agent.engine.requests import PENALTIES, SEEDED, SPEECH_STREAM, TOP_P, Options, chat
from glowplug_agent.warmup import sampler
from glowplug_agent.warmup.actions import Action, PlannedStep, Together
from glowplug_agent.warmup.capacity import largest_batch
from glowplug_agent.warmup.engine import Engine
from glowplug_agent.warmup.needs import need, need_chat, need_generation

# A rate that vLLM has to resample.
CD_RATE = 44100
# vLLM cuts a long clip into chunks of 29 to 30 s, and hands the engine all of them at once.
CHUNK_SECONDS = 30
# vLLM refuses a clip of more than ten minutes.
MAX_CHUNKS = 20
# The engine's work is the same at any rate, and a low one keeps a clip of minutes small.
LONG_CLIP_RATE = 1000
# Room for the tokens that tell the model its task and the language.
SPEECH_PROMPT_TOKENS = 16
# The context that `varied` allows for each image or clip of a chat.
TOKENS_PER_ITEM = 4096


def only_transcribes(engine: Engine) -> bool:
    """Whether the speech routes are the only way to the engine, as with Whisper."""
    return "transcription" in engine.tasks and "generate" not in engine.tasks


def _need_media_chat(engine: Engine, takes: object, what: str) -> None:
    need_generation(engine, text=True, sampler=False)
    need(takes, f"The model is not known to take {what}.")
    need_chat(engine)


def images(engine: Engine) -> PlannedStep:
    _need_media_chat(engine, engine.limits.images, "images")
    actions = [chat(engine.model, requests.image(*shape)) for shape in ((224, 224), (800, 600))]
    return PlannedStep(Step.IMAGES, actions, frontend=True)


def video(engine: Engine) -> PlannedStep:
    _need_media_chat(engine, engine.limits.media.get("video"), "video")
    shapes = [(224, 224, 4)] if engine.cpu else [(224, 224, 4), (640, 360, 16)]
    actions = [chat(engine.model, requests.video(*shape)) for shape in shapes]
    return PlannedStep(Step.VIDEO, actions, frontend=True, tolerant=True)


def audio(engine: Engine) -> PlannedStep:
    _need_media_chat(engine, engine.limits.media.get("audio"), "audio")
    actions = [chat(engine.model, requests.audio(clip)) for clip in (wav(1), wav(5, CD_RATE))]
    # An image with no audio decoder answers 500, and can still serve text.
    return PlannedStep(Step.AUDIO, actions, frontend=True, tolerant=True)


def _need_speech(engine: Engine) -> None:
    need("transcription" in engine.tasks, "The model does not transcribe.")


def _chunks(count: int, seed: int = 0) -> bytes:
    """A clip that vLLM cuts into `count` chunks, which run as one batch."""
    return wav(CHUNK_SECONDS * (count - 1) + 2, LONG_CLIP_RATE, seed)


def _long_clip(engine: Engine, count: int, **options: object) -> Request:
    """Transcribes `count` chunks, or a short clip if the model takes no long one."""
    short = requests.transcription(engine.model, wav(1), **options)
    return replace(requests.transcription(engine.model, _chunks(count), **options), fallbacks=(short,))


def _detecting(request: Request) -> Request:
    """The request with no language, so that the model detects it. Some models must be told."""
    return replace(request, body={**request.body, "language": None}, fallbacks=(request,))


def transcription(engine: Engine) -> PlannedStep:
    _need_speech(engine)
    actions = [
        requests.smallest_transcription(engine.model),
        requests.transcription(engine.model, wav(1, CD_RATE)),
        requests.transcription(engine.model, wav(2), **SPEECH_STREAM),
        _long_clip(engine, min(2, largest_batch(engine))),
    ]
    return PlannedStep(Step.TRANSCRIPTION, actions, frontend=True, tolerant=not only_transcribes(engine))


def translation(engine: Engine) -> PlannedStep:
    _need_speech(engine)
    actions = [
        _detecting(requests.translation(engine.model, wav(1))),
        requests.translation(engine.model, wav(2), **SPEECH_STREAM),
    ]
    return PlannedStep(Step.TRANSLATION, actions, frontend=True, tolerant=True)


def _sampling_options(engine: Engine) -> list[Options]:
    """The options of a transcription that have kernels of their own."""
    top_k = sampler.top_k_option(engine)
    kinds = [{}, TOP_P, top_k, TOP_P | top_k]
    extras = [{}, SEEDED | PENALTIES | {"min_p": 0.1}]
    return [{"temperature": 0.7} | kind | extra for extra in extras for kind in kinds]


def speech_options(engine: Engine) -> PlannedStep:
    """Language detection, timestamps and, unless the steps for text cover it, sampling."""
    _need_speech(engine)
    most = min(largest_batch(engine), 2 if engine.cpu else MAX_CHUNKS)
    actions: list[Action] = [
        _long_clip(engine, count, **requests.TIMESTAMPS) for count in sorted({1, min(2, most)})
    ]
    actions.append(_detecting(requests.transcription(engine.model, wav(1))))
    if only_transcribes(engine):
        options = _sampling_options(engine)
        # On the CPU each request costs a slow pass of the encoder, and the last has every option.
        actions += [_long_clip(engine, 1, **each) for each in (options[-1:] if engine.cpu else options)]
    if only_transcribes(engine) and not engine.cpu:
        sizes = [size for size in sampler.SPLIT_SIZES if size <= most]
        actions += [_long_clip(engine, size, temperature=0.7, **TOP_P, **SEEDED) for size in sizes]
    return PlannedStep(Step.SPEECH_OPTIONS, actions, tolerant=True)


def speech_batch(engine: Engine, count: int) -> Action:
    """`count` chunks at once with the costliest options, for the full batch of a model like Whisper.

    Separate clips would reach the engine one at a time, as fast as the API server decodes them.
    """
    need(not engine.cpu, "A batch of clips is slow on the CPU, which has no arena to size.")
    length = max(1, min(64, engine.max_model_len - SPEECH_PROMPT_TOKENS))
    options = _sampling_options(engine)[-1] | requests.ENDLESS | {"max_completion_tokens": length}
    whole, rest = divmod(count, MAX_CHUNKS)
    clips = [_long_clip(engine, MAX_CHUNKS, **options)] * whole if whole else []
    return Together([*clips, *([_long_clip(engine, rest, **options)] if rest else [])])


def varied(engine: Engine, rng: random.Random, skip: Collection[str] = ()) -> list[Request]:
    """A few requests of each kind of media that the engine takes, already in its dialect.

    `rng` chooses their sizes and counts. Their content is new each time, so that vLLM's caches miss. The
    kinds whose steps are in `skip` are left out.
    """
    found: list[Request] = []
    for _ in range(1 if engine.cpu else 3):
        if "generate" in engine.tasks and engine.tokenizer and engine.dialect.chat:
            found += map(engine.dialect.fit_request, _varied_chats(engine, rng, skip))
        if "transcription" in engine.tasks and Step.TRANSCRIPTION not in skip:
            found.append(_varied_speech(engine, rng, sampled=Step.SPEECH_OPTIONS not in skip))
    return found


def _fresh() -> int:
    return secrets.randbits(24)


def _varied_clip(engine: Engine, rng: random.Random) -> bytes:
    seconds = rng.uniform(0.5, 3 if engine.cpu else CHUNK_SECONDS)
    return wav(seconds, rng.choice((8000, SPEECH_RATE, CD_RATE)), _fresh())


def _varied_chats(engine: Engine, rng: random.Random, skip: Collection[str]) -> list[Request]:
    def side(longest: int) -> int:
        return rng.randint(64, 256 if engine.cpu else longest)

    def count(kind: str) -> int:
        fitting = min(engine.limits.media.get(kind, 1), engine.max_model_len // TOKENS_PER_ITEM)
        return 1 if engine.cpu else rng.randint(1, max(1, min(4, fitting)))

    contents = []
    if engine.limits.images and Step.IMAGES not in skip:
        shapes = [(side(1280), side(1280)) for _ in range(count("image"))]
        contents.append([part for shape in shapes for part in requests.image(*shape, tint=_fresh())])
    if engine.limits.media.get("video") and Step.VIDEO not in skip:
        frames = rng.randint(2, 4 if engine.cpu else 16)
        contents.append(requests.video(side(640), side(640), frames, tint=_fresh()))
    if engine.limits.media.get("audio") and Step.AUDIO not in skip:
        clips = [_varied_clip(engine, rng) for _ in range(count("audio"))]
        contents.append([part for clip in clips for part in requests.audio(clip)])
    return [chat(engine.model, content) for content in contents]


def _varied_speech(engine: Engine, rng: random.Random, *, sampled: bool) -> Request:
    options = rng.choice(_sampling_options(engine)) if sampled else {}
    short = requests.transcription(engine.model, _varied_clip(engine, rng), **options)
    if engine.cpu or not only_transcribes(engine):
        return short
    clip = _chunks(rng.randint(1, min(largest_batch(engine), MAX_CHUNKS)), _fresh())
    return replace(requests.transcription(engine.model, clip, **options), fallbacks=(short,))
