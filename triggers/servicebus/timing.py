"""How long the Service Bus bus waits for things."""

from dataclasses import dataclass

from triggers._runtime.backoff import Backoff


@dataclass(frozen=True, slots=True)
class Timing:
    """All in seconds. A dead link is noticed within `quiet` + `answer` + one socket timeout."""

    quiet: float = 30
    """After hearing nothing for this long, a subscriber asks for proof of life."""
    answer: float = 20
    """For that proof, for attaching a receiver, and for each management call."""
    send: float = 10
    """For a whole send, including the wait behind others and any connecting."""
    old_link: float = 3
    """For a send on a link that was already open, before a new link is tried."""
    goodbye: float = 2
    """For removing the subscription at exit. Failing that, it deletes itself."""
    sweep_every: float = 3600
    reconnect: Backoff = Backoff(0.1, 10)  # noqa: RUF009
