"""The `RecordStore` on azure-data-tables, which is imported only once a record is used."""

import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError

from pubsub.errors import Conflict, TableNotFound
from pubsub.stores import rules
from pubsub.stores.azure.account import Account
from pubsub.stores.azure.clock import ServiceClock
from pubsub.stores.azure.errors import AlreadyExists, RowMismatch, error_for
from pubsub.stores.azure.transport import Transport, import_sdk, request_options, sdk_credential
from pubsub.stores.base import ABSENT, WITHOUT_RECORDS, Row, Write
from triggers.errors import ConfigurationError, Unavailable

if TYPE_CHECKING:
    from azure.data.tables.aio import TableClient

R = TypeVar("R")

TABLE = "wakeq"
API_VERSION = "2019-02-02"
TIMEOUT = 10
BULK_TIMEOUT = 30
"""For a page of a scan or a transaction, which can carry megabytes."""
_PROPERTY_BYTES = 64 * 1024
_PAGE_ROWS = 1000
_TIME_IN_VERSION = re.compile(r"datetime'(\d{4}-\d\d-\d\dT[\d:.]+Z)'")


class AzureRecords:
    """A row's data is split over binary properties d0, d1 and so on; its ETag is its version."""

    def __init__(self, storage: Account, create: bool) -> None:
        self._storage, self._may_create = storage, create
        self._client: TableClient | None = None
        self._clock = ServiceClock()

    async def create(self) -> None:
        with contextlib.suppress(AlreadyExists):
            await self._attempt(lambda table: table.create_table(**request_options(TIMEOUT)))

    async def get(self, partition: str, key: str) -> Row | None:
        rules.check_keys(partition, key)
        try:
            entity = await self._run(
                lambda table: table.get_entity(partition, key, **request_options(TIMEOUT))
            )
        except RowMismatch:
            return None
        return _row(entity)

    async def scan(
        self,
        partition: str,
        *,
        start: str = "",
        end: str | None = None,
        limit: int | None = None,
        with_data: bool = True,
    ) -> list[Row]:
        rules.check_scan(partition, start, end, limit)
        query = "PartitionKey eq @partition"
        query += " and RowKey ge @start" if start else ""
        query += "" if end is None else " and RowKey lt @end"

        async def scan(table: "TableClient") -> list[Row]:
            rows: list[Row] = []
            async for entity in table.query_entities(
                query,
                parameters={"partition": partition, "start": start, "end": end},
                select=None if with_data else ["RowKey", "Timestamp"],
                results_per_page=min(limit or _PAGE_ROWS, _PAGE_ROWS),
                **request_options(BULK_TIMEOUT),
            ):
                rows.append(_row(entity))
                if len(rows) == limit:
                    break
            return rows

        return await self._run(scan)

    async def commit(self, partition: str, writes: Sequence[Write]) -> list[str]:
        rules.check_commit(partition, writes := tuple(writes))
        needed = list(writes)
        versions: dict[str, str] = {}
        while needed:
            try:
                versions = await self._send(partition, needed)
                break
            except RowMismatch as mismatch:
                failed = needed.pop(mismatch.index)
                if failed.expect is not None:
                    raise Conflict(failed.key) from None
            # Azure fails a transaction that deletes a missing row, so send it again without those.
            needed = await self._without_missing_deletes(partition, needed)
        return [versions.get(write.key, "") for write in writes]

    def now(self) -> float | None:
        return self._clock.now()

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    async def _send(self, partition: str, writes: list[Write]) -> dict[str, str]:
        """Gives the new version of each row that was stored."""
        sent = time.monotonic()
        answers = await self._run(lambda table: _write(table, partition, writes))
        versions = {
            write.key: answer["etag"]
            for write, answer in zip(writes, answers, strict=True)
            if write.data is not None
        }
        # A version holds the time of its write, far more exactly than the answer's date does.
        if found := _TIME_IN_VERSION.search(unquote(next(iter(versions.values()), ""))):
            written = datetime.fromisoformat(found[1]).timestamp()
            self._clock.learn(written - 0.01, 0.02, sent, time.monotonic())
        return versions

    async def _without_missing_deletes(self, partition: str, writes: list[Write]) -> list[Write]:
        """One scan finds them, where transactions would find one each."""
        keys = {write.key for write in writes if write.data is None and write.expect is None}
        if len(keys) < 2:
            return writes
        rows = await self.scan(partition, start=min(keys), limit=_PAGE_ROWS, with_data=False)
        scanned = {key for key in keys if len(rows) < _PAGE_ROWS or key <= rows[-1].key}
        missing = scanned - {row.key for row in rows}
        return [write for write in writes if write.key not in missing]

    async def _run(self, call: Callable[["TableClient"], Awaitable[R]]) -> R:
        try:
            return await self._attempt(call)
        except TableNotFound:
            if not self._may_create:
                raise
        await self.create()
        return await self._attempt(call)

    async def _attempt(self, call: Callable[["TableClient"], Awaitable[R]]) -> R:
        if self._client is None:
            sdk = await import_sdk("azure.data.tables.aio")
            self._client = self._client or self._connect(sdk)
        try:
            return await call(self._client)
        except HttpResponseError as error:
            failure = error_for(error.response, self._storage, "Table", TABLE)
            if isinstance(failure, RowMismatch):
                failure.index = getattr(error, "index", 0)
        # Raised outside `except`, so that the SDK's error is not chained: it may hold a SAS.
        raise failure

    def _connect(self, sdk: Any) -> "TableClient":
        endpoint = self._storage.table_endpoint
        if endpoint is None:
            raise ConfigurationError(
                "Records need Table Storage, whose address cannot be derived from the queue "
                "endpoint. Set WAKEQ_STORAGE to a connection string with a TableEndpoint. "
                + WITHOUT_RECORDS
            )
        client: TableClient = sdk.TableClient(
            endpoint,
            TABLE,
            credential=sdk_credential(self._storage),
            api_version=API_VERSION,
            transport=_TableTransport(endpoint, self._clock),
            retry_total=0,
            permit_redirects=False,
            # The SDK's own logger would log every request at INFO.
            logger=logging.Logger("wakeq.records", logging.WARNING),
        )
        return client


