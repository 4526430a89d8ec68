"""Chooses the proxy and the trusted certificates, from the same places as for storage."""

import contextlib
import functools
import os
import ssl
import urllib.request
from urllib.parse import SplitResult, urlsplit

import certifi

from triggers.errors import ConfigurationError


def https_proxy(host: str) -> SplitResult | None:
    """The proxy that HTTPS_PROXY names, unless NO_PROXY names `host`."""
    proxy = urllib.request.getproxies().get("https")
    if not proxy or urllib.request.proxy_bypass(host):
        return None
    with contextlib.suppress(ValueError):
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    # The value is not quoted, as it may hold a password.
    raise ConfigurationError(
        "HTTPS_PROXY is not like http://host:port or http://user:password@host:port. Correct it, "
        f"or add {host} to NO_PROXY."
    )


def tls_context() -> ssl.SSLContext:
    """Trusts the system's certificates, or those that SSL_CERT_FILE and SSL_CERT_DIR name."""
    return _cached_tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _cached_tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    """The SDK would parse every certificate again for each connection, on the event loop.

    OpenSSL reads both variables itself. They are arguments so that a change gets a new context.
    """
    context = ssl.create_default_context()
    if not file:
        context.load_verify_locations(certifi.where())  # Some systems come with no certificates.
    return context
