"""The benchmarks still run, notice lost work, and write only their own part of the page."""

import zlib

import pytest

from benchmarks import peers, report
from benchmarks.__main__ import SECTIONS
from benchmarks.items import Ledger, items
from benchmarks.rig import Azure, Site


@pytest.mark.parametrize("name", [peers.SINGLE, peers.LOOP])
def test_a_contender_is_charged_a_put_and_a_delete_for_each_item(azurite, standin, name):
    entry = peers.ENTRIES[name]._replace(count=10)
    measured = peers.throughput(Azure(azurite, standin), entry)
    assert measured.requests > 2
    assert measured.publish > 0
    assert measured.drain > 0


def test_an_embedded_drain_ends_after_its_last_handler():
    with Site() as site:
        case = site.case(100)
        site.fill("wakeq.publisher", case)
        listener = site.start("wakeq.worker", case, kind="def")
        assert not any(case.ledger.times)
        listener.call("go")
        assert site.finish(case, [listener]) > max(case.ledger.times)


def test_an_item_that_is_never_handled_fails_the_run():
    ledger = Ledger(3)
    for item in items([0, 2]):
        ledger.handler()(item)
    with pytest.raises(RuntimeError, match="item 1 was never handled"):
        ledger.wait(range(3), patience=0)


def test_items_have_their_stated_size_and_do_not_flatter_compression():
    text = "".join(item.model_dump_json() for item in items(range(100_000, 101_000))).encode()
    assert len(text) / 1000 == pytest.approx(200, abs=2)
    assert len(text) / len(zlib.compress(text, 9)) < 3.5


def test_a_section_replaces_only_its_own_table(tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("before\n<!-- a -->\nold\n<!-- /a -->\n<!-- b -->kept<!-- /b -->")
    results = report.Results()
    results.note("Rate", 1999, "{} items/s")
    report.write("a", [results], page)
    text = page.read_text()
    assert "| Rate | 1,999 items/s |" in text
    assert "old" not in text
    assert text.startswith("before\n<!-- a -->")
    assert text.endswith("<!-- /a -->\n<!-- b -->kept<!-- /b -->")


@pytest.mark.parametrize("name", ["machine", *SECTIONS])
def test_the_page_has_a_place_for_each_section(name):
    text = report.PAGE.read_text()
    assert text.index(f"<!-- {name} -->") < text.index(f"<!-- /{name} -->")
