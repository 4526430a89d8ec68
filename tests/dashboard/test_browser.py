"""Each screen and action, in Chromium. They are in one module so that they share one browser."""

import contextlib
import logging
import os
import re
import threading
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route

from listener import Delivery, Listener
from pubsub import Admin, Publisher, Queue
from pubsub.settings import read_settings
from pubsub.topics import Topic
from tests.dashboard.rig import chromium, hosted, running, served, store_dead_letters
from tests.support.azurite import Azurite
from tests.support.waiting import wait_until
from wakeq.dashboard import Dashboard

MARKUP = "<img src=x onerror=alert(1)></textarea></pre><script>alert(2)</script>{{7*7}}&amp;'"
SECRET = "AccountKey=c2VjcmV0c2VjcmV0"

expect.set_options(timeout=30_000)


class Charge(BaseModel):
    note: str
    cents: int


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def azurite():
    """An account of its own, since a dashboard would follow the topics of every other test."""
    with Azurite() as running:
        yield running


@pytest.fixture
def page(browser):
    """Fails its test at any script error, dialog, breach of the policy or request elsewhere."""
    with contextlib.closing(browser.new_context()) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda said: "Policy" in said.text and problems.append(said.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or problems.append(sent.url))
        yield page
    assert not problems


@pytest.fixture
def embedded(tmp_path, monkeypatch):
    monkeypatch.setenv("WAKEQ_STORAGE", str(tmp_path / "wakeq"))


@pytest.fixture
def charges(queue_name):
    return Queue(queue_name, Charge, id=lambda charge: charge.note)


def app_for(*queues, **options):
    app = Listener(**options)
    for queue in queues:
        app.on(queue)(lambda item: None)
    return app


def fail(queue, count, reason, prefix="id"):
    body = b'{"note":"fine","cents":1}'
    letters = [(f"{prefix}-{number}", reason, body) for number in range(count)]
    store_dead_letters(read_settings(bus="none"), queue, letters)


def press(where, name):
    where.locator(".button", has_text=re.compile(f"^{re.escape(name)}$")).click()


def shows_markup_as_text(page, *selectors):
    for selector in selectors:
        expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert page.locator("main img, main script").count() == 0


def test_queues_are_shown_live_and_can_be_paused_resumed_and_purged(env, page, charges, caplog):
    caplog.set_level(logging.INFO, "wakeq.dashboard")
    topic = Topic(f"{charges.name}-news", str)
    keyed = Queue(f"{charges.name}-keyed", str, key=lambda item: item)
    app = app_for(charges, keyed, topic.subscriber("ours"))
    with served(app) as server, Publisher() as publisher, Admin() as admin:
        admin.add_subscriber(topic.subscriber("theirs"), wait=False)
        page.goto(server.url)
        row = page.locator(f"#queue-{charges.name}")
        expect(row).to_contain_text("Idle")
        expect(page.locator(f"#topic-{topic.name}")).to_contain_text("2 subscribers")
        expect(page.locator("header .link")).to_have_text("Live")

        page.keyboard.press("/")
        page.keyboard.type(charges.name)
        publisher.publish(charges, Charge(note=MARKUP, cents=5))
        publisher.publish(charges, Charge(note=f"{MARKUP}!", cents=6), delay=timedelta(hours=3))
        expect(row.locator(".figure")).to_have_text(["1", "1", "0"])
        expect(page.locator("#triggers")).not_to_have_text("0 triggers")
        expect(page.locator("#filter")).to_be_focused()
        page.keyboard.press("Enter")
        shows_markup_as_text(page, "#waiting td.id", "#waiting td.item", "#timers td.item")
        expect(page.locator("#timers")).to_contain_text("in 3 hours")

        press(page, "Pause")
        expect(page.locator("#heading .badge")).to_have_text("Paused")
        assert admin.is_paused(charges)
        press(page, "Resume")
        expect(page.locator("#operations")).to_have_text("Resumed.")
        assert not admin.is_paused(charges)

        press(page, "Purge…")
        expect(page.locator("#back")).to_be_focused()
        page.wait_for_load_state()
        page.keyboard.press("Escape")
        expect(page.locator("#tabs")).to_be_visible()
        assert admin.depth(charges).items == 2
        press(page, "Purge…")
        press(page, "Purge the queue")
        expect(page.locator("#waiting")).to_contain_text("Nothing is waiting")
        expect(page.locator("#timers")).to_contain_text("No timers")
        assert admin.depth(charges).items == 0

        publisher.publish_many(keyed, ["quiet", MARKUP, MARKUP])
        page.goto(f"{server.url}queues/{keyed.name}")
        expect(page.locator("#keys td.figure")).to_have_text(["2", "1"])
        shows_markup_as_text(page, "#keys td")
    for action in "Pause", "Resume", "Purge":
        assert f"Queue {charges.name!r}: {action}: done for 127.0.0.1" in caplog.text


