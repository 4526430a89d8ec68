"""The billing example's handlers, in memory, with every item delivered twice."""

import multiprocessing
import os
import signal
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest

from examples.billing import worker
from examples.billing.ledger import Ledger
from examples.billing.queues import Batch, Transaction, batches, ended, transactions
from examples.billing.run import admit, unbilled
from examples.billing.transactions import generate
from listener.testing import Harness
from pubsub import JobStatus
from tests.examples.billing_reference import expected_totals, stated_totals

HEADER = "id,customer,service,amount\n"
TWO = [
    Transaction("b", 2, "t1", "Ash", "transfer", Decimal(125)),
    Transaction("b", 3, "t2", "Elm", "exchange", Decimal(40)),
]


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("BILLING_FOLDER", str(tmp_path))
    with Ledger(tmp_path) as opened:
        yield opened


def process(items, batch, size, **options):
    """Gives the status at the job's end, and the dead letters."""
    with Harness(worker.processor, deliver_twice=True, **options) as harness:
        harness.submit_many(transactions, items, then=ended)
        harness.drain()
        [status], letters = harness.outputs(ended), harness.dead_letters(transactions)
    control(status, batch, size)
    return status, letters


def control(status, batch, size):
    with Harness(worker.controller, deliver_twice=True) as harness:
        harness.publish(ended, status, headers={"batch": batch, "size": str(size)})
        harness.drain()


def run_stages(batch):
    """Each stage in turn, given all that the earlier ones published."""
    with Harness(worker.initiator, deliver_twice=True) as harness:
        harness.publish(batches, batch)
        harness.drain()
        assert harness.job(transactions, batch.run).status().total == batch.size
        items = sorted(set(harness.outputs(transactions)))
    return process(items, batch.id, batch.size)


def bill(ledger, rows):
    """Gives the batch's id, and the line and id of each transaction that is left unbilled."""
    source = ledger.folder / "file.csv"
    source.write_text(HEADER + rows, encoding="utf-8")
    _, letters = run_stages(batch := admit(source, ledger))
    return batch.id, [(each.line, each.id) for each, _ in unbilled(batch, letters, ledger)]


def test_totals_are_exact_though_every_item_comes_twice(ledger, tmp_path):
    generate(source := tmp_path / "file.csv", 1500, seed=1)
    status, _ = run_stages(batch := admit(source, ledger))
    assert stated_totals(tmp_path) == expected_totals(source)
    assert (status.total, status.done, ledger.totals(batch.id).charges) == (1500, 1500, 1500)
    assert ledger.is_closed(batch.id)


def test_half_a_cent_rounds_away_from_zero(ledger, tmp_path):
    bill(ledger, "t1,up,card,5.00\nt2,down,card,-5.00\nt3,none,exchange,0.39\n")
    assert stated_totals(tmp_path) == {"up": 15, "down": -15, "none": 0}


def test_a_corrected_file_bills_only_what_was_a_dead_letter(ledger, tmp_path):
    _, lost = bill(ledger, "t1,Ash,card,100\nt2,Elm,crad,100\n")
    assert lost == [(3, "t2")]
    assert stated_totals(tmp_path) == {"Ash": 290}
    second, _ = bill(ledger, "t1,Ash,card,100\nt2,Elm,card,100\n")
    assert ledger.totals(second).charges == 1
    assert stated_totals(tmp_path) == {"Ash": 290, "Elm": 290}


def test_customer_names_stay_text(ledger, tmp_path):
    names = ["../../up", "/abs", "x'); DROP TABLE charges;--", "\x1b[2Jx", "a b", "A-B", "é" * 500]
    batch, _ = bill(ledger, "".join(f"t{n},{name},card,100\n" for n, name in enumerate(names)))
    assert stated_totals(tmp_path) == dict.fromkeys(names, 290)
    files = list(ledger.statements(batch).iterdir())
    assert len(files) == len(names)
    assert not any(b"\x1b" in file.read_bytes() + os.fsencode(file.name) for file in files)


def test_a_redriven_dead_letter_is_billed_once_and_mends_the_statements(
    ledger, tmp_path, monkeypatch
):
    with Harness(worker.processor, deliver_twice=True) as harness:
        with monkeypatch.context() as without_a_rate:
            without_a_rate.delitem(worker.RATES, "exchange")
            status = harness.submit_many(transactions, TWO).wait()
        assert stated_totals(tmp_path) == {}
        ledger.close_batch("b")
        assert (status.done, status.dead, stated_totals(tmp_path)) == (1, 1, {"Ash": 100})
        letters = harness.dead_letters(transactions)
        harness.redrive(transactions)
        harness.drain()
    assert stated_totals(tmp_path) == {"Ash": 100, "Elm": 50}
    assert letters and unbilled(Batch("b", "", 2, "run"), letters, ledger) == []


@pytest.mark.parametrize(("state", "total"), [("cancelled", 2), ("failed", 1)])
def test_a_job_that_ends_short_of_its_file_gets_no_statements(ledger, tmp_path, state, total):
    worker.book(TWO[:1])
    control(JobStatus("run", state, total, done=1, dead=0), "b", 2)
    assert stated_totals(tmp_path) == {} and not ledger.is_closed("b")


def test_a_charge_that_cannot_be_stored_lets_its_batch_close(ledger, tmp_path):
    too_big_to_store = TWO[1]._replace(amount=Decimal(10**20) * 100)
    _, letters = process([TWO[0], too_big_to_store], "b", 2, raise_errors=False)
    assert {letter.item.id for letter in letters} == {"t2"}
    assert stated_totals(tmp_path) == {"Ash": 100}


def close_batch():
    delivery = SimpleNamespace(headers={"batch": "b", "size": "2"})
    worker.write_statements(JobStatus("run", "done", 2, done=2, dead=0), delivery)


def die_at_the_second_statement():
    replace, written = Path.replace, []

    def replace_or_die(draft, target):
        if written:
            os.kill(os.getpid(), signal.SIGKILL)
        written.append(replace(draft, target))

    Path.replace = replace_or_die
    close_batch()


def test_a_kill_amid_the_statements_is_mended_by_the_redelivery(ledger, tmp_path):
    worker.book(TWO)
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=die_at_the_second_statement)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert stated_totals(tmp_path) == {"Ash": 100} and not ledger.is_closed("b")
    close_batch()
    assert stated_totals(tmp_path) == {"Ash": 100, "Elm": 50} and ledger.is_closed("b")
