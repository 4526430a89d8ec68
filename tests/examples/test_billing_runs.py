"""The billing example as processes: its command, and a small copy of the full-size check."""

from types import SimpleNamespace

import pytest

from examples.billing import run as running
from examples.billing import worker
from examples.billing.crew import StageFailed
from examples.billing.ledger import Ledger
from examples.billing.queues import Batch, batches
from examples.billing.transactions import generate
from listener.testing import Harness
from pubsub import Publisher
from tests.examples import billing_check
from tests.examples.billing_reference import expected_totals, stated_totals
from tests.examples.running import run


def test_the_command_bills_its_own_file_once_however_often_it_runs(tmp_path):
    out = tmp_path / ".wakeq/billing"
    first = run("examples.billing", "--generate", 5000, cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    assert "5,000 billed now, 0 before, 0 dead" in first.stdout
    second = run("examples.billing", out / "generated.csv", "--deadline", 0, cwd=tmp_path)
    assert "0 billed now, 5,000 before, 0 dead" in second.stdout and "MISSED" in second.stdout
    assert stated_totals(out) == expected_totals(out / "generated.csv")


def test_a_dead_letter_is_shown_as_text_and_the_rest_is_billed(tmp_path):
    rows = "id,customer,service,amount\nt1,Ash,card,100\nt\x1b[2J,Elm,\x1b[2J,100\n"
    (tmp_path / "file.csv").write_text(rows)
    result = run("examples.billing", "file.csv", "--processors", 1, "--out", "out", cwd=tmp_path)
    assert result.returncode == 1
    assert r"line 3, id 't\x1b[2J': Reject: there is no rate" in result.stdout
    assert "\x1b[2" not in result.stdout + result.stderr
    assert stated_totals(tmp_path / "out") == {"Ash": 290}


def test_a_bad_file_bills_nothing(tmp_path):
    (tmp_path / "file.csv").write_text("id,customer,service,amount\na,b,card,1\nc,d,card,1.234\n")
    result = run("examples.billing", "file.csv", "--out", "out", cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.startswith("Nothing was billed. file.csv, line 3: the amount '1.234'")
    assert stated_totals(tmp_path / "out") == {}


def test_an_open_batch_with_no_work_left_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_STALLED_AFTER", 0)
    sleeping_crew = SimpleNamespace(asleep=True, revive=lambda: None)
    with (
        Ledger(tmp_path) as ledger,
        Publisher(storage=str(tmp_path / "queues")) as publisher,
        pytest.raises(StageFailed, match="the batch is open"),
    ):
        list(running.run_batch(Batch("b", "", 1, "run"), publisher, ledger, sleeping_crew))


def test_the_initiators_dead_letter_fails_its_batch(tmp_path):
    batch = Batch("b", str(tmp_path / "missing.csv"), 2, "run")
    with Ledger(tmp_path) as ledger, Harness(worker.initiator, raise_errors=False) as harness:
        crew = SimpleNamespace(asleep=False, revive=harness.drain)
        with pytest.raises(StageFailed, match=r"became a dead letter: .*missing\.csv"):
            list(running.run_batch(batch, harness, ledger, crew))
        assert len(harness.dead_letters(batches)) == 1


@pytest.mark.timeout(240)
def test_totals_survive_kills_and_then_every_stage_is_silent(tmp_path, proxy, standin):
    generate(source := tmp_path / "file.csv", 30_000, seed=1)
    settings = billing_check.azure_settings(proxy, standin)
    result = billing_check.bill(source, tmp_path / "out", settings, proxy=proxy, kills=2, quiet=2)
    assert result.killed[:2] == ["processor", "controller"]
    assert result.totals_match
    assert result.requests > 0 and result.idle_requests == 0
