"""A relay in front of the tests' S3 server, which records requests and fails on demand."""

import re
import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1.1\r\n(.*?)\r\n\r\n", re.DOTALL)


@dataclass(frozen=True)
class Request:
    line: str  # such as `GET /bucket/key`
    range: range | None


class Relay(socketserver.ThreadingTCPServer):
    """`rule(line)` may return "cut", to drop the connection, or "hold", to never answer."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream, self.port = upstream, self.server_address[1]
        self.requests, self.rule = [], lambda line: None
        self.holds = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def fail_for(self, seconds, once_asked=""):
        """From the first request that matches. Returns the list of those that were cut."""
        cut, until = [], []

        def rule(line):
            if not until and re.search(once_asked, line):
                until.append(time.monotonic() + seconds)
            return until and time.monotonic() < until[0] and (cut.append(line) or "cut")

        self.rule = rule
        return cut

    def ranges_read(self, pattern):
        return [(r.line, r.range) for r in self.requests if r.range and re.search(pattern, r.line)]


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.upstream)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**20):
                if source is client and (found := _REQUEST.match(data)):
                    line = unquote(f"{found[1].decode()} {found[2].decode()}")
                    if verdict := relay.rule(line):
                        if verdict == "hold":
                            relay.holds.set()
                            while client.recv(2**20):
                                pass
                        return
                    span = re.search(rb"(?i)range: bytes=(\d+)-(\d+)", found[3])
                    relay.requests.append(Request(line, span and range(int(span[1]), int(span[2]) + 1)))
                (server if source is client else client).sendall(data)
