"""A stand-in for vLLM and its plugin, for faults that a real engine cannot be made to have on cue."""

import asyncio
import contextlib
import json
import uuid

from aiohttp import web

from tests.rigs import pretend_reports as reports
from tests.rigs.engine import free_port


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


async def read_form(request):
    """A form's fields. A repeated one is a list, and a file is its name and its bytes."""
    fields = {}
    async for part in await request.multipart():
        value = (part.filename, bytes(await part.read())) if part.filename else await part.text()
        fields.setdefault(part.name, []).append(value)
    return {name: values if values[1:] else values[0] for name, values in fields.items()}


class StandIn:
    """One boot of an engine. Tests change its reports, and set `on_request` to make it misbehave."""

    def __init__(self, socket_path, *, ranks=1, port=None, **settings):
        self._socket_path = socket_path
        self.port = port or free_port()
        # By its id, the socket of a process on another node.
        self.sockets = {}
        self.requests, self.cores_asked = [], set()
        self.on_request = self.on_pack = None
        # Each adapter's path, and the routes that a middleware closes, with their status.
        self.adapters, self.closed = {}, {}
        self.max_batch = 1 << 30
        self.arena = dict(reports.ARENA)
        self.extras, self.commands = [], []
        self.settings = reports.settings(self.port, ranks) | settings
        self.server = self._process("server", settings=self.settings, requests=0, open=0, begun=0)
        self.core = self._process("core", asleep=False, pauses=0)
        self.workers = [self._process("worker", **reports.worker(rank)) for rank in range(ranks)]
        self._connections, self._tasks, self._arena_due = {}, [], set()

    def _process(self, role, **fields):
        return {"role": role, "id": uuid.uuid4().hex, "answered": 0, "errors": [], **fields}

    async def start(self, *, plugin=True, only=None):
        app = web.Application(client_max_size=8 << 20)
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        processes = (only or [self.core, *self.workers, self.server]) if plugin else []
        self._tasks = [
            asyncio.create_task(self._connect(process), name=process["id"]) for process in processes
        ]
        return self

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._runner.cleanup()

    def disconnect(self, process):
        next(task for task in self._tasks if task.get_name() == process["id"]).cancel()

    def report(self):
        for process, writer in self._connections.values():
            writer.write(json.dumps(process).encode() + b"\n")

    def set_asleep(self, asleep, *, flush=True):
        self.core |= {"asleep": asleep, "pauses": self.core["pauses"] + 1}
        for worker in self.workers if flush else ():
            worker |= {"flushes": worker["flushes"] + 1, "arena": None}
        self.report()

    async def _connect(self, process):
        while True:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_unix_connection(
                    self.sockets.get(process["id"], self._socket_path)
                )
                self._connections[process["id"]] = process, writer
                process["answered"] = 0
                try:
                    writer.write(json.dumps(process).encode() + b"\n")
                    while command := await reader.readline():
                        self._obey(process, json.loads(command))
                        writer.write(json.dumps(process).encode() + b"\n")
                finally:
                    del self._connections[process["id"]]
                    writer.close()
            await asyncio.sleep(0.02)

    def _obey(self, process, command):
        process["answered"] = command["number"]
        if process is self.server:
            self.commands.append(command["do"])
        if process["role"] == "worker" and command["do"] == "mark":
            process["batch_since_mark"] = 0
        elif process["role"] == "worker" and command["do"] == "arena":
            self._arena_due.add(process["id"])
            self.extras.append(command["extra_bytes"])
        elif command["do"] == "pack" and command["by"] == process["id"] and self.on_pack:
            self.on_pack(command)

    def _change_adapter(self, path, body):
        name = body["lora_name"]
        if path == "/v1/load_lora_adapter":
            if name in self.adapters and not body.get("load_inplace"):
                return _error(400, f"The lora adapter '{name}' has already been loaded.")
            self.adapters[name] = body["lora_path"]
        elif self.adapters.pop(name, None) is None:
            return _error(404, f"The lora adapter '{name}' cannot be found.")
        return web.Response(text="Success")

    async def _answer(self, request):
        key = self.settings["api_key"]
        if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path in self.closed:
            return web.json_response({"detail": "Closed"}, status=self.closed[request.path])
        if request.method == "GET":
            if request.path == "/metrics":
                return web.Response(text=f"process_start_time_seconds {self.server['id']}\n")
            adapters = [{"id": name, "parent": "m", "root": path} for name, path in self.adapters.items()]
            return web.json_response({"version": "1", "data": [{"id": "m", "max_model_len": 512}, *adapters]})
        body = await (read_form(request) if request.content_type.startswith("multipart/") else request.json())
        self.requests.append((request.path, body))
        self.cores_asked.add(request.headers.get("X-data-parallel-rank"))
        if self.on_request and (answer := await self.on_request(request.path, body)) is not None:
            return answer
        if request.path.endswith("_lora_adapter"):
            return self._change_adapter(request.path, body)
        if body.get("model", "m") not in ("m", *self.adapters):
            return _error(404, f"The model `{body['model']}` does not exist.")
        rows = reports.rows_of(body)
        for worker in self.workers:
            worker["steps"] += 1
            worker["batch_since_mark"] = min(self.max_batch, worker["batch_since_mark"] + rows)
            if worker["id"] in self._arena_due:
                self._arena_due.remove(worker["id"])
                worker |= {"arena": self.arena, "arenas": worker["arenas"] + 1}
        if request.path.startswith("/v1/audio/"):
            return web.json_response({"text": "", "usage": {"type": "duration", "seconds": 1}})
        return web.json_response({"usage": {"total_tokens": 9, "completion_tokens": rows}})
