"""Stores each key's items in order, and sends the turns that tell listeners a key has work.

A key that has work has a `Head` row, and numbered rows that each hold a pack (`rows.py`). The queue
carries only *turns*, which listener/keys.py takes. To publish (`writer.py`):
1. Append rows and update the head, in one commit that is conditional on the head's version.
   Changes to many keys share their reads and commits (`store.py`).
2. Put a turn in the queue, unless the head names one already.
3. Send a trigger, as for any message.

Invariants:
- A head names a turn only once a listener has read that turn from the queue. Until then every
  publisher sends one, so a publisher that dies after step 1 leaves no key waiting for its turn.
- A turn is dropped only if its head is gone or names another, and a head never changes its turn.
- A head is deleted only with its last row, by a write that any append defeats.
"""

from pubsub.keys.rows import messages_written
from pubsub.keys.store import Keys, KeyState
from pubsub.keys.writer import KeyWriter

__all__ = ["KeyState", "KeyWriter", "Keys", "messages_written"]
