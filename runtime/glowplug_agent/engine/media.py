"""Generates the images and sounds that built-in requests carry, so that none has to be shipped."""

import io
import random
import struct
import wave
import zlib

# The rate that speech models work at. vLLM resamples any other.
SPEECH_RATE = 16000


def png(width: int, height: int, colour: bytes) -> bytes:
    """An image of one colour, given as three bytes: red, green and blue."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + colour * width) * height))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def wav(seconds: float, rate: int = SPEECH_RATE, seed: int = 0) -> bytes:
    """A clip of noise, in 16-bit mono. Each `seed` gives another."""
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setnchannels(1)
        clip.setsampwidth(2)
        clip.setframerate(rate)
        clip.writeframes(random.Random(seed).randbytes(2 * int(seconds * rate)))
    return file.getvalue()
