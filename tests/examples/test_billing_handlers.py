"""The billing example's handlers, in memory, with every item delivered twice."""

import multiprocessing
import os
import signal
from itertools import permutations
from pathlib import Path

import pytest

from examples.billing import worker
from examples.billing.ledger import Ledger
from examples.billing.queues import Batch, Charge, Loss, batches, charges, losses, transactions
from examples.billing.run import admit
from examples.billing.transactions import generate
from listener.testing import Harness
from tests.examples.billing_reference import expected_totals, stated_totals

HEADER = "id,customer,service,amount\n"
TWO_CHARGES = [Charge("b", 2, "t1", "Ash", "card", 100), Charge("b", 3, "t2", "Elm", "card", 50)]


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("BILLING_FOLDER", str(tmp_path))
    with Ledger(tmp_path) as opened:
        yield opened


def run_stages(batch, **options):
    """Each stage in turn, given all that the earlier ones published."""
    stages = [(worker.initiator, batches), (worker.processor, transactions)]
    items, lost = [batch], []
    for (app, source), output in zip(stages, [transactions, charges], strict=True):
        with Harness(app, deliver_twice=True, **options) as harness:
            harness.publish_many(source, items)
            harness.drain()
            items, lost = harness.outputs(output), lost + harness.outputs(losses)
    with Harness(worker.controller, deliver_twice=True, **options) as harness:
        harness.publish_many(charges, items)
        harness.publish_many(losses, lost)
        harness.drain()


def bill(ledger, rows):
    source = ledger.folder / "file.csv"
    source.write_text(HEADER + rows, encoding="utf-8")
    run_stages(batch := admit(source, ledger))
    return batch.id


def test_totals_are_exact_though_every_item_comes_twice(ledger, tmp_path):
    generate(source := tmp_path / "file.csv", 1500, seed=1)
    run_stages(batch := admit(source, ledger))
    assert stated_totals(tmp_path) == expected_totals(source)
    assert ledger.progress(batch.id) == (1500, 1500, 1500, False, None)


def test_half_a_cent_rounds_away_from_zero(ledger, tmp_path):
    bill(ledger, "t1,up,card,5.00\nt2,down,card,-5.00\nt3,none,exchange,0.39\n")
    assert stated_totals(tmp_path) == {"up": 15, "down": -15, "none": 0}


def test_a_corrected_file_bills_only_what_was_a_dead_letter(ledger, tmp_path):
    first = bill(ledger, "t1,Ash,card,100\nt2,Elm,crad,100\n")
    assert [(loss.line, loss.id) for loss in ledger.losses(first)] == [(3, "t2")]
    assert stated_totals(tmp_path) == {"Ash": 290}
    second = bill(ledger, "t1,Ash,card,100\nt2,Elm,card,100\n")
    assert ledger.progress(second).billed == 1
    assert stated_totals(tmp_path) == {"Ash": 290, "Elm": 290}


def test_customer_names_stay_text(ledger, tmp_path):
    names = ["../../up", "/abs", "x'); DROP TABLE charges;--", "\x1b[2Jx", "a b", "A-B", "é" * 500]
    batch = bill(ledger, "".join(f"t{n},{name},card,100\n" for n, name in enumerate(names)))
    assert stated_totals(tmp_path) == dict.fromkeys(names, 290)
    files = list(ledger.statements(batch).iterdir())
    assert len(files) == len(names)
    assert not any(b"\x1b" in file.read_bytes() + os.fsencode(file.name) for file in files)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_line_both_dead_and_charged_counts_once_and_is_billed(ledger, tmp_path, order):
    ledger.open_batch("b", 2)
    news = [*((charges, charge) for charge in TWO_CHARGES), (losses, Loss("b", "no", 3, "t2"))]
    with Harness(worker.controller, deliver_twice=True) as harness:
        for index in order:
            harness.publish(*news[index])
            harness.drain()
            if index != 0 and order.index(index) < order.index(0):
                assert stated_totals(tmp_path) == {}
    assert stated_totals(tmp_path) == {"Ash": 100, "Elm": 50}
    assert ledger.losses("b") == []


def test_the_initiators_dead_letter_fails_its_batch(ledger, tmp_path):
    ledger.open_batch("b", 2)
    run_stages(Batch("b", str(tmp_path / "missing.csv")), raise_errors=False)
    assert "FileNotFoundError" in ledger.progress("b").failure


def test_the_controllers_dead_letter_lets_its_batch_close(ledger, tmp_path):
    ledger.open_batch("b", 2)
    too_big_to_store = TWO_CHARGES[1]._replace(cents=10**30)
    with Harness(worker.controller, deliver_twice=True, raise_errors=False) as harness:
        harness.publish_many(charges, [TWO_CHARGES[0], too_big_to_store])
        harness.drain()
    assert [loss.id for loss in ledger.losses("b")] == ["t2"]
    assert stated_totals(tmp_path) == {"Ash": 100}


def book_and_die_at_the_second_statement():
    replace, written = Path.replace, []

    def replace_or_die(draft, target):
        if written:
            os.kill(os.getpid(), signal.SIGKILL)
        written.append(replace(draft, target))

    Path.replace = replace_or_die
    worker.book(TWO_CHARGES)


def test_a_kill_amid_the_statements_is_mended_by_the_redelivery(ledger, tmp_path):
    ledger.open_batch("b", 2)
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=book_and_die_at_the_second_statement)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert stated_totals(tmp_path) == {"Ash": 100} and ledger.progress("b").stale
    worker.book(TWO_CHARGES)
    assert stated_totals(tmp_path) == {"Ash": 100, "Elm": 50} and not ledger.progress("b").stale
