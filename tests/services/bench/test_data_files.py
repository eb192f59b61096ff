import codecs
import gzip
import json

import pytest

from farspan.common.errors import StartupError
from farspan.services.bench.data_files import read_records

RECORDS = [{"a": "Caf\u00e9 \u2028 ]"}, "x"]
FIRST, SECOND = (json.dumps(record, ensure_ascii=False) for record in RECORDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"{FIRST}\n{SECOND}", [1, 2]),
        (f"\n{FIRST} \n\n\ufeff{SECOND}\n\n", [2, 4]),
        (f"[{FIRST},{SECOND}]", [1, 1]),
        (f"[\n {FIRST},\n\n {SECOND},\n]\n[]", [2, 4]),
        (json.dumps(RECORDS, indent=2), [2, 5]),
    ],
)
def test_records_come_with_their_lines_however_they_were_saved(tmp_path, encoding, newline, text, lines):
    (tmp_path / "data").write_bytes(text.replace("\n", newline).encode(encoding))
    assert list(read_records(tmp_path / "data")) == list(zip(lines, RECORDS, strict=True))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{}\n\n{"a": 1\n{}', "line 3: not valid JSON: Expecting ',' delimiter: line 4 column 1"),
        (b'{}\n{"a": "b', "line 2: not valid JSON: Unterminated string starting at: line 2 column 7"),
        (b"[{}\n{}]", "line 2: not valid JSON: expected ',' or ']'"),
        (b"[{},\n{}", "line 2: not valid JSON: the file ends inside its array"),
        (b"[{},\n", "line 1: not valid JSON: the file ends inside its array"),
        (b"[{},\n,{}]", "line 2: not valid JSON"),
        (b"{}\n" + b'{"a":' * 100_000, "line 2: not valid JSON: maximum recursion depth"),
        (b'{}\n"Caf\xe9"', "line 2: not UTF-8 text"),
        (codecs.BOM_UTF8 + b'{}\n"\xe9"', "line 2: not UTF-8 text"),
        ("{}\n{}".encode("utf-16")[:-1], "line 2: not UTF-16-LE text"),
        (gzip.compress(b"{}"), "line 1: not UTF-8 text. It is truncated, compressed, binary or in another encoding"),
        (b"PAR1\x15\x04\x15\xe9\x00", "line 1: not UTF-8 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(tmp_path, data, words):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(StartupError) as caught:
        list(read_records(tmp_path / "data"))
    assert str(caught.value).startswith(str(tmp_path / "data")) and words in str(caught.value)


def test_only_lone_surrogates_are_replaced(tmp_path):
    (tmp_path / "data").write_text(r'"\ud83d \ud83d\ude00 \ude00\ud83d \\ud83d"')
    assert list(read_records(tmp_path / "data")) == [(1, "\ufffd \U0001f600 \ufffd\ufffd \\ud83d")]
