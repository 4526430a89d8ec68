"""The bus between one user's processes on one machine: loopback TCP, with no daemon."""

import asyncio
import contextlib
import functools
import os
import socket
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from triggers._runtime.forks import PerProcess
from triggers._runtime.tasks import Signal
from triggers.bus import MAX_EVENT_BYTES, Receiver
from triggers.errors import Unavailable, WakeqError
from triggers.local_registry import KEY_BYTES, Registration, Registry

# Each subscriber listens on a port, and registers that port and a key in a private folder. Senders
# read the folder and write straight to the ports.
#
# One rule covers every failure. A sender that cannot hand a message to a subscriber's socket
# removes that subscriber's registration. A dead subscriber is thereby cleared away; a live one
# finds its registration gone, puts it back, and reports a link-up.

CHECK_INTERVAL = 2.0
"""Seconds between a subscriber's checks of its registration. A disconnection prompts one too."""

_HOST = "127.0.0.1"
# A stuck socket gets half a second. That is split into several waits, so that a stall of the
# sender's own event loop uses up only one of them.
_WRITE_TIMEOUTS = (0.1,) * 5
_SIZE_BYTES, _NONCE_BYTES, _TAG_BYTES = 4, 12, 16


@dataclass(frozen=True)
class LocalBusAddress:
    folder: Path
    topic: str

    def connect(self) -> "LocalBus":
        return LocalBus(Registry(Path(self.folder, "bus", self.topic)))


class LocalBus:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # If both sides of a fork wrote to the same sockets, their frames would get mixed up.
        self._sender = PerProcess(functools.partial(_Sender, registry))

    async def open(self) -> None:
        await self._sender.get().connect_to_all()

    async def send(self, subject: str, body: bytes) -> None:
        await self._sender.get().broadcast(subject, body)
        await asyncio.sleep(0)  # Sockets seldom make a sender wait, so let other tasks run.

    async def is_costly(self) -> bool:
        return False

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        while True:
            try:
                with _os_errors_as_unavailable():
                    await _Subscriber(self._registry, receiver).listen(subjects)
            except Unavailable as error:
                receiver.on_link_down(str(error))
            await asyncio.sleep(CHECK_INTERVAL)

    async def close(self) -> None:
        self._sender.get().close()


