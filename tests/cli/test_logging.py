"""wakeq's lines appear whenever the application calls `dictConfig`."""

import subprocess
import sys

import pytest

from tests.cli.command import Running, wakeq

ROOT = {
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "INFO"},
}
AT_IMPORT = "dictConfig({})\n"
IN_A_HOOK = "@app.on_startup\ndef configure():\n    dictConfig({})\n"


@pytest.fixture
def configure(embedded, write_worker, queue_name):
    def configure(where, config, then=""):
        write_worker()
        with open("worker.py", "a") as worker:
            worker.write("from logging.config import dictConfig\n")
            worker.write(where.format({"version": 1} | config) + then)
        wakeq("publish", queue_name, stdin='"bad"')

    return configure


@pytest.mark.parametrize(
    ("where", "config"),
    [(AT_IMPORT, {}), (IN_A_HOOK, ROOT), (IN_A_HOOK, {"root": {"level": "INFO"}})],
    ids=["at import", "in a hook", "with no handler"],
)
def test_run_logs_a_dead_letter(configure, where, config):
    configure(where, config)
    with Running("run", "worker:app") as running:
        assert running.saying("no good")


def test_the_agent_and_its_workers_log(configure):
    configure(AT_IMPORT, ROOT)
    with Running("agent", "worker:app") as running:
        assert running.saying("Scaled to 1") and running.saying("no good")


STOP = "app.on_dead_letter(lambda letter: app.stop())\n"


def test_app_run_logs_a_dead_letter(configure):
    configure(AT_IMPORT, ROOT, STOP + "app.run()\n")
    done = subprocess.run([sys.executable, "worker.py"], capture_output=True, text=True)
    assert "no good" in done.stderr


def test_the_level_that_the_app_gives_wakeq_holds_unless_the_flag_is_given(configure, queue_name):
    configure(AT_IMPORT, ROOT | {"loggers": {"wakeq": {"level": "CRITICAL"}}}, STOP)
    assert wakeq("run", "worker:app").stderr == ""
    wakeq("publish", queue_name, stdin='"bad"')
    assert "no good" in wakeq("run", "worker:app", "--log-level", "info").stderr
