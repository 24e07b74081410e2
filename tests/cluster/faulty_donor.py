"""Runs in a pod, and serves archives as an agent does. The key that it is given names the fault to show."""

import contextlib
import hashlib
import io
import signal
import sys
import tarfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def archive(*names, link=None):
    """A sound file comes first, which must not be kept if a later member is refused."""
    buffer, content = io.BytesIO(), b"donor"
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name in ("triton/kernel", *names):
            info = tarfile.TarInfo(name)
            if name == link:
                info.type, info.linkname = tarfile.SYMTYPE, "/tmp"
            else:
                info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


SOUND = archive()
ARCHIVES = {
    "path-outside": archive(f"triton/{'../' * 8}tmp/escaped"),
    "link": archive("triton/link", "triton/link/escaped", link="triton/link"),
    "rubbish": b"rubbish" * 2000,
    "kills-vllm": archive("triton/poison"),
}
SENT_INSTEAD = {"wrong-digest": SOUND.replace(b"donor", b"other"), "more-than-announced": SOUND * 2}


def offer(fault):
    data = ARCHIVES.get(fault, SOUND)
    size = 1 << 40 if fault == "too-large" else len(data)
    return {"base": {"digest": hashlib.sha256(data).hexdigest(), "sizeBytes": size}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.headers["Authorization"].removeprefix("Bearer ")
        data = (ARCHIVES | SENT_INSTEAD).get(fault, SOUND)
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if fault == "slow":
            with contextlib.suppress(ConnectionError):
                for byte in data:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.5)
        else:
            self.wfile.write(data[:100] if fault == "dies" else data)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("", 9480), Handler).serve_forever()
