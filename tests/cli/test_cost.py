import pytest

from tests.cli.command import refusal, wakeq, wakeq_json


@pytest.mark.parametrize(("threads", "dollars"), [(1, 2.38), (200, 475.20)])
def test_idle_polling_is_priced_by_the_thread(threads, dollars):
    arguments = "--listeners", 1, "--threads", threads, "--storage-price", 0.01, "--items", 0
    polling, _, triggers = wakeq_json("cost", *arguments)["estimates"]
    assert (polling["idle_requests_per_day"], polling["idle_cost"]) == (79_200 * threads, dollars)
    assert (triggers["idle_cost"], triggers["total"]) == (0, 9.81)


def test_it_says_which_way_is_cheaper():
    assert "Polling is cheaper than triggers" in wakeq("cost", "--listeners", 1).stdout
    paid = wakeq("cost", "--listeners", 1, "--bus-base", 0).stdout
    assert "Triggers are cheaper than polling" in paid


def test_a_figure_that_is_no_number_is_refused():
    assert "--interval" in refusal("cost", "--interval", "nan", code=2)
