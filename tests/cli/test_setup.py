"""doctor and provision."""

import os
import socket

from pubsub import Admin, Publisher, Queue
from tests.cli.command import Running, refusal, wakeq, wakeq_json
from tests.support.azurite import connection_string
from tests.support.waiting import wait_until


def outcomes(report):
    return {each["check"]: each["outcome"] for each in report["checks"]}


def test_doctor_makes_a_round_trip_and_cleans_up(env):
    report = wakeq_json("doctor")
    assert report["ok"] and outcomes(report)["round trip"] == outcomes(report)["records"] == "ok"
    scratch = report["checks"][-1]["detail"].split()[-1]
    with Admin() as admin:
        assert admin.shards(Queue(scratch)) == 0


def test_doctor_names_the_missing_setting():
    assert "Set WAKEQ_STORAGE" in wakeq("doctor", code=1).stdout


def test_doctor_names_the_fix_for_a_refusal_and_goes_on_to_the_bus(proxy, tmp_path):
    proxy.refuse(403, "AuthenticationFailed")
    report = wakeq_json("doctor", "--storage", proxy.connection_string, "--bus", tmp_path, code=1)
    found = outcomes(report)
    assert (found["queues"], found["send"], found["round trip"]) == ("failed", "ok", "skipped")
    assert "Check AccountName and AccountKey" in str(report)


def test_doctor_names_both_fixes_for_a_table_that_refuses_and_the_second_one_works(proxy):
    proxy.refuse(403, "AuthorizationPermissionMismatch", times=100, operation="table-commit")
    arguments = "doctor", "--storage", proxy.connection_string, "--bus", "none"
    [failed] = [c for c in wakeq_json(*arguments, code=1)["checks"] if c["outcome"] == "failed"]
    assert failed["check"] == "records"
    assert "AccountKey" in failed["detail"] and "WAKEQ_RECORDS=none" in failed["detail"]
    assert wakeq_json(*arguments, "--records", "none")["ok"]


def test_provision_makes_the_table_unless_records_are_off(proxy, write_worker):
    write_worker()
    arguments = "provision", "worker:app", "--storage", proxy.connection_string, "--bus", "none"
    without = wakeq_json(*arguments, "--records", "none")
    assert not without["entities"]["tables"] and "Table" not in str(without["roles"])
    assert not proxy.counts().get("table-create")
    assert wakeq_json(*arguments)["entities"]["tables"] == ["wakeq"]
    assert proxy.counts()["table-create"] == 1


def test_doctor_names_storage_that_does_not_answer():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        storage = connection_string(*[closed.getsockname()[1]] * 3)
        printed = wakeq("doctor", "--storage", storage, "--bus", "none", code=1).stdout
    assert "Check the address in WAKEQ_STORAGE" in printed and "AccountKey" not in printed


def test_after_provision_everything_works_with_create_off(env, write_worker, queue_name):
    output = f"{queue_name}-out"
    write_worker(
        listener="create=False, subscription='mine'",
        queue="shards=2",
        handler=f"output=Queue({output!r}, shards=2)",
    )
    made = wakeq_json("provision", "worker:app")["entities"]
    suffixes = "", "-shard-1", "-poison", "-out", "-out-shard-1"
    assert made["queues"] == [queue_name + suffix for suffix in suffixes]
    assert made["subscriptions"] == (["mine"] if env == "azure" else [])
    with Running("run", "worker:app") as running, Publisher(create=False) as publisher:
        running.saying("link is up")
        items = ["bad", os.urandom(60_000).hex()]
        publisher.publish_many(Queue(queue_name, shards=2), items, pack=False)
        with Admin() as admin:
            wait_until(lambda: admin.peek(Queue(output)) and admin.dead_letters(Queue(queue_name)))


def test_the_roles_cover_all_that_a_listener_calls(embedded, standin, write_worker, queue_name):
    write_worker(listener="create=False", handler="output=Queue('done')")
    arguments = "provision", "worker:app", "--dry-run", "--bus", standin.connection_string
    assert "--subscription" in refusal(*arguments)
    roles = wakeq_json(*arguments, "--subscription", "one")["roles"]
    assert {each["role"]: each["on"] for each in roles if each["who"] == "listener"} == {
        "Storage Queue Data Contributor": [queue_name, f"{queue_name}-poison"],
        "Storage Queue Data Message Sender": ["done"],
        "Storage Blob Data Contributor": ["container wakeq-blobs"],
        "Storage Table Data Contributor": ["table wakeq"],
        "Azure Service Bus Data Receiver": ["subscription one"],
        "Azure Service Bus Data Sender": ["topic wakeq-triggers"],
    }
    assert {each["role"]: each["on"] for each in roles if each["who"] == "agent"} == {
        "Storage Queue Data Reader": [queue_name],
        "Storage Table Data Reader": ["table wakeq"],
        "Azure Service Bus Data Receiver": ["its own subscription"],
    }
    assert not os.path.exists(os.environ["WAKEQ_STORAGE"])


def test_doctor_names_a_subscription_that_nobody_reads(embedded, standin, write_worker, queue_name):
    write_worker()
    bus = "--bus", standin.connection_string
    wakeq("provision", "worker:app", "--subscription", "forgotten", *bus)
    wakeq("publish", queue_name, *bus, stdin="1")
    standin.skip_time(301)
    report = wakeq_json("doctor", *bus, code=1)
    [failed] = [each for each in report["checks"] if each["outcome"] == "failed"]
    assert "forgotten (1 waiting)" in failed["detail"] and "subscription delete" in failed["detail"]
