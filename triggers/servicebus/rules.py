"""Makes the one rule that takes a set of subjects, and reads the subjects back from a rule.

Every rule on a topic costs a credit for every message sent to it, whether or not it matches.
"""

import hashlib
import re
from collections.abc import Collection
from typing import Any

from azure.servicebus.management import CorrelationRuleFilter, SqlRuleFilter, TrueRuleFilter

MATCH_ALL = "$Default"
_MAX_SQL_LENGTH = 1024
_SQL_TEXT = re.compile(r"'((?:[^']|'')*)'")


def rules_for(subjects: Collection[str] | None) -> dict[str, Any]:
    """At most one filter, by its rule's name.

    If the subjects do not fit in one filter, it takes everything and the subscriber drops the
    rest. An unwanted delivery costs one credit, as a second rule would.
    """
    if subjects is None or not all(subject.isprintable() for subject in subjects):
        return {MATCH_ALL: TrueRuleFilter()}
    if len(subjects) <= 1:
        return {_name(subject): CorrelationRuleFilter(label=subject) for subject in subjects}
    texts = ("'" + subject.replace("'", "''") + "'" for subject in sorted(subjects))
    sql = f"sys.Label IN ({','.join(texts)})"
    if len(sql.encode()) > _MAX_SQL_LENGTH:
        return rules_for(None)
    return {_name(sql): SqlRuleFilter(sql)}


def replace_rules(
    present: list[Any], subjects: Collection[str] | None, *, exactly: bool
) -> tuple[dict[str, Any], set[str]]:
    """The rule that a subscription should have, and the names of those that it replaces.

    Unless `exactly`, wakeq's earlier rules are merged into the new one, and the user's are kept.
    """
    replaced = {rule.name for rule in present if exactly or _subjects_of(rule)}
    match_all = [rule for rule in present if isinstance(rule.filter, TrueRuleFilter)]
    if match_all and not exactly:
        return {}, set()
    if subjects is not None and not exactly:
        subjects = set(subjects).union(*map(_subjects_of, present))
    wanted = rules_for(subjects)
    # A deployment template may have given the default rule a narrower filter.
    if MATCH_ALL in wanted and any(r.name == MATCH_ALL and r not in match_all for r in present):
        wanted = {"all": TrueRuleFilter()}
    return wanted, replaced


def _subjects_of(rule: Any) -> set[str]:
    """The subjects of a rule that wakeq made for them. Any other rule gives none."""
    if isinstance(rule.filter, CorrelationRuleFilter):
        subjects = {rule.filter.label or ""}
    else:
        texts = _SQL_TEXT.findall(rule.filter.sql_expression or "")
        subjects = {text.replace("''", "'") for text in texts}
    return subjects if rule.name in rules_for(subjects) else set()


def _name(text: str) -> str:
    """A hash, as the text may be too long for a name, or hold a slash."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]
