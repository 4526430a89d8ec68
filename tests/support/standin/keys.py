"""The stand-in's key, token and certificate."""

import base64
import datetime
import hmac
import ipaddress
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote_plus, unquote

KEY = "c3RhbmQtaW4ta2V5LW5vdC1hLXNlY3JldA=="
TOKEN = "stand-in-token"
CERTIFICATE = Path(__file__).resolve().parents[3] / ".tools" / "standin.pem"


class StubCredential:
    """A blocking token credential that asks nobody."""

    def __init__(self, token=TOKEN):
        self.token = token

    def get_token(self, *scopes, **options):
        from azure.core.credentials import AccessToken

        return AccessToken(self.token, int(time.time()) + 3600)


def is_genuine(token):
    """Whether this is the stub's token, or a signature made with the key."""
    if not token.startswith("SharedAccessSignature "):
        return token.removeprefix("Bearer ") == TOKEN
    fields = dict(field.split("=", 1) for field in token.split(" ", 1)[1].split("&"))
    signed = f"{quote_plus(unquote(fields['sr']))}\n{fields['se']}"
    signature = base64.b64encode(hmac.digest(KEY.encode(), signed.encode(), "sha256"))
    return unquote(fields["sig"]) == signature.decode()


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