class _TableTransport(Transport):
    """Reads each answer whole, within the time limit, and tells the clock its date."""

    def __init__(self, endpoint: str, clock: ServiceClock) -> None:
        super().__init__(endpoint)
        self._clock = clock

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        sent = time.monotonic()
        answer = await super().send(request, **options)
        if "x-ms-request-id" in answer.headers:
            date = parsedate_to_datetime(answer.headers["Date"])
            self._clock.learn(date.timestamp(), 1, sent, time.monotonic())
        elif answer.status_code < 300:
            raise Unavailable(
                "The answer for a record did not come from Table Storage. Check the endpoint in "
                "WAKEQ_STORAGE, and any proxy on the way."
            )
        return answer


async def _write(table: "TableClient", partition: str, writes: list[Write]) -> Sequence[Any]:
    operations = [_operation(partition, write) for write in writes]
    if len(operations) > 1:
        return await table.submit_transaction(operations, **request_options(BULK_TIMEOUT))
    verb, entity, options = operations[0]
    options |= request_options(TIMEOUT)
    if verb != "delete":
        return [await getattr(table, f"{verb}_entity")(entity, **options)]
    answers: list[Any] = []
    await table.delete_entity(entity, raw_response_hook=answers.append, **options)
    if answers[-1].http_response.status_code == 404:  # The SDK hides this.
        raise HttpResponseError(response=answers[-1].http_response)
    return [None]


def _operation(partition: str, write: Write) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The SDK's verb, entity and options for a write."""
    entity: dict[str, Any] = {"PartitionKey": partition, "RowKey": write.key}
    condition = {"etag": write.expect, "match_condition": MatchConditions.IfNotModified}
    if write.data is None:
        return "delete", entity, {} if write.expect is None else condition
    for number, offset in enumerate(range(0, len(write.data), _PROPERTY_BYTES)):
        entity[f"d{number}"] = write.data[offset : offset + _PROPERTY_BYTES]
    if write.expect == ABSENT:
        return "create", entity, {"response_preference": "return-no-content"}
    if write.expect is None:
        return "upsert", entity, {"mode": "replace"}
    return "update", entity, {"mode": "replace", **condition}


def _row(entity: Any) -> Row:
    pieces: list[bytes] = []
    while piece := entity.get(f"d{len(pieces)}"):
        pieces.append(piece)
    return Row(entity["RowKey"], b"".join(pieces), entity.metadata["etag"])
