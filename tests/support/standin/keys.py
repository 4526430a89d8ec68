"""The stand-in's key, tokens and certificate."""

import base64
import datetime
import hmac
import ipaddress
import math
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote_plus, unquote, urlsplit

KEY = "c3RhbmQtaW4ta2V5LW5vdC1hLXNlY3JldA=="
TOKEN = "stand-in-token"
RIGHTS = {
    "test": {"Manage", "Send", "Listen"},
    "entity": {"Manage", "Send", "Listen"},
    "send": {"Send"},
    "listen": {"Listen"},
}
"""The policies, which share one key. "entity" belongs to a topic, and not to the namespace."""
CERTIFICATE = Path(__file__).resolve().parents[3] / ".tools" / "standin.pem"


class StubCredential:
    """A blocking token credential that asks nobody."""

    def __init__(self, token=TOKEN):
        self.token = token

    def get_token(self, *scopes, **options):
        from azure.core.credentials import AccessToken

        return AccessToken(self.token, int(time.time()) + 3600)


class BadToken(Exception):
    """Says why the service answers 401."""


@dataclass(frozen=True)
class Grant:
    """What a token allows, on one entity and those under it."""

    path: tuple
    rights: set
    expiry: float

    def allows(self, right, path):
        return right in self.rights and _is_under(path, self.path) and time.time() < self.expiry


def signature(audience, policy="test", life=3600):
    """A shared access signature, such as an administrator would hand out."""
    expiry = int(time.time() + life)
    signed = quote_plus(_sign(audience, expiry))
    return f"SharedAccessSignature sr={quote_plus(audience)}&sig={signed}&se={expiry}&skn={policy}"


def check_token(token, url):
    """What the token grants on the entity at `url`. Expiry is by the clients' clock."""
    path = entity_path(url)
    if not token.startswith("SharedAccessSignature "):
        if token.removeprefix("Bearer ") != TOKEN:
            raise BadToken("InvalidSignature: The token has an invalid signature.")
        return Grant(path, RIGHTS["test"], math.inf)
    fields = dict(field.split("=", 1) for field in token.split(" ", 1)[1].split("&"))
    audience, policy = unquote(fields["sr"]), fields["skn"]
    known = policy in RIGHTS and (policy != "entity" or entity_path(audience))
    if not known or unquote(fields["sig"]) != _sign(audience, fields["se"]):
        raise BadToken("InvalidSignature: The token has an invalid signature.")
    if int(fields["se"]) <= time.time():
        raise BadToken("ExpiredToken: The token is expired.")
    if urlsplit(audience).hostname != "127.0.0.1" or not _is_under(path, entity_path(audience)):
        raise BadToken("InvalidAudience: The token is for another entity.")
    return Grant(path, RIGHTS[policy], int(fields["se"]))


def entity_path(url):
    """(), (topic,) or (topic, subscription)."""
    path = urlsplit(url).path.lower().removesuffix("/$management").strip("/")
    return tuple(path.split("/")[:3:2]) if path else ()


def _is_under(path, parent):
    return path[: len(parent)] == parent


def _sign(audience, expiry):
    signed = f"{quote_plus(audience)}\n{expiry}".encode()
    return base64.b64encode(hmac.digest(KEY.encode(), signed, "sha256")).decode()


def ensure_certificate():
    """One file holds the certificate and its key. Of several processes, the first to link wins."""
    if not CERTIFICATE.exists():
        CERTIFICATE.parent.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=CERTIFICATE.parent) as draft:
            draft.write(_self_signed())
            draft.flush()
            with suppress(FileExistsError):
                os.link(draft.name, CERTIFICATE)
    return CERTIFICATE


def _self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=wakeq stand-in")
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.datetime(2020, 1, 1))
        .not_valid_after(datetime.datetime(2120, 1, 1))
        .add_extension(x509.SubjectAlternativeName([loopback]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return certificate.public_bytes(pem) + key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
