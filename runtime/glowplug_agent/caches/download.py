"""Fetches one archive from one sibling, and trusts nothing about the answer."""

import asyncio
import hashlib
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import aiohttp
from yarl import URL

from glowplug_agent.api import names
from glowplug_agent.api.siblings import Donor
from glowplug_agent.api.status import Archive
from glowplug_plugin import cache_files
from glowplug_plugin.cache_files import CacheError

CONNECT_SECONDS = 2.0
# A donor may be silent for this long, and may fall this far behind the slowest rate that is of use.
STALL_SECONDS = 4.0
MIN_BYTES_PER_SECOND = 4 << 20
BUFFER_BYTES = 1 << 20


class BusyError(CacheError):
    def __init__(self) -> None:
        super().__init__("DonorFailed", "it was busy with other transfers")


async def download(
    donor: Donor, port: int, archive: Archive, folder: Path, on_data: Callable[[], None]
) -> None:
    """Leaves the archive in `folder`, whole and with the right digest, or raises `CacheError`."""
    url = URL.build(
        scheme="http", host=str(donor.address), port=port, path=f"{names.CACHES_PATH}/{archive.digest}"
    )
    session = aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {donor.key}", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
        auto_decompress=False,
        read_bufsize=BUFFER_BYTES,
    )
    # An error's own text may quote the donor's answer or the request's key, so the words are ours.
    try:
        async with session, asyncio.timeout(STALL_SECONDS) as limit:
            cache_files.need_space(folder, archive.size_bytes)
            async with session.get(url, allow_redirects=False) as response:
                if response.status == HTTPStatus.SERVICE_UNAVAILABLE:
                    raise BusyError
                if response.status != HTTPStatus.OK:
                    raise CacheError("DonorFailed", f"it answered {response.status}")
                await _receive(response.content, archive, folder, limit, on_data)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise CacheError("DonorFailed", f"it cannot be reached on port {port}") from None
    except aiohttp.ClientError:
        raise CacheError("DonorFailed", "it broke off the transfer") from None
    except TimeoutError:
        rate = cache_files.mib(MIN_BYTES_PER_SECOND)
        raise CacheError("TooSlow", f"it stalled, or sent less than {rate} a second") from None
    except OSError as error:
        raise CacheError("NoSpace", f"{folder} cannot be written ({error.strerror})") from None


async def _receive(
    body: aiohttp.StreamReader,
    archive: Archive,
    folder: Path,
    limit: asyncio.Timeout,
    on_data: Callable[[], None],
) -> None:
    clock, digest, received = asyncio.get_running_loop().time, hashlib.sha256(), 0
    began = clock()
    with cache_files.draft(folder, cache_files.FETCHED) as file:

        def store(data: bytes) -> None:
            digest.update(data)
            file.write(data)

        async for data in body.iter_any():
            received += len(data)
            if received > archive.size_bytes:
                raise CacheError("Refused", "it sent more than the size that was announced")
            on_data()
            limit.reschedule(min(clock(), began + received / MIN_BYTES_PER_SECOND) + STALL_SECONDS)
            # A slow disk must not hold up the probes.
            await asyncio.to_thread(store, data)
        if digest.hexdigest() != archive.digest:
            raise CacheError("Refused", "what it sent does not have the digest that was announced")
        cache_files.publish(file, cache_files.archive_path(folder, cache_files.FETCHED, archive.digest))
