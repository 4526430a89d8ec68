"""The manual's snippets run, as do those of the release, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import wait_until

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
}
# Users have copied these, so they are never edited.
RELEASED = {path.stem: path.read_text() for path in sorted(ROOT.glob("tests/released_docs/*.txt"))}
# One that the manual still shows needs no second run.
SNIPPETS |= {
    f"released-{name}": code for name, code in RELEASED.items() if code not in SNIPPETS.values()
}

RUNNER = Path(__file__).with_name("docs_runner.py").read_text()


def run_snippet(code, folder):
    (folder / "worker.py").write_text(code)
    env = os.environ | {"WAKEQ_STORAGE": str(folder / "store")}
    command = [sys.executable, "-c", RUNNER]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)


@pytest.mark.parametrize("name", SNIPPETS)
def test_every_snippet_runs_and_its_handlers_handle_an_item(name, tmp_path):
    result = run_snippet(SNIPPETS[name], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_the_first_example_handles_its_item(tmp_path):
    assert run_snippet(SNIPPETS["README-1"], tmp_path).stdout == "billed 5 cents\n"


def test_the_released_first_example_handles_its_item(tmp_path):
    assert run_snippet(RELEASED["README-1"], tmp_path).stdout == "billed 5 cents\n"


def test_a_snippet_whose_handler_is_broken_fails(tmp_path):
    code = RELEASED["api-3"].replace("text.split()", "text.splt()")
    assert "no attribute 'splt'" in run_snippet(code, tmp_path).stderr


def test_the_tutorial_does_what_it_says(tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"(?ms)^```python (\S+)\n(.*?)^```", page):
        with open(tmp_path / name, "a") as file:
            file.write(code)
    export, run, *commands = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page)).splitlines()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}}
    log, answers = tmp_path / "listener.log", ""

    def wait_for(text):
        wait_until(lambda: text in log.read_text(), timeout=60)

    with open(log, "w") as output:
        listener = subprocess.Popen(
            f"{export}; exec {run}", shell=True, stdout=output, stderr=output, **options
        )
    try:
        wait_for("Queue 'nightly' is working")
        for command in commands:
            if " ID " in command:
                [dead_id] = re.findall(r"(?m)^(\S+) .*Z +Reject", answers)
                command = command.replace(" ID ", f" {dead_id} ")
            result = subprocess.run(
                f"{export}; {command}", shell=True, capture_output=True, timeout=90, **options
            )
            # The item that is waited for is the bad one, and 3 is the exit code of a failed job.
            assert result.returncode == (3 if "--wait" in command else 0), result.stderr
            answers += result.stdout.decode()
        for text in ("ada@example.com", "for bob@example.com", "courier for order 3", "ada -500"):
            wait_for(text)
    finally:
        listener.terminate()
        listener.wait(60)
    assert re.findall(r"ledger: ada (-?500)", log.read_text()) == ["500", "-500"]
    assert log.read_text().count("packing order") == 3
    assert "Sales on 2030-01-31\n" in answers


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_each_index_links_to_every_page(index):
    linked = set(re.findall(r"([\w-]+\.md)[)#]", (ROOT / index).read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked <= {"README.md"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