class FrameCodec:
    """Writes and reads frames: a body's size, a nonce, and the body encrypted with AES-GCM.

    Any user of the machine can connect to a subscriber's port, or get that port once it is free.
    TLS would protect it too, but its handshake would make a sender wait for a frozen subscriber.
    """

    def __init__(self, key: bytes) -> None:
        # This import is here so that programs with another bus do not wait for it at start-up.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher = AESGCM(key)

    def encode(self, body: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return len(body).to_bytes(_SIZE_BYTES) + nonce + self._cipher.encrypt(nonce, body, None)

    def take_body(self, stream: bytearray) -> bytes | None:
        """Remove the first frame from `stream`, if it is whole. `ValueError` if it is not valid."""
        size = int.from_bytes(stream[:_SIZE_BYTES])
        if size > MAX_EVENT_BYTES:
            raise ValueError("the frame is too long")
        start = _SIZE_BYTES + _NONCE_BYTES
        end = start + size + _TAG_BYTES
        if len(stream) < end:
            return None
        from cryptography.exceptions import InvalidTag

        nonce, encrypted = bytes(stream[_SIZE_BYTES:start]), bytes(stream[start:end])
        del stream[:end]
        try:
            return self._cipher.decrypt(nonce, encrypted, None)
        except InvalidTag:
            raise ValueError("the frame was not made with this key") from None


class _Sender:
    """One process's connections to the subscribers."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._peers: dict[str, _Peer] = {}
        self._lock = asyncio.Lock()

    async def connect_to_all(self) -> None:
        await self.broadcast(None, b"")

    async def broadcast(self, subject: str | None, body: bytes) -> None:
        """With no subject, connect to every subscriber and send nothing."""
        async with self._lock:
            with _os_errors_as_unavailable():
                peers = self._find_peers(subject)
                for peer in peers.values():
                    peer.start_write(b"" if subject is None else peer.codec.encode(body))
                await _finish_writes([peer for peer in peers.values() if not peer.written])
                for name, peer in peers.items():
                    if not (peer.written and peer.is_listening()):
                        self._registry.remove(name)
                        self._peers.pop(name, peer).disconnect()

    def close(self) -> None:
        self._keep_only(())

    def _find_peers(self, subject: str | None) -> dict[str, "_Peer"]:
        # The folder is listed for every send, as its timestamp is too coarse to show a change.
        names = self._registry.names()
        self._keep_only(names)
        for name in names:
            if name not in self._peers and (registration := self._registry.read(name)):
                self._peers[name] = _Peer(registration)
        return {name: peer for name, peer in self._peers.items() if peer.wants(subject)}

    def _keep_only(self, names: Collection[str]) -> None:
        for name in self._peers.keys() - names:
            self._peers.pop(name).disconnect()


@contextlib.contextmanager
def _os_errors_as_unavailable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"The local bus failed: {error}") from error


class _Peer:
    """A sender's connection to one subscriber. Nothing is left buffered in this process."""

    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.codec = FrameCodec(registration.key)
        self.written = False
        self._socket: socket.socket | None = None
        self._unsent = b""

    def wants(self, subject: str | None) -> bool:
        subjects = self.registration.subjects
        return subject is None or subjects is None or subject in subjects

    def start_write(self, data: bytes) -> None:
        """Write as much as the socket takes without waiting."""
        if not self.written:  # A cancelled send may have left half a frame.
            self.disconnect()
        self._unsent, self.written = data, False
        if self._socket:
            with contextlib.suppress(OSError):
                self._unsent = data[self._socket.send(data) :]
                self.written = not self._unsent

    async def finish_write(self) -> None:
        """Connect if need be, and write the rest. Raises only if no socket can be made."""
        loop, connected = asyncio.get_running_loop(), self._socket is not None
        connection = self._socket = self._socket or socket.socket()
        with contextlib.suppress(OSError):
            if not connected:
                connection.setblocking(False)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(connection, (_HOST, self.registration.port))
            await loop.sock_sendall(connection, self._unsent)
            self.written = True

    def is_listening(self) -> bool:
        """A subscriber never writes or closes, so either means that it has left this port."""
        try:
            cast(socket.socket, self._socket).recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


async def _finish_writes(peers: list[_Peer]) -> None:
    if not peers:
        return
    writes = [asyncio.create_task(peer.finish_write()) for peer in peers]
    try:
        for timeout in _WRITE_TIMEOUTS:
            await asyncio.wait(writes, timeout=timeout)
    finally:
        for write in writes:
            write.cancel()
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


class _Subscriber:
    """One port, and the registration that points to it."""

    def __init__(self, registry: Registry, receiver: Receiver) -> None:
        self._registry, self._name = registry, os.urandom(8).hex()
        self._key = os.urandom(KEY_BYTES)
        self.receiver, self.codec = receiver, FrameCodec(self._key)
        self.senders: set[asyncio.Transport] = set()
        self.disconnected = Signal()
        self.listening = True

    async def listen(self, subjects: Collection[str] | None) -> None:
        owning_loop = PerProcess(asyncio.get_running_loop)
        loop = owning_loop.get()
        server = await loop.create_server(
            lambda: _IncomingConnection(self),
            _HOST,
            0,
            backlog=socket.SOMAXCONN,
            start_serving=False,
        )
        try:
            await server.start_serving()
            port = server.sockets[0].getsockname()[1]
            wanted = None if subjects is None else frozenset(subjects)
            await self._stay_registered(Registration(port=port, key=self._key, subjects=wanted))
        finally:
            # A forked child gets here when it collects this task. The port is still its parent's.
            if owning_loop.get_if_made():
                self.listening = False
                with contextlib.suppress(OSError):
                    self._registry.remove(self._name)
                server.close()
                for sender in list(self.senders):
                    sender.abort()

    async def _stay_registered(self, registration: Registration) -> None:
        await self._remove_dead_subscribers()
        while True:
            if not self._registry.contains(self._name):
                self._registry.add(self._name, registration)
                self.receiver.on_link_up()
            await self.disconnected.wait(CHECK_INTERVAL)

    async def _remove_dead_subscribers(self) -> None:
        """Try every subscriber. A sender notices only the dead ones that it has a message for."""
        with contextlib.closing(_Sender(self._registry)) as sender, contextlib.suppress(WakeqError):
            await sender.connect_to_all()


class _IncomingConnection(asyncio.Protocol):
    """A subscriber's connection from one sender."""

    def __init__(self, subscriber: _Subscriber) -> None:
        self._subscriber = subscriber
        self._stream = bytearray()
        # A reset discards unread frames, so it counts as a gap once the sender has proved that it
        # has the key. Windows resets a killed process's connections, so there any reset counts.
        self._reset_may_lose = sys.platform == "win32"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._subscriber.senders.add(self._transport)
        if not self._subscriber.listening:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._stream += data
        try:
            while (body := self._subscriber.codec.take_body(self._stream)) is not None:
                self._reset_may_lose = True
                self._subscriber.receiver.on_message(body)
        except ValueError:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        subscriber = self._subscriber
        subscriber.senders.discard(self._transport)
        subscriber.disconnected.notify()
        if error and self._reset_may_lose and subscriber.listening:
            subscriber.receiver.on_link_up()