def test_a_failure_appears_explains_itself_and_is_mended_by_an_edit(env, page, charges):
    app, handled = Listener(max_idle=0.1), []

    @app.on(charges, max_attempts=1)
    def bill(charge):
        if not charge.cents:
            raise ValueError(f"{charge.note} {SECRET}")
        handled.append(charge)

    @app.cron(f"{charges.name}-yearly", "0 0 1 1 *")
    def yearly(due): ...

    with running(app.serve, app.stop), served(app) as server, Publisher() as publisher:
        page.goto(f"{server.url}dead")
        expect(page.locator("main")).to_contain_text("No dead letters")
        publisher.publish(charges, Charge(note=MARKUP, cents=0))
        page.get_by_role("link", name=charges.name).click()
        shows_markup_as_text(page, "article h2", ".traceback", "details p")
        page.click("article h2 a")
        shows_markup_as_text(page, "article h2", "#letters td.id", "#letters td.item")
        page.click("#letters a")
        shows_markup_as_text(page, "#letter dd", "#item", "#traceback", "#history")
        expect(page.locator("#traceback")).to_contain_text("in bill")
        expect(page.locator("#letter")).to_contain_text(f"process {os.getpid()}")
        assert "AccountKey=***" in page.content() and SECRET not in page.content()

        press(page, "Edit…")
        text = page.input_value("textarea")
        assert Charge.model_validate_json(text) == Charge(note=MARKUP, cents=0)
        page.fill("textarea", invalid := text.replace(": 0", ': "many"'))
        press(page, "Save and redrive")
        expect(page.locator("#problem")).to_contain_text("cents: Input should be a valid integer")
        assert page.input_value("textarea") == invalid and not handled
        page.fill("textarea", text.replace(": 0", ": 7"))
        press(page, "Save and redrive")
        expect(page.locator("main")).to_contain_text("No dead letters")
        assert wait_until(lambda: handled) == [Charge(note=MARKUP, cents=7)]

        page.goto(f"{server.url}queues/{charges.name}-yearly")
        expect(page.locator("#schedule")).to_contain_text("0 0 1 1 * UTC")
        expect(page.locator("#schedule")).to_contain_text("-01-01 00:00:00 UTC")


