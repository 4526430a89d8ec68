"""What each customer owes, worked out in whole numbers with none of the example's code."""

import ast
import csv
from collections import Counter

_PER_TEN_THOUSAND = {"card": 290, "transfer": 80, "exchange": 125}


def expected_totals(path):
    """For a plain CSV whose amounts all have two decimals."""
    totals = Counter()
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            cents = int(row["amount"].replace(".", ""))
            fee = (abs(cents) * _PER_TEN_THOUSAND[row["service"]] + 5_000) // 10_000
            totals[row["customer"]] += fee if cents > 0 else -fee
    return dict(totals)


def stated_totals(folder):
    """The cents on every statement under the output folder, summed by customer."""
    totals = Counter()
    for path in folder.glob("statements/*/*"):
        first, *_, last = path.read_text(encoding="utf-8").splitlines()
        customer = ast.literal_eval(first.removeprefix("Statement for "))
        totals[customer] += int(last.removeprefix("Total").replace(",", "").replace(".", ""))
    return dict(totals)
