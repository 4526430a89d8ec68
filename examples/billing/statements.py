"""Writes one customer's statement."""

import hashlib
import re
from decimal import Decimal
from pathlib import Path


def money(cents: int) -> str:
    return f"{Decimal(cents).scaleb(-2):,}"


def write_statement(folder: Path, customer: str, services: list[tuple[str, int, int]]) -> None:
    """`services` holds each one's name, count and cents. The file appears whole or not at all."""
    lines = [f"Statement for {customer!r}", ""]  # repr escapes line breaks and terminal controls.
    lines += [f"{name:<10}{count:>10,}{money(cents):>18}" for name, count, cents in services]
    lines += [f"{'Total':<20}{money(sum(cents for _, _, cents in services)):>18}", ""]
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder.with_suffix(".draft")
    draft.write_text("\n".join(lines), encoding="utf-8")
    draft.replace(folder / _file_name(customer))


def _file_name(customer: str) -> str:
    """A name is not a safe path, and two names may have the same safe part."""
    safe = "-".join(re.findall("[a-z0-9]+", customer.lower()))[:40] or "customer"
    return f"{safe}-{hashlib.sha256(customer.encode()).hexdigest()[:16]}.txt"
