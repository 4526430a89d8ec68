"""The bus behind a company's proxy and certificate authority."""

import asyncio
import base64
import contextlib
import logging
import shutil
import subprocess

import pytest

from tests.support.standin import StubCredential
from tests.support.standin.rig import Rig
from triggers.errors import ConfigurationError, Unavailable

PASSWORD = "s3cret"


class Proxy:
    """Tunnels to the stand-in, and nowhere else, for clients that know the password."""

    def __init__(self, standin):
        self._standin = standin
        self.tunnels = 0

    async def serve(self, reader, writer):
        with contextlib.closing(writer):
            request = await reader.readuntil(b"\r\n\r\n")
            is_ours = request.startswith(f"CONNECT {self._standin.host} ".encode())
            if not is_ours or base64.b64encode(f"me@work:{PASSWORD}".encode()) not in request:
                writer.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
                return
            self.tunnels += 1
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._standin.port)
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)


@pytest.fixture
async def company_proxy(standin, monkeypatch):
    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    proxy = Proxy(standin)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    proxy.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    monkeypatch.setenv("HTTPS_PROXY", f"http://me%40work:{PASSWORD}@{proxy.host}")
    yield proxy
    server.close()


async def deliver(rig, **options):
    bus = rig.bus(rig.standin.host, credential=StubCredential(), **options)
    receiver = await rig.listen(bus)
    await bus.send("a", b"hello")
    return await receiver.next()


@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_management_and_links_go_through_https_proxy(
    standin, company_proxy, monkeypatch, scheme
):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}me%40work:{PASSWORD}@{company_proxy.host}")
    async with Rig(standin) as rig:
        await rig.address(subscription="mine").provision(["a"])
        assert company_proxy.tunnels == 1
        assert await deliver(rig, subscription="mine", create=False) == b"hello"
        assert company_proxy.tunnels == 3


async def test_no_proxy_keeps_the_bus_direct(standin, company_proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with Rig(standin) as rig:
        before = rig.stats().websockets
        assert await deliver(rig) == b"hello"
        assert (company_proxy.tunnels, rig.stats().websockets) == (0, before)


async def test_a_proxy_s_refusal_is_reported_without_its_password(
    standin, company_proxy, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("HTTPS_PROXY", f"http://stranger:{PASSWORD}@{company_proxy.host}")
    async with Rig(standin) as rig:
        address = rig.address(standin.host, credential=StubCredential())
        bus = rig.bus(standin.host, credential=StubCredential())
        for attempt in (address.provision(None), bus.send("a", b"")):
            with pytest.raises(Unavailable, match="407") as raised:
                await attempt
            assert PASSWORD not in str(raised.value) + caplog.text


async def test_a_malformed_proxy_is_named_without_its_password(standin, company_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{PASSWORD}@127.0.0.1:port")
    async with Rig(standin) as rig:
        with pytest.raises(ConfigurationError, match="HTTPS_PROXY") as raised:
            await rig.bus(standin.host, credential=StubCredential()).send("a", b"")
        assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize("websockets", [False, True])
async def test_an_authority_in_the_system_s_store_is_trusted_and_no_other(
    standin, monkeypatch, tmp_path, websockets
):
    monkeypatch.delenv("SSL_CERT_FILE")
    async with Rig(standin) as rig:
        with pytest.raises(Unavailable, match=r"(?i)certificate"):
            await rig.address().provision(None)
        shutil.copy(standin.env["SSL_CERT_FILE"], tmp_path)
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        assert await deliver(rig, websockets=websockets) == b"hello"
