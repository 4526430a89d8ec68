"""The stand-in's process: one port for every protocol, and commands on standard input."""

import asyncio
import json
import os
import pickle
import select
import socket
import ssl
import sys
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from tests.support.standin.amqp import Broker, Peer
from tests.support.standin.keys import CERTIFICATE
from tests.support.standin.management import Management
from tests.support.standin.namespace import Namespace

TLS_HANDSHAKE = b"\x16"


class ClientConnection(asyncio.Protocol):
    """Serves AMQP, or hands the connection to the HTTP server."""

    def __init__(self, broker, http):
        self._broker, self._http, self._peer = broker, http, None

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        if self._peer is None and not data.startswith(b"A"):
            protocol = self._http()
            self._transport.set_protocol(protocol)
            protocol.connection_made(self._transport)
            protocol.data_received(data)
            return
        self._peer = self._peer or Peer(self._broker, self._write, self._transport.abort)
        self._peer.feed(data)

    def _write(self, data):
        if not self._transport.is_closing():
            self._transport.write(data)

    def connection_lost(self, error):
        if self._peer:
            self._peer.lost()


class Server:
    def __init__(self, saved, parent):
        self._saved, self._parent = saved, parent
        self.namespace = pickle.loads(saved.read_bytes()) if saved.exists() else Namespace()
        self.broker = Broker(self.namespace)
        self._management = Management(self.broker)
        self._frozen = False
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(CERTIFICATE)

    async def run(self, port):
        self._loop = asyncio.get_running_loop()
        self._http = web.Server(self._handle_http, access_log=None)
        door = socket.create_server(("127.0.0.1", port), backlog=1024, reuse_port=True)
        door.setblocking(False)
        self._loop.add_reader(door, self._accept, door)
        self._loop.add_reader(sys.stdin, self._obey)
        print("null", flush=True)
        while os.getppid() == self._parent:
            await asyncio.sleep(1)
            self.broker.detach_expired()
            self.namespace.expire(self.broker.attached())
        os._exit(0)

    def _accept(self, door):
        client, _ = door.accept()
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop.add_reader(client, self._greet, client)

    def _greet(self, client):
        async def serve():
            with suppress(OSError):
                tls = self._tls if client.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE else None
                await self._loop.connect_accepted_socket(
                    lambda: ClientConnection(self.broker, self._http), client, ssl=tls
                )

        self._loop.remove_reader(client)
        self._loop.create_task(serve())

    async def _handle_http(self, request):
        if not request.path.startswith("/$servicebus/websocket"):
            return await self._management.handle(request)
        websocket = web.WebSocketResponse(protocols=["AMQPWSB10"])
        await websocket.prepare(request)
        self.namespace.counts["websockets"] += 1
        outgoing = asyncio.Queue()
        peer = Peer(self.broker, outgoing.put_nowait, request.transport.abort)

        async def forward():
            with suppress(ConnectionError):
                while True:
                    await websocket.send_bytes(await outgoing.get())

        forwarding = asyncio.create_task(forward())
        try:
            async for frame in websocket:
                if frame.type == web.WSMsgType.BINARY:
                    peer.feed(frame.data)
        finally:
            forwarding.cancel()
            peer.lost()
        return websocket

    def _obey(self):
        """While frozen this never returns to the event loop, so no socket is served."""
        while True:
            if select.select([sys.stdin], [], [], 1)[0]:
                if not (line := sys.stdin.readline()):
                    os._exit(0)
                command, *arguments = json.loads(line)
                print(json.dumps(self._attempt(command, arguments)), flush=True)
            if not self._frozen or os.getppid() != self._parent:
                return

    def _attempt(self, command, arguments):
        try:
            return getattr(self, command)(*arguments)
        except Exception:  # The parent is waiting for an answer, and must not wait for ever.
            traceback.print_exc()
            os._exit(1)

    def die(self):
        self._saved.write_bytes(pickle.dumps(self.namespace))
        os._exit(0)

    def freeze(self, on):
        self._frozen = on

    def switch(self, fault, on):
        setattr(self.namespace, fault, on)

    def throttle(self, kind, count):
        self.namespace.busy[kind] = count

    def fail_token_checks(self, statuses):
        self.namespace.token_failures = deque(statuses)

    def drop_links(self, how):
        self.broker.drop_links(how)

    def skip_time(self, seconds):
        self.namespace.skipped += seconds
        self.namespace.expire(self.broker.attached())

    def delete_subscription(self, name, quietly):
        for subscriptions in self.namespace.topics.values():
            for doomed in [name.lower()] if name else list(subscriptions):
                subscriptions.pop(doomed, None)
        if not quietly:
            self.broker.detach_deleted()

    def delete_topic(self, name):
        for doomed in [name] if name else list(self.namespace.topics):
            del self.namespace.topics[doomed]
        self.broker.detach_deleted()

    def stats(self, topic):
        self.namespace.expire(self.broker.attached())
        topics = self.namespace.topics
        chosen = {
            name: subscription
            for each in topics
            if topic in (None, each)
            for name, subscription in topics[each].items()
        }
        return {
            **self.namespace.counts,
            "connections": len(self.broker.peers),
            "topics": sorted(topics),
            "subscriptions": {name: len(each.messages) for name, each in chosen.items()},
            "filters": {name: each.subjects() for name, each in chosen.items()},
            "rules": {name: len(each.rules) for name, each in chosen.items()},
        }


if __name__ == "__main__":
    asyncio.run(Server(Path(sys.argv[2]), int(sys.argv[3])).run(int(sys.argv[1])))
