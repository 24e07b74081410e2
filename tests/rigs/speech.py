"""whisper-tiny, the audio decoders that `audio/install.sh` installs, and a client for the speech routes."""

import io
import math
import struct
import wave
from typing import Any

import requests

from tests.rigs.engine import Engine
from tests.rigs.paths import CACHE, MODELS

WHISPER = str(MODELS / "whisper")
DECODERS = {"PYTHONPATH": str(CACHE / "audio/venv/packages")}


def tone(hertz: float, seconds: float = 3, rate: int = 22050) -> bytes:
    """A WAV file that is like none of the warm-up's."""
    samples = (8000 * math.sin(2 * math.pi * hertz * place / rate) for place in range(int(seconds * rate)))
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, rate, 0, "NONE", ""))
        clip.writeframes(b"".join(struct.pack("<h", int(sample)) for sample in samples))
    return file.getvalue()


def transcribe(engine: Engine, clip: bytes, **fields: Any) -> str:
    url = f"{engine.url}/v1/audio/transcriptions"
    answer = requests.post(url, data=fields, files={"file": ("tone.wav", clip)}, timeout=600)
    if not answer.ok:
        raise RuntimeError(f"{url} answered {answer.status_code}: {answer.text[:500]}")
    return answer.text
