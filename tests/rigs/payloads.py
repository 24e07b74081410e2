"""Files that the rigs need and whose libraries only an engine has: images, tensors and LoRA adapters."""

import base64
import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence


def png_url(width: int, height: int, colour: bytes) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + colour * width) * height, 1))
    png = b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(png).decode()


def saved_tensor(rows: int, columns: int) -> str:
    """What `torch.save` writes for a bfloat16 matrix of zeros, in base64."""

    def number(value: int) -> bytes:
        return b"J" + struct.pack("<i", value)

    def text(value: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value

    storage = text(b"storage") + b"ctorch\nBFloat16Storage\n" + text(b"0") + text(b"cpu")
    pickled = (
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(",
        b"(" + storage + number(rows * columns) + b"tQ",
        number(0),  # The offset, and then the shape and the strides.
        b"(" + number(rows) + number(columns) + b"t",
        b"(" + number(columns) + number(1) + b"t",
        b"\x89ccollections\nOrderedDict\n)RtR.",
    )
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("tensor/data.pkl", b"".join(pickled))
        archive.writestr("tensor/data/0", bytes(2 * rows * columns))
        archive.writestr("tensor/version", "3\n")
    return base64.b64encode(saved.getvalue()).decode()


def safetensors(shapes: Mapping[str, Sequence[int]]) -> bytes:
    """A file of bfloat16 zeros."""
    index, size = {}, 0
    for name, shape in shapes.items():
        start, size = size, size + 2 * math.prod(shape)
        index[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    header = json.dumps(index).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header + bytes(size)