def test_dead_letters_are_redriven_and_deleted_singly_by_group_and_all(env, page, charges):
    for count, reason in (55, "Timeout"), (4, MARKUP), (3, "Timeout, twice"), (2, "Other"):
        fail(charges, count, reason, prefix=reason)

    def group(reason):
        return page.locator("article", has=page.get_by_role("link", name=reason, exact=True))

    def outcome_is(sentence, ready, dead):
        expect(page.locator("#operations")).to_have_text(sentence)
        depth = admin.depth(charges)
        assert (depth.items, depth.dead_letters) == (ready, dead)

    with served(app_for(charges)) as server, Admin() as admin:
        page.goto(f"{server.url}queues/{charges.name}/dead")
        expect(page.locator("#toolbar")).to_contain_text("32 of 64 listed")
        press(page, "List all")
        expect(page.locator("article .count")).to_have_text(["55", "4", "3", "2"])
        outcome_is("Listed 64 dead letters.", 0, 64)

        press(group(MARKUP), "Delete 4…")
        shows_markup_as_text(page, "form pre")
        press(page, "Delete for good")
        outcome_is("Deleted 4 dead letters.", 0, 60)

        group("Timeout").locator("h2 a").click()
        press(page, "Next")
        expect(page.locator("#letters tbody tr")).to_have_count(5)
        page.locator("#letters a").first.click()
        press(page, "Redrive")
        outcome_is("Redrove 1 dead letter.", 1, 59)
        group("Other").locator("h2 a").click()
        page.locator("#letters a").first.click()
        press(page, "Delete…")
        press(page, "Delete for good")
        outcome_is("Deleted 1 dead letter.", 1, 58)

        press(group("Timeout"), "Redrive 54")
        outcome_is("Redrove 54 dead letters.", 55, 4)
        expect(page.locator("article h2")).to_have_text(["Timeout, twice", "Other"])
        press(page, "Redrive all")
        outcome_is("Redrove 4 dead letters.", 59, 0)

        fail(charges, 2, "Again")
        page.reload()
        press(page, "Delete all…")
        press(page, "Delete for good")
        outcome_is("Deleted 2 dead letters.", 59, 0)


def test_a_job_is_looked_up_watched_and_cancelled(env, page, queue_name):
    reports, app, go_on = Queue(queue_name, int), Listener(max_idle=0.1), threading.Event()

    @app.on(reports)
    def report(item, delivery: Delivery):
        go_on.wait(30)
        delivery.report_progress(0.4, MARKUP)
        wait_until(lambda: delivery.stopping)

    with running(app.serve, app.stop), served(app) as server, Publisher() as publisher:
        job = publisher.submit(reports, 1, id=MARKUP)
        page.goto(f"{server.url}jobs")
        page.select_option("select", reports.name)
        page.get_by_label("Job id").fill("unknown")
        page.keyboard.press("Enter")
        expect(page.locator("#job")).to_contain_text("no job with that id")
        page.get_by_label("Job id").fill(MARKUP)
        page.keyboard.press("Enter")
        shows_markup_as_text(page, "#job h2")
        go_on.set()
        expect(page.locator("#report")).to_have_text(f"40% {MARKUP}")
        press(page, "Cancel…")
        shows_markup_as_text(page, "h1")
        press(page, "Cancel the job")
        expect(page.locator("#job .badge")).to_have_text("Cancelled")
        assert job.status().state == "cancelled"


def test_open_pages_on_idle_queues_make_no_request_and_lease_nothing(
    page, proxy, standin, tmp_path, charges, monkeypatch
):
    monkeypatch.setattr("wakeq.dashboard.app._LONGEST_HOLD", 0.2)
    monkeypatch.setattr("listener.rules.wake.MAX_COVER", 0.5)  # It would be a wait of 10 s.
    azure = {"storage": proxy.connection_string, "bus": standin.connection_string}
    places = [{"storage": tmp_path}, azure | {"topic": charges.name}]
    with contextlib.ExitStack() as stack:
        states, tabs = [], []
        for place in places:
            with Publisher(**place) as publisher:
                publisher.publish(charges, Charge(note="later", cents=1), delay=timedelta(days=1))
            letters = [(str(number), "Failed", b"1") for number in range(40)]
            store_dead_letters(read_settings(**place), charges, letters)
            server = stack.enter_context(served(app_for(charges, **place)))
            for path in "", f"queues/{charges.name}/dead":
                tabs.append(page.context.new_page())
                tabs[-1].goto(server.url + path)
            states.append(server.dashboard._state)

        def at_rest():
            monitors = [each for state in states for each in state.monitor.queues.values()]
            return all(each.at_rest for each in monitors) and not any(s.loading for s in states)

        def let_every_page_refresh():
            for tab in tabs:
                tab.wait_for_event("response")

        def requests():
            return proxy.requests(), [state.admin.requests for state in states]

        wait_until(at_rest)
        let_every_page_refresh()
        wait_until(at_rest)
        before = requests()
        let_every_page_refresh()
        assert requests() == before
        expect(tabs[-1].locator("#toolbar")).to_contain_text("32 of 40 listed")
    assert proxy.counts()["lease"] == 0


