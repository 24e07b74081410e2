"""The plugin's connection to the agent: JSON lines over a Unix socket, on a thread of its own.

vLLM's threads never touch the socket, so a slow or dead agent cannot hold them up.
"""

import contextlib
import json
import os
import select
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from glowplug_plugin import safe_hooks

DIR_ENV = "GLOWPLUG_DIR"
# The pod's addresses, with commas between them and the primary one first.
POD_IPS_ENV = "GLOWPLUG_POD_IPS"
SOCKET_FILE = "agent.sock"
# The agent puts this in its `X-Request-Id`, and vLLM keeps that within a request's id.
OWN_ID = "glowplug-"
# Follows it in the id of a request whose steps are to launch the LoRA kernels.
ADAPTER_TAG = "adapter-"
REPORT_SECONDS = 1.0
RECONNECT_SECONDS = 0.5

Report = dict[str, Any]


class Reporter:
    """Reports on one vLLM process to the agent: once a second, after each command, and on `notify`."""

    role: str

    def __init__(self) -> None:
        self._id = uuid.uuid4().hex
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        self._stopped = False

    def report(self) -> Report:
        raise NotImplementedError

    def obey(self, command: Report) -> None:
        """Carries out a command. A report follows every command, so `report` needs nothing here."""

    def start(self) -> None:
        path = str(Path(os.environ[DIR_ENV], SOCKET_FILE))
        threading.Thread(target=self._run, args=(path,), name=f"glowplug-{self.role}", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.notify()

    def notify(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wake.send(b"!")

    def _run(self, path: str) -> None:
        # Python before 3.14 keeps a thread's name to itself, and `top -H` should show whose time this is.
        with contextlib.suppress(OSError):
            Path("/proc/thread-self/comm").write_text(threading.current_thread().name)
        while not self._stopped:
            try:
                with socket.socket(socket.AF_UNIX) as connection:
                    connection.connect(path)
                    self._report_and_obey(connection)
            except OSError:
                pass  # The agent is not there. It may be restarting.
            except Exception as error:
                safe_hooks.record("channel", error)
            time.sleep(RECONNECT_SECONDS)

    def _report_and_obey(self, connection: socket.socket) -> None:
        # Not select(), which refuses the high descriptors of a busy server.
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        poller.register(self._woken, select.POLLIN)
        received, answered = b"", 0
        while not self._stopped:
            report = safe_hooks.attempt(f"{self.role} report", self.report) or {}
            report.update(
                role=self.role, id=self._id, answered=answered, errors=list(safe_hooks.errors.values())
            )
            connection.sendall(json.dumps(report).encode() + b"\n")
            for descriptor, _ in poller.poll(REPORT_SECONDS * 1000):
                if descriptor == self._woken.fileno():
                    self._woken.recv(4096)
                elif data := connection.recv(4096):
                    *commands, received = (received + data).split(b"\n")
                    for command in map(json.loads, commands):
                        safe_hooks.attempt("command", self.obey, command)
                        answered = command["number"]
                else:
                    return
