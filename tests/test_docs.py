"""The manual's snippets run, as do those of the release, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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

# A snippet that serves for ever is stopped once it has read its queues to the end.
RUNNER = """
import runpy, listener

run = listener.Listener.run

def run_until_empty(app, **options):
    for queue in app.queues:
        queue.on_queue_empty(lambda idle: app.stop() if idle > 2 else None)
    run(app, **options)
    assert not any(queue.query_state().failed for queue in app.queues)

listener.Listener.run = run_until_empty
runpy.run_path("worker.py", run_name="__main__")
"""


def run_snippet(code, folder):
    (folder / "worker.py").write_text(code)
    env = os.environ | {"WAKEQ_STORAGE": str(folder / "store")}
    command = [sys.executable, "-c", RUNNER]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)


@pytest.mark.parametrize("name", SNIPPETS)
def test_every_snippet_runs(name, tmp_path):
    result = run_snippet(SNIPPETS[name], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr


def test_the_first_example_handles_its_item(tmp_path):
    assert run_snippet(SNIPPETS["README-1"], tmp_path).stdout == "billed 5 cents\n"


def test_the_released_first_example_handles_its_item(tmp_path):
    assert run_snippet(RELEASED["README-1"], tmp_path).stdout == "billed 5 cents\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_a_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
