"""A stand-in for vLLM and its plugin, for faults that a real engine cannot be made to have on cue."""

import asyncio
import contextlib
import json
import uuid

from aiohttp import web

from tests.rigs import pretend_reports as reports
from tests.rigs.engine import free_port


class StandIn:
    """One boot of an engine. Tests change its reports, and set `on_request` to make it misbehave."""

    def __init__(self, socket_path, *, ranks=1, port=None, **settings):
        self._socket_path = socket_path
        self.port = port or free_port()
        self.requests = []
        self.on_request = None
        self.max_batch = 1 << 30
        self.arena = dict(reports.LAID)
        self.extras, self.commands = [], []
        self.settings = reports.settings(self.port, ranks) | settings
        self.server = self._member("server", settings=self.settings, requests=0, open=0, begun=0)
        self.core = self._member("core", asleep=False, pauses=0)
        self.workers = [self._member("worker", **reports.worker(rank)) for rank in range(ranks)]
        self._lines, self._tasks, self._arena_due = {}, [], set()

    def _member(self, role, **fields):
        return {"role": role, "id": uuid.uuid4().hex, "answered": 0, "errors": [], **fields}

    async def start(self, *, plugin=True, only=None):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        members = (only or [self.core, *self.workers, self.server]) if plugin else []
        self._tasks = [asyncio.create_task(self._connect(member), name=member["id"]) for member in members]
        return self

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._runner.cleanup()

    def disconnect(self, member):
        next(task for task in self._tasks if task.get_name() == member["id"]).cancel()

    def report(self):
        for member, line in self._lines.values():
            line.write(json.dumps(member).encode() + b"\n")

    def set_asleep(self, asleep, *, flush=True):
        self.core |= {"asleep": asleep, "pauses": self.core["pauses"] + 1}
        for worker in self.workers if flush else ():
            worker |= {"flushes": worker["flushes"] + 1, "arena": None}
        self.report()

    async def _connect(self, member):
        while True:
            with contextlib.suppress(OSError):
                reader, line = await asyncio.open_unix_connection(self._socket_path)
                self._lines[member["id"]] = member, line
                member["answered"] = 0
                try:
                    line.write(json.dumps(member).encode() + b"\n")
                    while command := await reader.readline():
                        self._obey(member, json.loads(command))
                        line.write(json.dumps(member).encode() + b"\n")
                finally:
                    del self._lines[member["id"]]
                    line.close()
            await asyncio.sleep(0.02)

    def _obey(self, member, command):
        member["answered"] = command["number"]
        if member is self.server:
            self.commands.append(command["do"])
        if member["role"] == "worker" and command["do"] == "mark":
            member["batch_since_mark"] = 0
        elif member["role"] == "worker" and command["do"] == "arena":
            self._arena_due.add(member["id"])
            self.extras.append(command["extra_bytes"])

    async def _answer(self, request):
        key = self.settings["api_key"]
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.method == "GET":
            if request.path == "/metrics":
                return web.Response(text=f"process_start_time_seconds {self.server['id']}\n")
            return web.json_response({"version": "1", "data": [{"id": "m", "max_model_len": 512}]})
        body = await request.json()
        self.requests.append((request.path, body))
        if self.on_request and (answer := await self.on_request(request.path, body)) is not None:
            return answer
        rows = reports.rows_of(body)
        for worker in self.workers:
            worker["steps"] += 1
            worker["batch_since_mark"] = min(self.max_batch, worker["batch_since_mark"] + rows)
            if worker["id"] in self._arena_due:
                self._arena_due.remove(worker["id"])
                worker |= {"arena": self.arena, "arenas": worker["arenas"] + 1}
        return web.json_response({"usage": {"total_tokens": 9, "completion_tokens": rows}})
