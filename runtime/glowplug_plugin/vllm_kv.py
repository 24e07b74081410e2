"""What the plugin reads of vLLM's KV connectors, and of the blocks that they hold."""

from collections.abc import Iterator, Mapping
from typing import Any


def connectors(config: Any) -> list[dict[str, Any]]:
    """Lists the engine's KV connectors. Those of a MultiConnector stand in its place."""
    transfer = config.kv_transfer_config
    return list(_leaves(vars(transfer))) if transfer else []


def _leaves(transfer: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    name, extra = transfer.get("kv_connector"), transfer.get("kv_connector_extra_config") or {}
    if name == "MultiConnector":
        for each in extra.get("connectors", ()):
            yield from _leaves(each)
    elif name:
        # Nothing else of the configuration is reported, since it may hold a store's password.
        yield {"name": name, "bidirectional": bool(extra.get("bidirectional_kv_xfer"))}


def requests(core: Any) -> dict[str, int]:
    """Counts an engine core's unfinished requests, and the finished ones whose blocks a connector holds.

    The scheduler keeps a request until its blocks are freed. This runs beside the scheduler's thread, so it
    first copies the dictionary's values, which is one step under the GIL.
    """
    known = list(core.scheduler.requests.values()) if hasattr(core, "scheduler") else []
    held = sum(request.is_finished() for request in known)
    # A core that is stuck takes nothing from its queue.
    queued = core.input_queue.qsize() if hasattr(core, "input_queue") else 0
    return {"open": len(known) - held + queued, "held": held}
