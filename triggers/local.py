"""The bus between one user's processes on one machine: loopback TCP, with no daemon."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from triggers._runtime.tasks import Signal
from triggers.bus import Receiver
from triggers.errors import Unavailable, WakeqError
from triggers.local_frames import frame, take_body
from triggers.local_registry import Registration, Registry

# One rule covers every failure. A sender that cannot hand a message to a subscriber's socket
# removes that subscriber's registration. A dead subscriber is thereby cleared away; a live one
# finds its registration gone, puts it back, and reports a link-up.

CHECK_INTERVAL = 2.0
"""Seconds between a subscriber's looks at its registration. A sender hanging up prompts one too."""

_HOST = "127.0.0.1"
# Half a second for a stuck socket, in slices, so that a stall of our own loop uses up only one.
_TIMEOUT = (0.1,) * 5


@dataclass(frozen=True)
class LocalBusAddress:
    folder: Path
    topic: str

    def connect(self) -> "LocalBus":
        return LocalBus(Registry(Path(self.folder, "bus", self.topic)))


class LocalBus:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._peers: dict[str, _Peer] = {}
        self._turn = asyncio.Lock()
        self._pid = os.getpid()

    async def open(self) -> None:
        await self._broadcast(None, b"")

    async def send(self, subject: str, body: bytes) -> None:
        await self._broadcast(subject, body)
        await asyncio.sleep(0)  # Sockets seldom make a sender wait, so let other tasks run.

    async def subscribe(self, subjects: Collection[str] | None, receiver: Receiver) -> None:
        while True:
            try:
                with _passing_failures():
                    await _Subscriber(self._registry, receiver).listen(subjects)
            except Unavailable as error:
                receiver.on_link_down(str(error))
            await asyncio.sleep(CHECK_INTERVAL)

    async def close(self) -> None:
        self._keep_only(())

    async def _broadcast(self, subject: str | None, body: bytes) -> None:
        """With no subject, only connect."""
        if self._pid != os.getpid():  # Frames from both sides of a fork would get mixed up.
            self._keep_only(())
            self._turn, self._pid = asyncio.Lock(), os.getpid()
        async with self._turn:
            with _passing_failures():
                peers = self._find_peers(subject)
                for peer in peers.values():
                    peer.offer(b"" if subject is None else frame(peer.registration.secret, body))
                await _finish([peer for peer in peers.values() if not peer.served])
                for name, peer in peers.items():
                    if not (peer.served and peer.is_listening()):
                        self._registry.remove(name)
                        self._peers.pop(name, peer).hang_up()

    def _find_peers(self, subject: str | None) -> dict[str, "_Peer"]:
        # Listed for every send: a folder's timestamp is too coarse to show that it is unchanged.
        names = self._registry.names()
        self._keep_only(names)
        for name in names:
            if name not in self._peers and (registration := self._registry.read(name)):
                self._peers[name] = _Peer(registration)
        return {name: peer for name, peer in self._peers.items() if peer.wants(subject)}

    def _keep_only(self, names: Collection[str]) -> None:
        for name in self._peers.keys() - names:
            self._peers.pop(name).hang_up()


@contextlib.contextmanager
def _passing_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"The local bus failed: {error}") from error


class _Peer:
    """A sender's connection to one subscriber. Nothing is left buffered in this process."""

    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        self.served = False
        self._socket: socket.socket | None = None
        self._unsent = b""

    def wants(self, subject: str | None) -> bool:
        subjects = self.registration.subjects
        return subject is None or subjects is None or subject in subjects

    def offer(self, data: bytes) -> None:
        """Write as much as takes no waiting."""
        if not self.served:  # A cancelled send may have left half a frame.
            self.hang_up()
        self._unsent, self.served = data, False
        if self._socket:
            with contextlib.suppress(OSError):
                self._unsent = data[self._socket.send(data) :]
                self.served = not self._unsent

    async def finish(self) -> None:
        """Connect if need be, and write the rest. Raises only if this process has no socket."""
        loop, connected = asyncio.get_running_loop(), self._socket is not None
        link = self._socket = self._socket or socket.socket()
        with contextlib.suppress(OSError):
            if not connected:
                link.setblocking(False)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(link, (_HOST, self.registration.port))
            await loop.sock_sendall(link, self._unsent)
            self.served = True

    def is_listening(self) -> bool:
        """A subscriber neither answers nor hangs up: whoever does has only got its old port."""
        try:
            cast(socket.socket, self._socket).recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def hang_up(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


async def _finish(peers: list[_Peer]) -> None:
    if not peers:
        return
    writes = [asyncio.create_task(peer.finish()) for peer in peers]
    try:
        for patience in _TIMEOUT:
            await asyncio.wait(writes, timeout=patience)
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
        self.receiver, self.secret = receiver, os.urandom(32)
        self.senders: set[asyncio.Transport] = set()
        self.hung_up = Signal()
        self.listening = True

    async def listen(self, subjects: Collection[str] | None) -> None:
        loop, pid = asyncio.get_running_loop(), os.getpid()
        server = await loop.create_server(
            lambda: _Incoming(self), _HOST, 0, backlog=socket.SOMAXCONN, start_serving=False
        )
        try:
            await server.start_serving()
            port = server.sockets[0].getsockname()[1]
            wanted = None if subjects is None else frozenset(subjects)
            await self._stay_registered(
                Registration(port=port, secret=self.secret, subjects=wanted)
            )
        finally:
            if pid == os.getpid():  # A forked child that collects this task must touch nothing.
                self.listening = False
                with contextlib.suppress(OSError):
                    self._registry.remove(self._name)
                server.close()
                for sender in list(self.senders):
                    sender.abort()

    async def _stay_registered(self, registration: Registration) -> None:
        await self._clear_the_dead()
        while True:
            if not self._registry.holds(self._name):
                self._registry.add(self._name, registration)
                self.receiver.on_link_up()
            await self.hung_up.wait(CHECK_INTERVAL)

    async def _clear_the_dead(self) -> None:
        """Senders clear only those that they have a message for."""
        prober = LocalBus(self._registry)
        try:
            with contextlib.suppress(WakeqError):
                await prober.open()
        finally:
            prober._keep_only(())


class _Incoming(asyncio.Protocol):
    """A subscriber's connection from one sender."""

    def __init__(self, subscriber: _Subscriber) -> None:
        self._subscriber = subscriber
        self._stream = bytearray()
        # Windows resets a killed process's connections, which can discard even a first frame.
        self._reset_may_lose = sys.platform == "win32"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._subscriber.senders.add(self._transport)
        if not self._subscriber.listening:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._stream += data
        try:
            while (body := take_body(self._subscriber.secret, self._stream)) is not None:
                self._reset_may_lose = True
                self._subscriber.receiver.on_message(body)
        except ValueError:
            self._transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        subscriber = self._subscriber
        subscriber.senders.discard(self._transport)
        subscriber.hung_up.notify()
        if error and self._reset_may_lose and subscriber.listening:
            subscriber.receiver.on_link_up()
