import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wakeq.cli.decoding import BadInput
from wakeq.cli.json_items import JsonItems

TWO = [b'{"a":1}', b'{"b":"\xc3\xab"}']
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


def cut(data, chunk=1 << 16, into=None, **options):
    stream, items = io.BytesIO(data.encode() if isinstance(data, str) else data), []
    JsonItems(lambda: stream.read(chunk), (items if into is None else into).extend).parse(**options)
    return items


@pytest.mark.parametrize("chunk", [1, 1 << 16])
@pytest.mark.parametrize(
    "data",
    [
        '{"a":1}\n{"b":"ë"}',
        '\ufeff{"a":1}\r\n\r\n  {"b":"ë"} \r\n\r\n',
        '{"a":1}\r{"b":"ë"}\r',
        '\ufeff{"a":1}\n\ufeff{"b":"ë"}\n',
        '[{"a":1},{"b":"ë"}]',
        '\n[\n  {\n    "a":1\n  },\n  {"b":"ë"}\n]\n',
        '{\n  "a":1\n}\n{\n  "b":"ë"\n}\n',
        '{"a":1}\r\n{"b":"ë"}\r\n'.encode("utf-16"),
        '[{"a":1},{"b":"ë"}]'.encode("utf-16-be"),
    ],
)
def test_layout_and_encoding_change_nothing(data, chunk):
    assert cut(data, chunk) == TWO


def test_numbers_stay_as_they_are_written():
    numbers = [
        "1.10",
        "1E+300",
        '"Infinity"',
        '"47e9120553"',
        "-0",
        "0.1000000000000000000001",
        "9" * 400,
    ]
    assert cut(f"[{', '.join(numbers)}]", 3) == [number.encode() for number in numbers]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=5), st.integers(1, 40), st.sampled_from([None, 1]), st.booleans())
def test_any_values_survive_any_chunking(values, chunk, indent, ascii_only):
    def dump(value):
        return json.dumps(value, indent=indent, ensure_ascii=ascii_only)

    for items in cut(dump(values), chunk), cut("\n".join(map(dump, values)), chunk, lines=True):
        assert list(map(json.loads, items)) == values
        assert not any(b"\n" in item for item in items)


@pytest.mark.parametrize("chunk", [1, 1 << 16])
def test_lines_that_are_arrays_are_items(chunk):
    assert cut("[1,2]\n\n[3]\n", chunk) == [b"[1,2]", b"[3]"]


def test_one_line_with_an_array_is_refused_only_if_named_as_lines():
    assert cut("[1,2]\n") == cut("[1,2]\n", lines=False, named_as_lines=True) == [b"1", b"2"]
    assert cut("[1,2]\n", lines=True) == [b"[1,2]"]
    with pytest.raises(BadInput, match=r"--lines .* --array"):
        cut("[1,2]\n", named_as_lines=True)


@pytest.mark.parametrize("data", ["", " \n\n", "[]", "[\n]\n", b"\xef\xbb\xbf"])
def test_empty_input_has_no_items(data):
    assert cut(data) == []


@pytest.mark.parametrize("chunk", [1, 1 << 16])
@pytest.mark.parametrize(
    ("data", "good", "message"),
    [
        ('1\n\n{"a":1\n{"a":2}\n', 1, r"Line 3 .* delimiter \(line 4, column 1\)"),
        ('1\n{"a":', 1, r"Line 2 .* ends too soon \(column 6\)"),
        ("1\n2024-01-01\n", 1, r"Line 2 .* end of the line \(column 5\)"),
        ("1\n[NaN]\n", 1, "Line 2 .* NaN"),
        ('1\n{"id": 47e9120553}\n', 1, "Line 2 .* infinity; put it in quotes"),
        ("[[1], [-1E+400]]", 1, "Line 1 .* infinity"),
        ("-Infinity\n", 0, "Line 1 .* Infinity"),
        ("1\n{'a': 1}\n", 1, "Line 2 .* double quotes"),
        ("// note\n1\n", 0, "Line 1 .* comments"),
        (b'1\n"caf\xe9"\n', 1, "Line 2 .* not UTF-8"),
        ("[1,\n2,\n]", 2, "Line 3 .* comma"),
        ("[1, 2 3]", 1, r"Line 1 .* \(column 7\)"),
        ("[1,\n2,\n", 2, "ends before its array"),
        ("[1,2] [3]", 2, "--lines"),
        ("1\n" + "[" * 300 + "]" * 300, 1, "Line 2 .* nested"),
    ],
)
def test_bad_input_is_named_after_the_items_before_it(data, good, message, chunk):
    items = []
    with pytest.raises(BadInput, match=message):
        cut(data, chunk, items)
    assert len(items) == good


def test_an_array_on_one_line_is_not_read_whole():
    element = json.dumps("x" * 1000).encode()
    stream, positions = io.BytesIO(b"[" + b",".join([element] * 20_000) + b"]"), []
    JsonItems(lambda: stream.read(1 << 16), lambda _: positions.append(stream.tell())).parse()
    assert positions[0] < len(stream.getvalue()) / 2
    assert len(positions) > 100


def test_an_item_may_be_much_longer_than_a_read():
    item = json.dumps({"text": "x" * 3_000_000}).encode()
    assert cut(b"1\n" + item + b"\n2", 1 << 14) == [b"1", item, b"2"]
