"""Reads what the operator says of the pod's siblings."""

import contextlib
from pathlib import Path

from glowplug_agent.api.siblings import Siblings

# A pod's annotations may total 256 KiB.
MAX_BYTES = 256 << 10


def read_siblings(file: Path | None) -> Siblings | None:
    """Returns None until the annotation has come. Without a file nothing is shared."""
    if file is None:
        return Siblings(share=False)
    # A validation error quotes its input, which holds keys, so it is not logged.
    with contextlib.suppress(OSError, ValueError), file.open("rb") as text:
        return Siblings.model_validate_json(text.read(MAX_BYTES))
    return None
