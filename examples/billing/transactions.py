"""Reads a CSV file of transactions, and makes one up."""

import csv
import random
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from typing import TextIO

from examples.billing.queues import Transaction

COLUMNS = ("id", "customer", "service", "amount")

# With at most two decimals and no grouping, a comma or a point can mean only one thing.
_AMOUNT = re.compile(r"[-+]?[0-9]{1,9}([.,][0-9]{1,2})?")


class BadFile(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_transactions(path: Path, batch: str) -> Iterator[Transaction]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header_line, delimiter, header = _find_header(file)
        pick = itemgetter(*map(header.index, COLUMNS))
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = header_line + 1
        try:
            for row in rows:
                if "".join(row).strip():
                    if len(row) != len(header):
                        raise BadFile(
                            line,
                            f"{len(row)} fields, but the header has {len(header)}; "
                            f"a field that holds {delimiter!r} needs quotes",
                        )
                    yield _transaction(batch, line, *map(str.strip, pick(row)))
                line = header_line + rows.line_num + 1
        except csv.Error as error:
            raise BadFile(line, f"{error}; check its quotes") from None


def count_transactions(path: Path) -> int:
    """Checks the whole file, so that a bad one is refused before any of it is billed."""
    lines: dict[str, int] = {}
    for each in read_transactions(path, ""):
        if (first := lines.setdefault(each.id, each.line)) != each.line:
            raise BadFile(each.line, f"the id {each.id!r} is on line {first} too")
    if not lines:
        raise BadFile(1, "no transactions follow the header")
    return len(lines)


def generate(path: Path, count: int, seed: int) -> None:
    chance = random.Random(seed)
    services = ("card", "transfer", "exchange")
    with path.open("w", encoding="utf-8") as file:
        print(*COLUMNS, sep=",", file=file)
        for number in range(count):
            customer, service = f"Customer {chance.randrange(500)}", chance.choice(services)
            amount = Decimal(chance.randrange(-5_000, 100_000)).scaleb(-2)  # A few are refunds.
            file.write(f"{seed:x}-{number:07},{customer},{service},{amount}\n")


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """Skips any title above it."""
    for line, text in zip(range(1, 21), file, strict=False):
        for delimiter in ",;\t|":
            row = next(csv.reader([text[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            header = [name.strip().lower() for name in row]
            if all(header.count(column) == 1 for column in COLUMNS):
                return line, delimiter, header
    raise BadFile(1, f"expected UTF-8 CSV with a header that names {', '.join(COLUMNS)}, once each")


def _transaction(
    batch: str, line: int, id: str, customer: str, service: str, amount: str
) -> Transaction:
    text = id + customer + service + amount
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise BadFile(line, "it is not UTF-8; save the file as CSV UTF-8")
    if "\n" in text or "\r" in text:
        raise BadFile(line, "a field runs on into the next line; check its quotes")
    if not (id and customer and service):
        raise BadFile(line, f"the {COLUMNS[(id, customer, service).index('')]} is empty")
    if not _AMOUNT.fullmatch(amount):
        raise BadFile(
            line,
            f"the amount {amount[:40]!r} is not like 1234.50 or -7,25: write at most nine digits "
            "and two decimals, with no currency or thousands separator",
        )
    customer = unicodedata.normalize("NFC", " ".join(customer.split()))  # One customer, one name.
    return Transaction(
        batch, line, id, customer, service.lower(), Decimal(amount.replace(",", "."))
    )
