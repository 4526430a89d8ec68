"""mypy follows a queue's codec to its item type."""

import subprocess
import sys
from pathlib import Path

# Each `type: ignore` marks a mistake: --strict fails on one that is not needed.
PROGRAM = """
from typing import assert_type

from pubsub import Codec, Queue


class Point: ...


def dump(point: Point) -> bytes:
    return b""


def load(data: bytes) -> Point:
    return Point()


points = Codec(dump, load)
assert_type(Queue("points", Point, codec=points), Queue[Point])
assert_type(Queue("points", codec=points), Queue[Point])
assert_type(Queue("points", codec=points).codec.decode(b""), Point)
assert_type(Queue("scans", str, format="text"), Queue[str])

Queue("points", int, codec=points)  # type: ignore
Codec(load, dump)  # type: ignore
"""


def test_the_item_type_comes_from_the_codec_and_a_mismatch_is_caught(tmp_path):
    (program := tmp_path / "codec_program.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/user_program"]
    command = [sys.executable, "-m", "mypy", *options, program]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
