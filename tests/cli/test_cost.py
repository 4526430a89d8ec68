import pytest

from tests.cli.command import refusal, wakeq, wakeq_json
from triggers.servicebus import Timing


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


def test_a_trigger_takes_a_credit_to_send_and_one_for_each_subscription_and_receiver():
    def per_trigger(*arguments):
        return wakeq_json("cost", "--listeners", 1000, *arguments)["credits"]["per_trigger"]

    assert per_trigger("--queues", 20) == 1 + 50 + 50
    assert per_trigger("--queues", 20, "--processes", 1000) == 1 + 1000 + 50


def test_only_the_listeners_of_its_queue_are_billed_for_a_trigger():
    load = "--listeners", 1000, "--queues", 20, "--items", 10_000
    prices = "--bus-base", 0, "--bus-included", 0, "--bus-price", 1
    triggers = wakeq_json("cost", *load, *prices)["estimates"][-1]
    link_checks = 50 * 86_400 / Timing().quiet
    assert triggers["bus_cost"] == round(30 * (10_000 * (1 + 50) + link_checks) / 1e6, 2)


def test_only_triggers_pay_for_timers_and_never_while_idle():
    arguments = "--listeners", 2, "--timers", 1000, "--table-price", 1
    polling, _, triggers = wakeq_json("cost", *arguments)["estimates"]
    assert (polling["table_cost"], triggers["table_cost"]) == (0, 30 * 1000 * (2 + 3 * 2) / 10_000)
    assert triggers["idle_requests_per_day"] == 0
