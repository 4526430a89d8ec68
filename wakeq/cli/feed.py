"""Reads a file's items on a thread, and offers them in bursts that end when the input pauses."""

import io
import queue
import threading
from collections.abc import Callable, Iterator

from wakeq.cli.json_items import JsonItems

_CHUNK = 256 * 1024
_PAUSE = 0.1


class Feed:
    """A pause ends the `publish_many`, so that a failure is reported without more input."""

    def __init__(
        self, file: io.FileIO, *, lines: bool | None, skip: int, advance: Callable[[int], None]
    ) -> None:
        self._file, self._lines, self._to_skip, self._advance = file, lines, skip, advance
        self._batches: queue.Queue[list[bytes] | Exception | None] = queue.Queue(2)
        self._batch: list[bytes] = []
        self.bytes_read = 0
        self.ended = self.interrupted = False
        self.failure: Exception | None = None
        threading.Thread(target=self._cut, name="wakeq-reader", daemon=True).start()

    def bursts(self) -> Iterator[Iterator[bytes]]:
        while not (self.ended or self.interrupted):
            if self._fetch():
                yield self._burst()

    def _burst(self) -> Iterator[bytes]:
        while True:
            for item in self._batch:
                if self.interrupted:
                    return
                yield item
            self._advance(len(self._batch))
            if not self._fetch():
                return

    def _fetch(self) -> bool:
        try:
            batch = self._batches.get(timeout=_PAUSE)
        except queue.Empty:
            return False
        if not isinstance(batch, list):
            self.ended, self.failure = True, batch
            return False
        self._batch = batch[self._to_skip :]
        self._to_skip = max(0, self._to_skip - len(batch))
        return True

    def _cut(self) -> None:
        named_as_lines = str(self._file.name).lower().endswith((".jsonl", ".ndjson"))
        try:
            items = JsonItems(self._read, self._batches.put)
            items.cut(lines=self._lines, named_as_lines=named_as_lines)
        except Exception as error:
            self._batches.put(error)
        else:
            self._batches.put(None)

    def _read(self) -> bytes:
        data = self._file.read(_CHUNK)
        self.bytes_read += len(data)
        return data
