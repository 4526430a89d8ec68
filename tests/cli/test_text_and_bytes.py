"""Publishing and showing items that are not JSON."""

import base64
import gzip

import pytest

from pubsub import Admin, Queue
from tests.cli.command import refusal, wakeq, wakeq_json
from tests.cli.test_repair import bury
from wakeq.cli.json_items import BadInput
from wakeq.cli.plain_items import text_lines, whole_bytes, whole_text

LINES = ["scans/page 7.pdf", '  "é" \u2028 ', "47e9120553"]
BINARY = gzip.compress(b"page") + b"\x1b[2J\r\n\xff"


def bodies(format):
    with Admin(bus="none") as admin:
        return sorted(item.body for item in admin.peek(Queue("jobs", format=format)))


def split(splitter, data, size=5):
    chunks, items = (data[n : n + size] for n in range(0, len(data), size)), []
    splitter(lambda: next(chunks, b""), items.extend)
    return items


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
@pytest.mark.parametrize("ending", [0, 1])
def test_each_line_is_an_item_however_the_file_was_saved(encoding, newline, ending):
    assert split(text_lines, (newline.join(LINES) + newline * ending).encode(encoding)) == LINES


@pytest.mark.parametrize("splitter", [text_lines, whole_text, whole_bytes])
def test_endless_input_is_refused_at_the_limit(splitter):
    with pytest.raises(BadInput, match="too long"):
        splitter(lambda: b"x" * 4096, lambda items: None)


def test_a_line_that_is_not_utf8_is_named_and_the_load_resumes(embedded):
    message = refusal("publish", "jobs", "--format", "text", stdin=b"a\n\nb\n\xe9\nd")
    assert "Line 4 is not UTF-8" in message and "--skip 2" in message
    wakeq("publish", "jobs", "--format", "text", "--skip", 2, stdin="a\n\nb\né\n123")
    assert bodies("text") == [b"123", b"a", b"b", "é".encode()]
    shown = wakeq_json("peek", "jobs", "--format", "text")
    assert sorted(each["text"] for each in shown) == ["123", "a", "b", "é"]


def test_whole_takes_a_document_as_one_item(embedded):
    wakeq("publish", "jobs", "--format", "text", "--whole", stdin="\ufeff<a>\r\n\r\n</a>\r\n")
    assert bodies("text") == [b"<a>\n\n</a>\n"]


def test_each_file_is_an_item_of_bytes_and_is_shown_safely(embedded, folder):
    (folder / "a.gz").write_bytes(BINARY)
    (folder / "b").write_bytes(b"1\n2\n")
    (folder / "empty").touch()
    message = refusal("publish", "jobs", "--format", "bytes", "a.gz", "b", "empty")
    assert "empty: The input is empty. Stored 2 items" in message
    assert bodies("bytes") == [BINARY, b"1\n2\n"]
    shown = wakeq_json("peek", "jobs", "--format", "bytes")
    assert sorted(base64.b64decode(each["base64"]) for each in shown) == bodies("bytes")
    assert wakeq("peek", "jobs", "--format", "bytes").stdout.replace("\n", "").isprintable()


def test_a_binary_dead_letter_is_shown_safely_and_exactly(embedded):
    bury("jobs", {"a": BINARY})
    assert wakeq("dead", "show", "jobs", "a").stdout.replace("\n", "").isprintable()
    assert base64.b64decode(wakeq_json("dead", "show", "jobs", "a")[0]["base64"]) == BINARY


@pytest.mark.parametrize("options", [["--whole"], ["--format", "text", "--array"]], ids=str)
def test_an_option_for_another_format_is_refused(options):
    assert options[-1] in refusal("publish", "jobs", *options, code=2)
