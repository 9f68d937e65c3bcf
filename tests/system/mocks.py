"""What the mocks of the Hub and of GCS share: a server on loopback that can be told to fail.

It runs in the test's own process, which must therefore not map its files: a page fault holds the interpreter's lock.
"""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    # The connection closes after this many bytes of the body. At -1 not even the headers are sent.
    breaks_at: int | None = None


def ranged(request, data, headers):
    if "range" not in request.headers:
        return Answer(200, data, headers)
    first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
    if first >= len(data):
        return Answer(416)
    part = data[first : last + 1]
    return Answer(206, part, {**headers, "content-range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"})


class Server(ThreadingHTTPServer):
    """Serves `answer(request)`. `meddle(request, answer)`, if set, gets that function and decides in its place."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer, self.meddle, self.requests, self.lock = answer, None, [], threading.RLock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def answer_alone(self, request):
        with self.lock:
            return self.answer(request)

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url, headers = urlsplit(self.path), {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query, True)), headers, body)
        self.server.requests.append(Request(request.method, request.path, request.query, headers, b""))
        meddle = self.server.meddle or (lambda request, answer: answer(request))
        answer = meddle(request, self.server.answer_alone)
        self.close_connection = answer.breaks_at is not None
        if answer.breaks_at == -1:
            return
        self.send_response(answer.status)
        for name, value in {"content-length": len(answer.body), **answer.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body[: answer.breaks_at])

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
