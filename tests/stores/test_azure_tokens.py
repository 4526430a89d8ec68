"""The Azure stores with token credentials, against a small HTTPS server that answers as told."""

import ssl
import time
from types import SimpleNamespace

import aiohttp.connector
import pytest
from aiohttp import web
from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError

from pubsub.stores.azure import AzureStorage
from tests.support.standin.keys import ensure_certificate
from triggers.errors import ConfigurationError, Unavailable

BLOB = f"jobs/{'0' * 32}"


class Blocking:
    def __init__(self, lifetime=3600):
        self.lifetime, self.asked, self.error = lifetime, [], None

    def get_token(self, *scopes, **options):
        if self.error:
            raise self.error
        self.asked += scopes
        return AccessToken("the-token", int(time.time()) + self.lifetime)


class Async(Blocking):
    async def get_token(self, *scopes, **options):
        return super().get_token(*scopes, **options)


@pytest.fixture
async def service(monkeypatch):
    certificate = ensure_certificate()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    # aiohttp reads SSL_CERT_FILE once, when it is imported.
    trusting = ssl.create_default_context(cafile=certificate)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
    opened = []

    async def answer(request):
        service.seen.append(request.headers["Authorization"])
        if service.challenges:
            return web.Response(status=401, headers={"WWW-Authenticate": service.challenges.pop()})
        return web.Response(status=service.status, headers=service.headers, body=service.body)

    def connect(credential):
        url = f"https://127.0.0.1:{runner.addresses[0][1]}/shop"
        storage = AzureStorage.parse(
            f"QueueEndpoint={url};BlobEndpoint={url};TableEndpoint={url}", credential
        )
        opened.extend(stores := storage.connect())
        service.records = storage.connect_records()
        opened.append(service.records)
        return stores

    counted = {"x-ms-request-id": "1", "x-ms-approximate-messages-count": "7"}
    service = SimpleNamespace(seen=[], status=200, headers=counted, connect=connect)
    service.challenges, service.body = [], b""
    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    yield service
    for store in opened:
        await store.close()
    await runner.cleanup()


@pytest.mark.parametrize("kind", [Blocking, Async])
async def test_one_token_serves_every_queue(service, kind):
    store, _ = service.connect(credential := kind())
    assert [await store.count(queue) for queue in ("one", "two")] == [7, 7]
    assert service.seen == ["Bearer the-token"] * 2
    assert credential.asked == ["https://storage.azure.com/.default"]


async def test_a_challenge_is_answered_with_a_token_for_the_resource_that_it_names(service):
    service.challenges = [
        "Bearer authorization_uri=https://login.invalid/tenant/oauth2/authorize "
        "resource_id=https://storage.invalid"
    ]
    store, _ = service.connect(credential := Async())
    assert await store.count("jobs") == 7
    assert credential.asked[1:] == ["https://storage.invalid/.default"]


async def test_a_missing_role_is_named(service):
    service.status, service.headers = 403, {"x-ms-error-code": "AuthorizationPermissionMismatch"}
    store, blobs = service.connect(Blocking())
    with pytest.raises(ConfigurationError, match="Storage Queue Data Contributor"):
        await store.count("jobs")
    with pytest.raises(ConfigurationError, match="Storage Blob Data Contributor"):
        await blobs.put(BLOB, b"data")
    with pytest.raises(ConfigurationError, match=r"Table Data Contributor.*WAKEQ_RECORDS=none"):
        await service.records.get("p", "k")


async def test_a_credential_that_never_worked_is_a_mistake_and_one_that_did_an_outage(service):
    store, _ = service.connect(credential := Async(lifetime=0))
    credential.error = refusal = ClientAuthenticationError("no identity")
    with pytest.raises(ConfigurationError, match=r"no identity.*credential="):
        await store.count("jobs")
    credential.error = None
    await store.count("jobs")
    credential.error = refusal
    with pytest.raises(Unavailable, match="no token"):
        await store.count("jobs")


async def test_an_answer_without_a_count_is_not_zero(service):
    service.headers = {"x-ms-request-id": "1"}
    with pytest.raises(Unavailable, match="no count"):
        await service.connect(Async())[0].count("jobs")


@pytest.mark.parametrize(
    "body", [b"", b"<QueueMessagesList><Que", b"<html><body/></html>", b"<QueueMessagesList/>"]
)
async def test_an_answer_that_names_no_message_does_not_confirm_a_put(service, body):
    service.body = body
    with pytest.raises(Unavailable, match="did not come from Queue Storage"):
        await service.connect(Async())[0].put("jobs", "text")


async def test_a_web_page_in_place_of_an_answer_is_unavailable(service):
    service.headers = {"Content-Type": "text/html"}
    with pytest.raises(Unavailable, match="did not come from Queue Storage"):
        await service.connect(Async())[0].lease("jobs", 1, 60)


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({}, b"<?xml version='1.0' encoding='none'?><a/>"),
        ({"Content-Encoding": "gzip"}, b"bad"),
    ],
)
async def test_an_answer_that_cannot_be_decoded_is_unavailable(service, headers, body):
    service.headers, service.body = {"x-ms-request-id": "1", **headers}, body
    with pytest.raises(Unavailable):
        await service.connect(Async())[0].lease("jobs", 1, 60)


async def test_an_answer_without_a_receipt_does_not_confirm_a_renewal(service):
    service.headers = {"x-ms-request-id": "1"}
    with pytest.raises(Unavailable, match="did not come from Queue Storage"):
        await service.connect(Async())[0].update("jobs", "id", "receipt", 60)
