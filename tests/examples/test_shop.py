"""The example shop, by its one command."""

import json
import re
import urllib.request

import psutil

from examples.shop.orders import orders
from pubsub import Admin
from tests.examples.running import post, started
from tests.support.waiting import wait_until


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}") as response:
        return json.load(response)


def test_committed_orders_reach_three_services_and_one_failing_holds_up_no_other(tmp_path):
    with started("examples.shop", "--port", 0, cwd=tmp_path) as shop:
        port = int(re.search(r"127.0.0.1:(\d+)", shop.wait_for("Uvicorn running")[0])[1])

        def order(email, quantity):
            return post(port, {"email": email, "product": "tea", "quantity": quantity})[0]

        assert order("greedy@example.com", 101) == 409
        assert order("ann@example.com", 2) == order("bob@example.invalid", 3) == 201
        assert sorted(shop.wait_for("warehouse: ", times=2)) == [
            "warehouse: parcel 1 has 2 tea",
            "warehouse: parcel 2 has 3 tea",
        ]
        assert sorted(shop.wait_for("billing: ", times=2)) == [
            "billing: invoice 1 is for 900 cents",
            "billing: invoice 2 is for 1350 cents",
        ]
        assert shop.wait_for("mail: ") == ["mail: order 1 is confirmed to 'ann@example.com'"]
        assert get(port, "/orders/2")["invoiced"] and get(port, "/health") == {"status": "running"}
        with Admin(storage=str(tmp_path / ".wakeq")) as admin:
            [letter] = wait_until(lambda: admin.dead_letters(orders.subscriber("mail")))
        assert letter.id == "2" and "no mailbox" in letter.reason
        services = psutil.Process(shop.process.pid).children()
        assert shop.stop() == 0
        assert services and not psutil.wait_procs(services, 30)[1]
    assert not shop.lines("101 tea") + shop.lines("greedy") + shop.lines("Unclosed")
