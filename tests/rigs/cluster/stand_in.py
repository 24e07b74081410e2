"""Answers like `vllm serve`, with no model, for the tests in which the engine is not the point."""

import argparse
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from pretend_nodes import Followers, follow, join
from pretend_plugin import Core, Server, Worker, build_kernel, triton_cache
from pretend_reports import rows_of

from glowplug_plugin import cache_restore, startup_errors

TOKEN_SECONDS = 0.25

has_plugin = bool(os.environ.get("STAND_IN_PLUGIN"))
if has_plugin:
    startup_errors.watch_process()
parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--host", default="")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--max-num-seqs", type=int)
parser.add_argument("--config")
parser.add_argument("--fault", action="append", default=[], help="comes to every boot once it is warm")
parser.add_argument("--start-seconds", type=float, default=0)
parser.add_argument("--crash", help="the error with which the start fails")
parser.add_argument("--die-when-asked", action="store_true", help="so that it crashes in its warm-up")
parser.add_argument("--answer", default="!")
parser.add_argument("--step-seconds", type=float, default=0, help="for each token of a warm-up's answer")
parser.add_argument("--hold-mib", type=int, default=0)
parser.add_argument("--header", action="append", default=[], help="must equal the variable of its name")
parser.add_argument("--import-seconds", type=float, default=0, help="in which it handles no SIGTERM")
parser.add_argument(
    "--nnodes", type=int, default=1, help="each has one rank, whatever the parallel sizes say"
)
parser.add_argument("--node-rank", type=int, default=0)
parser.add_argument("--master-addr")
parser.add_argument("--headless", action="store_true", help="its port takes faults and nothing else")
parser.add_argument("--tensor-parallel-size", "-tp", type=int)
parser.add_argument("--pipeline-parallel-size", "-pp", type=int)
args = parser.parse_args()
time.sleep(args.import_seconds)
# Process 1 ignores a signal for which it has no handler. Like vLLM, this cuts every stream.
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
if has_plugin:
    # The agent takes its lock before it installs the plugin, so there is no need to wait for it to listen.
    cache_restore.restore()
    if (triton_cache() / "poison").exists():
        sys.exit("The compile cache holds a file named poison.")
    build_kernel("kernel")
started, held = time.time(), b"!" * (args.hold_mib << 20)
time.sleep(args.start_seconds)
if args.crash:
    raise RuntimeError(args.crash)
place = {"rank": args.node_rank, "world_size": args.nnodes, "headless": args.headless}
server, worker = Server(args.port, args.nnodes), Worker(**place if args.nnodes > 1 else {})
followers = Followers(0 if args.headless else args.nnodes - 1)
if args.headless:
    threading.Thread(target=follow, args=(join(args.master_addr), worker)).start()


def step(rows=1):
    followers.step(rows)
    worker.step(rows)


def fault(kind):
    """flush, thrash, leak, compile, pin (no sound arena), hang, or freeze (a hang that obeys no `stop`)."""
    server.deaf |= kind == "freeze"
    worker.fault(kind)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def begin(self, status, **headers):
        self.send_response(status)
        closing = {"Connection": "close"} if server.draining else {}
        for name, value in (headers | closing | {"Pod": socket.gethostname()}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def answer(self, status, body):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.begin(status, Content_Length=len(data))
        self.wfile.write(data)

    def stream(self, tokens):
        self.begin(200, Transfer_Encoding="chunked", Warm=worker.is_warm())
        for _ in range(tokens):
            step()
            self.wfile.write(b"a\r\ndata: {}\n\n\r\n")
            time.sleep(TOKEN_SECONDS)
        self.wfile.write(b"e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n")

    def refused(self):
        if args.headless and self.path != "/fault":
            self.answer(404, {"detail": "Not Found"})
            return True
        given = {name: self.headers[name] for name in args.header}
        if self.path.startswith("/v1/") and any(value != os.environ[name] for name, value in given.items()):
            self.answer(401, {"error": f"Who is {given}?"})
            return True
        key = os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1/") and self.headers["Authorization"] != f"Bearer {key}":
            self.answer(401, {"error": "Unauthorized"})
            return True
        return False

    def do_GET(self):
        running = f"vllm:num_requests_running {len(server.open)}"
        pages = {
            "/health": "",
            "/metrics": f"process_start_time_seconds {started}\n{running}\n",
            "/v1/models": {"data": [{"id": args.model, "max_model_len": 2048}]},
        }
        if not self.refused():
            self.answer(200 if self.path in pages else 404, pages.get(self.path, {"detail": "Not Found"}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.begun += 1
        server.open.add(self)
        try:
            with contextlib.suppress(ConnectionError):
                if not self.refused():
                    self.serve(body)
        finally:
            server.open.remove(self)

    def serve(self, body):
        if self.path == "/fault":
            fault(body["kind"])
            return self.answer(200, {})
        if body.get("prompt") == "hang":
            time.sleep(3600)
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            return self.answer(404, {"detail": "Not Found"})
        # Only the warm-up's requests have a salt, and they need not wait for their tokens.
        if body.get("stream") and "cache_salt" not in body:
            return self.stream(body.get("max_tokens", 16))
        if args.die_when_asked:
            os._exit(1)
        step(rows := rows_of(body))
        time.sleep(args.step_seconds * min(body.get("max_tokens", 1), 16))
        return self.answer(200, {"choices": [{"text": args.answer}], "usage": {"completion_tokens": rows}})


ThreadingHTTPServer.request_queue_size = 128
listener = ThreadingHTTPServer((args.host, args.port), Handler)
threading.Thread(target=listener.serve_forever).start()
if has_plugin:
    for process in (worker,) if args.headless else (Core(), worker, server):
        process.start()
while args.fault and not worker.is_warm():
    time.sleep(0.5)
for kind in args.fault:
    fault(kind)
while True:
    signal.pause()
