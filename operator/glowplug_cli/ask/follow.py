"""Writes a request in an annotation, and prints what becomes of it until it has ended."""

import asyncio
import secrets
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol

import click

from glowplug_cli.api_server import ReadError
from glowplug_cli.ask.resource import AskError, Resource, Snapshot, Target
from glowplug_cli.terminal import printable
from glowplug_operator.api.conditions import STALLED

POLL_SECONDS = 1.0
# Twice what a standby operator takes to succeed one that was killed.
ANSWER_SECONDS = 30.0
OUTAGE_SECONDS = 300.0
# While the spec has such a fault there may be no Deployment, and then the operator takes no request.
_UNAPPLIED = ("InvalidSpec", "NameTaken", "ApplyRefused")


@dataclass(frozen=True)
class Progress:
    """What one snapshot shows. Of its `lines`, those that the last one lacked are printed."""

    lines: list[str] = field(default_factory=list)
    # One of these is set once the request has ended.
    success: str = ""
    failure: str = ""


class Follower(Protocol):
    """Tells from the resource how one kind of request goes. It does no I/O."""

    annotation: str
    # The annotation's value, without the part that makes it unique.
    wish: str

    def begin(self, text: str, written: Snapshot) -> None:
        """Takes the annotation's value, and the resource as it was when that was written."""

    def is_answered(self, seen: Snapshot) -> bool: ...

    def progress(self, seen: Snapshot) -> Progress:
        """Is called with each snapshot, from the first that holds the operator's answer."""

    def what_remains(self) -> str:
        """Says what goes on after the command has stopped following, and how to stop it."""


def say(line: str, *, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def run(command: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(command)
    except (AskError, ReadError) as error:
        raise click.ClickException(printable(str(error))) from None


def superseded(seen: Snapshot, annotation: str) -> str:
    other = seen.annotation(annotation)
    return f"Another request, {other}, took the place of yours." if other else "The request was withdrawn."


def _check_crd(seen: Snapshot, addition: str = "") -> None:
    if notice := next((each for each in seen.status.warnings if each.reason == "CRDOutdated"), None):
        raise AskError(f"{notice.message} {addition}")


def _unanswered(seen: Snapshot, target: Target) -> str:
    stalled = seen.status.condition(STALLED)
    if stalled and stalled.status == "True" and stalled.reason in _UNAPPLIED:
        return f"The operator takes no request until the spec can be applied. {stalled.message}"
    return (
        f"The operator has not answered in {ANSWER_SECONDS:.0f} s. Check that it runs and watches namespace "
        f"{target.namespace}, and that it and its CRD are as new as this command."
    )


async def _read_patiently(resource: Resource, request: Follower) -> tuple[Snapshot, bool]:
    """Reads the resource, through an outage of the API server. Also returns whether there was one."""
    began, failures = time.monotonic(), 0
    while True:
        try:
            return await resource.read(), failures > 0
        except ReadError as error:
            # An API server that is starting can answer 404 for a moment too.
            if error.code == 404 and failures >= 2:
                raise AskError(f"{resource.target} was deleted.") from None
            if time.monotonic() - began >= OUTAGE_SECONDS:
                raise AskError(f"{error} {request.what_remains()}") from None
            if not failures and error.code != 404:
                say(f"Trying again for up to {OUTAGE_SECONDS:.0f} s. {error}", err=True)
        failures += 1
        await asyncio.sleep(POLL_SECONDS * min(failures, 5))


async def _follow(resource: Resource, request: Follower, text: str, uid: str | None) -> None:
    asked_at, is_answered = time.monotonic(), False
    shown: list[str] = []
    while True:
        await asyncio.sleep(POLL_SECONDS)
        seen, was_out = await _read_patiently(resource, request)
        if seen.raw["metadata"].get("uid") != uid:
            raise AskError(f"{resource.target} was deleted and created again.")
        if is_answered := is_answered or request.is_answered(seen):
            progress = request.progress(seen)
            for line in progress.lines:
                if line not in shown:
                    say(line)
            shown = progress.lines
            if progress.failure:
                raise AskError(progress.failure)
            if progress.success:
                return say(progress.success)
        elif seen.annotation(request.annotation) != text:
            raise AskError(superseded(seen, request.annotation))
        elif was_out:
            # The operator could not reach the API server either.
            asked_at = time.monotonic()
        elif time.monotonic() - asked_at >= ANSWER_SECONDS:
            raise AskError(f"{_unanswered(seen, resource.target)} {request.what_remains()}")
        _check_crd(seen, request.what_remains())


async def ask(
    resource: Resource, request: Follower, before: Snapshot, *, wait: bool, limit: float | None
) -> None:
    """Makes the request and, with `wait`, follows it for `limit` seconds. Raises unless it succeeds."""
    # An annotation that cannot be answered now would act at some later time, when nobody expects it.
    _check_crd(before)
    text = f"{request.wish}@{int(time.time())}-{secrets.token_hex(3)}"
    try:
        written = await resource.annotate(request.annotation, text)
        say(f"Asked {resource.target} with {request.annotation}={text}.")
        request.begin(text, written)
        if not wait:
            return say(f"To see what becomes of it, run {resource.target.command('status')}.")
        async with asyncio.timeout(limit):
            await _follow(resource, request, text, written.raw["metadata"].get("uid"))
    except ReadError as error:
        if 400 <= error.code < 500:
            raise
        doubt = f"The request may have been made all the same: see {resource.target.command('status')}."
        raise AskError(f"{error} {doubt}") from None
    except TimeoutError:
        raise AskError(f"It has not ended in {limit:g} s. {request.what_remains()}") from None
    except asyncio.CancelledError:
        say(f"Stopped following. {request.what_remains()}", err=True)
        raise
