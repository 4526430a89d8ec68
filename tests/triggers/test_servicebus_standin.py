"""The stand-in cleans up after itself."""

import subprocess
import sys

import pytest

ABANDON = """
import os, sys
from tests.support.standin import StandIn

standin = StandIn().__enter__()
getattr(standin, sys.argv[1])()
standin._folder.cleanup()
os._exit(0)
"""


@pytest.mark.parametrize("state", ["thaw", "freeze"])
def test_the_stand_in_ends_with_its_parent(state, pytestconfig):
    # The stand-in inherits the pipe for standard error, so this returns only when it has ended.
    parent = subprocess.run(
        [sys.executable, "-c", ABANDON, state],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        timeout=30,
    )
    assert (parent.returncode, parent.stderr) == (0, b"")