def test_a_page_shows_loading_then_a_failure_then_that_the_dashboard_has_gone(page, proxy, charges):
    proxy.fail("hang", times=1000)
    with served(app_for(charges, storage=proxy.connection_string, bus="none")) as server:
        page.goto(f"{server.url}queues/{charges.name}")
        expect(page.locator("#waiting").get_by_role("img", name="Loading")).to_be_visible()
    expect(page.locator("#offline")).to_be_visible()

    proxy.heal()
    proxy.refuse(403, "AuthenticationFailed", times=1000)
    with served(app_for(charges, storage=proxy.connection_string, bus="none")) as server:
        page.goto(f"{server.url}queues/{charges.name}")
        expect(page.locator("#waiting")).to_contain_text("This could not be read")
        expect(page.locator("#problems")).to_contain_text("Reload to try again")
        key = re.search("AccountKey=([^;]+)", proxy.connection_string)[1]
        assert key not in page.content()
        proxy.heal()
        page.reload()
        expect(page.locator("#waiting")).to_contain_text("Nothing is waiting")
        expect(page.locator("#problems")).to_be_empty()
        page.goto(f"{server.url}queues/unknown")
        expect(page.locator("main")).to_contain_text("This app has no such queue")


def test_a_mounted_dashboard_fits_a_phone_and_obeys_allow_and_no_other_origin(
    embedded, page, charges
):
    fail(charges, 1, "x" * 300, prefix="y" * 100)
    dashboard = Dashboard(app_for(charges), allow=lambda request: request.cookies.get("may"))
    site = Starlette(routes=[Mount("/ops", routes=[Mount("/my queues", dashboard)])])

    async def other_page(request):
        return HTMLResponse(f'<form method="post" action="{home}/pause"><button>Go</button></form>')

    other = Starlette(routes=[Route("/", other_page)])
    page.set_viewport_size({"width": 360, "height": 640})
    with hosted(site, dashboard) as origin, hosted(other) as other_origin, Admin() as admin:
        home = f"{origin}/ops/my%20queues/queues/{charges.name}"
        assert page.goto(home).status == 403

        page.context.add_cookies([{"name": "may", "value": "read", "url": origin}])
        page.goto(f"{origin}/ops/my%20queues")
        for link in "tbody th a", "#dead a", "article h2 a", "#letters a", "#tabs a:last-child":
            page.click(link)
            page.wait_for_load_state()
            expect(page.locator("header")).to_contain_text("Read only")
            assert page.locator("form[method=post], .danger").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.context.add_cookies([{"name": "may", "value": "write", "url": origin}])
        page.goto(other_origin)
        page.click("button")
        expect(page.locator("body")).to_contain_text("must come from one of the dashboard's own")
        assert not admin.is_paused(charges)
        page.goto(home)
        press(page, "Pause")
        expect(page.locator("#operations")).to_contain_text("Paused")
        assert page.url == home and admin.is_paused(charges)


def test_a_link_to_the_open_page_does_not_wait_for_its_next_change(
    embedded, page, charges, monkeypatch
):
    monkeypatch.setattr("wakeq.dashboard.app._LONGEST_HOLD", 600)
    with served(app_for(charges)) as server:
        with page.expect_request(lambda sent: len(sent.headers.get("wakeq-version", "")) == 64):
            page.goto(f"{server.url}jobs")
        # Chromium gives up on a request that blocks another after 20 s.
        assert page.goto(f"{server.url}jobs", timeout=18_000).status == 200


def test_a_browser_without_the_token_sees_nothing(embedded, page, charges):
    with served(app_for(charges)) as server:
        assert page.goto(server.url).status == 200
        assert page.goto(server.url.rsplit("/", 2)[0]).status == 403
        assert charges.name not in page.content()
