"""Runs `wakeq` as users do: in a process of its own."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.waiting import wait_until

WAKEQ = [str(Path(sys.executable).with_name("wakeq"))]


def wakeq(*arguments, stdin=b"", code=0):
    """Run to the end and check the exit code. Gives what was printed."""
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run([*WAKEQ, *map(str, arguments)], input=data, capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == code, done.stdout + done.stderr
    return done


def wakeq_json(*arguments, **options):
    return json.loads(wakeq(*arguments, "--json", **options).stdout)


def refusal(*arguments, code=1, **options):
    """The one line that a failing command prints."""
    lines = wakeq(*arguments, code=code, **options).stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("wakeq: "), lines
    return lines[0]


class Running:
    """A command in the background, whose standard output and error gather in `lines`."""

    def __init__(self, *arguments):
        self.process = subprocess.Popen(
            [*WAKEQ, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.lines = []
        self._reader = threading.Thread(target=self._gather, daemon=True)
        self._reader.start()

    def _gather(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.append(line.rstrip("\n"))

    def saying(self, text, times=1):
        """Wait until this many lines hold `text`, and give the last of them."""
        try:
            return wait_until(lambda: [s for s in self.lines if text in s][times - 1 :])[0]
        except AssertionError:
            raise AssertionError(f"no {text!r} in {self.lines}") from None

    def send(self, text):
        self.process.stdin.write(text)
        self.process.stdin.flush()

    def stop(self):
        """Gives the exit code after SIGTERM."""
        self.process.terminate()
        return self.wait()

    def wait(self):
        code = self.process.wait(40)
        self._reader.join(10)
        return code

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.stop()
        self.process.kill()
        self.process.stdin.close()
