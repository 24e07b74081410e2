"""The stand-in engine's link between nodes. As in vLLM, only a step notices that another node is gone."""

import contextlib
import os
import socket
import threading
import time

PORT = 29501


def _lines(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.makefile("rwb", buffering=0)


class Followers:
    """The leader's end, which waits until `count` nodes have joined."""

    def __init__(self, count):
        self._lock, self._links = threading.Lock(), []
        if count:
            with socket.create_server(("", PORT)) as listener:
                self._links = [_lines(listener.accept()[0]) for _ in range(count)]

    def step(self, rows):
        """Waits for ever for a frozen node, and ends the engine if one is dead."""
        with self._lock, contextlib.suppress(OSError):
            if all(link.write(b"%d\n" % rows) and link.readline() for link in self._links):
                return
        os._exit(1)


def join(leader):
    """Waits for the leader's name to resolve, and for the leader to listen."""
    while True:
        with contextlib.suppress(OSError):
            connection = socket.create_connection((leader, PORT), timeout=2)
            connection.settimeout(None)
            return _lines(connection)
        time.sleep(0.5)


def follow(link, worker):
    """Takes the leader's steps. The process outlives its leader."""
    with contextlib.suppress(OSError):
        for line in link:
            worker.step(int(line))
            link.write(b"\n")
