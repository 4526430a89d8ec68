"""The local bus's frames, which only holders of a subscriber's secret can write or read."""

import hashlib
import hmac
import os

from triggers.bus import MAX_EVENT_BYTES

# A frame is: size of the body (4 bytes), tag, nonce, masked body. A handshake would do the same
# job, but a sender would then have to wait for a subscriber that may be frozen.
_SIZE, _TAG, _NONCE = 4, 16, 16


def frame(secret: bytes, body: bytes) -> bytes:
    nonce = os.urandom(_NONCE)
    sealed = nonce + _mask(secret, nonce, body)
    return len(body).to_bytes(_SIZE) + _tag(secret, sealed) + sealed


def take_body(secret: bytes, stream: bytearray) -> bytes | None:
    """Remove the first frame from `stream`, if it is whole. `ValueError` if it is not ours."""
    size = int.from_bytes(stream[:_SIZE])
    if size > MAX_EVENT_BYTES:
        raise ValueError("the frame is too long")
    end = _SIZE + _TAG + _NONCE + size
    if len(stream) < end:
        return None
    tag, sealed = stream[_SIZE : _SIZE + _TAG], bytes(stream[_SIZE + _TAG : end])
    if not hmac.compare_digest(tag, _tag(secret, sealed)):
        raise ValueError("the frame was not made with this secret")
    del stream[:end]
    return _mask(secret, sealed[:_NONCE], sealed[_NONCE:])


def _tag(secret: bytes, sealed: bytes) -> bytes:
    return hashlib.blake2b(sealed, key=secret, digest_size=_TAG).digest()


def _mask(secret: bytes, nonce: bytes, data: bytes) -> bytes:
    keystream = hashlib.shake_256(secret + nonce).digest(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(keystream)).to_bytes(len(data))
