"""The example site runs with one command."""

import json
from urllib.request import ProxyHandler, build_opener

from tests.examples.running import started
from tests.support.waiting import wait_until


def test_the_site_ships_an_order(tmp_path, monkeypatch):
    monkeypatch.delenv("WAKEQ_STORAGE")

    def fetch(url, data=None):
        with build_opener(ProxyHandler({})).open(url, data) as response:
            return json.load(response)

    with started("examples.django_site", "--port", 0, cwd=tmp_path) as site:
        url = site.wait_for("Try: curl")[0].split()[-1]
        follow = fetch(url, b"product=coffee")["follow"]
        wait_until(lambda: fetch(follow) == {"status": "SUCCESSFUL", "value": "shipped coffee"})
        assert site.stop() == 0
        assert not site.lines("Traceback")
