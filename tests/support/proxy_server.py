"""The process behind `Proxy`. It takes commands on stdin, and ends when stdin does.

To stay cheap it reads only the heads of requests, and passes responses on as bytes.
"""

import asyncio
import json
import random
import re
import socket
import struct
import sys
import time
from collections import Counter

FAULTS = ("500", "503", "reset-before", "reset-after", "hang")

_BUSY = [503, "ServerBusy", ""]
_ANSWERS = {"500": [500, "InternalError", ""], "503": _BUSY, "limited": _BUSY}
_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_ON_QUEUE = {"PUT": "create", "DELETE": "drop", "GET": "count", "HEAD": "count"}
_ON_MESSAGES = {"POST": "put", "GET": "lease", "DELETE": "clear"}
_ON_MESSAGE = {"PUT": "update", "DELETE": "delete"}
_ON_CONTAINER = {"PUT": "blob-create", "GET": "blob-scan"}
_ON_BLOB = {"PUT": "blob-put", "GET": "blob-get", "DELETE": "blob-delete"}


def classify(service, request_line):
    """A request's operation, and its queue or container."""
    method, target, _ = request_line.split(" ")
    path, _, query = target.partition("?")
    _account, name, *rest = (*path.strip("/").split("/"), "")
    depth = len(rest) - 1
    if depth < 0:
        return "other", name
    if service == "table":
        if method == "GET":
            return "table-get" if "PartitionKey" in name else "table-scan", name
        return "table-create" if name == "Tables" else "table-commit", name
    if service == "blob":
        return (_ON_BLOB if depth else _ON_CONTAINER).get(method, "other"), name
    if "peekonly=true" in query:
        return "peek", name
    return (_ON_QUEUE, _ON_MESSAGES, _ON_MESSAGE)[min(depth, 2)].get(method, "other"), name


def error_response(status, code, detail):
    body = (
        f'<?xml version="1.0" encoding="utf-8"?><Error><Code>{code}</Code>'
        f"<Message>Made up by the proxy.</Message>{detail}</Error>"
    ).encode()
    head = (
        f"HTTP/1.1 {status} {code}\r\nx-ms-error-code: {code}\r\n"
        f"Content-Type: application/xml\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class Rules:
    """Decides each request's fate. Its first methods are the commands."""

    def __init__(self):
        self._counts, self._faults = Counter(), Counter()
        self._latest = {}
        self.heal()

    def counts(self):
        return self._counts

    def latest(self, operation):
        return self._latest.get(operation)

    def faults(self):
        return self._faults

    def fail(self, fault, times, operation):
        self._planned.append({"fault": fault, "left": times, "operation": operation})

    def fail_randomly(self, rate, seed, kinds):
        self._rate, self._random, self._kinds = rate, random.Random(seed), kinds

    def limit(self, per_second):
        self.per_second, self._paid_until = per_second, {}

    def heal(self):
        self._planned, self._rate = [], 0
        self.limit(None)

    def judge(self, operation, queue):
        self._counts[operation] += 1
        self._latest[operation] = time.monotonic()
        if fault := self._choose_fault(operation) or self._admit(operation, queue):
            self._faults[fault if isinstance(fault, str) else fault[1]] += 1
        return fault

    def charge(self, queue, messages):
        start = max(self._paid_until.get(queue, 0), time.monotonic() - 1)
        self._paid_until[queue] = start + messages / self.per_second

    def _choose_fault(self, operation):
        for plan in self._planned:
            if plan["left"] and plan["operation"] in (None, operation):
                plan["left"] -= 1
                return plan["fault"]
        if self._rate and self._random.random() < self._rate:
            return self._random.choice(self._kinds)
        return None

    def _admit(self, operation, queue):
        if self.per_second and operation in ("put", "lease", "update", "delete"):
            if self._paid_until.get(queue, 0) + 1 / self.per_second > time.monotonic():
                return "limited"
            self.charge(queue, operation != "lease")  # A lease pays for what it gets.
        return None


class Client(asyncio.Protocol):
    """One client connection, which has one request at a time, and its own line to Azurite."""

    def __init__(self, rules, service, port, delay):
        self._rules, self._service, self._port, self._delay = rules, service, port, delay
        self._buffer, self._size = bytearray(), None
        self._upstream = self._connecting = None
        self._fault = self._operation = self._queue = None
        self._underway = False

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        if self._upstream and not self._underway:
            self._upstream.close()

    def data_received(self, data):
        self._buffer += data
        if self._size is None:
            if (end := self._buffer.find(b"\r\n\r\n")) < 0:
                return
            length = _LENGTH.search(self._buffer, 0, end)
            self._size = end + 4 + (int(length[1]) if length else 0)
        if len(self._buffer) >= self._size:
            request, self._buffer, self._size = self._buffer, bytearray(), None
            line = request[: request.find(b"\r\n")].decode()
            self._operation, self._queue = classify(self._service, line)
            self._fault = self._rules.judge(self._operation, self._queue)
            self._underway = True  # It takes effect even if its sender dies now.
            asyncio.get_running_loop().call_later(self._delay, self._act, request)

    def response_received(self, data):
        if self._fault == "reset-after":
            self._reset()
            return
        if self._operation == "lease" and self._rules.per_second:
            self._rules.charge(self._queue, data.count(b"<MessageId>"))
        if not self.transport.is_closing():
            self.transport.write(data)

    def upstream_lost(self):
        self._upstream = None
        if not self._underway:
            self.transport.close()

    def _act(self, request):
        fault = self._fault
        if fault in (None, "reset-after"):
            if not self._upstream or self._upstream.is_closing():
                self._connecting = asyncio.create_task(self._connect(request))
                return
            self._upstream.write(request)
        elif fault == "reset-before":
            self._reset()
        elif fault != "hang" and not self.transport.is_closing():
            answer = _ANSWERS[fault] if isinstance(fault, str) else fault
            self.transport.write(error_response(*answer))
        self._underway = False
        if self.transport.is_closing():
            self.connection_lost(None)

    async def _connect(self, request):
        connect = asyncio.get_running_loop().create_connection
        try:
            self._upstream, _ = await connect(lambda: Upstream(self), "127.0.0.1", self._port)
        except OSError:
            self._reset()
        else:
            self._act(request)

    def _reset(self):
        if not self.transport.is_closing():
            no_linger = struct.pack("ii", 1, 0)
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            self.transport.abort()


class Upstream(asyncio.Protocol):
    def __init__(self, client):
        self._client = client

    def data_received(self, data):
        self._client.response_received(data)

    def connection_lost(self, error):
        self._client.upstream_lost()


async def serve(delay, ports):
    loop, rules = asyncio.get_running_loop(), Rules()

    async def listen(service, port):
        return await loop.create_server(
            lambda: Client(rules, service, port, delay), "127.0.0.1", 0, backlog=1024
        )

    servers = [await listen(*pair) for pair in zip(("queue", "blob", "table"), ports, strict=True)]
    print(json.dumps([server.sockets[0].getsockname()[1] for server in servers]), flush=True)
    commands = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    async for line in commands:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(rules, name)(*arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1]), map(int, sys.argv[2:])))
