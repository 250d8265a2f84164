import json

import pytest

from vitfast.io import _json, _text, json_items, write_csv
from vitfast.io._tables import read_table

ROWS = [{"sentence": 'a "b", c', "label": "1"}, {"sentence": "é", "label": "0"}]


def read(tmp_path, content):
    (path := tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.values for row in read_table(path, ["question", "label"], ["sentence", "label"])]


@pytest.mark.parametrize(
    "content",
    [
        'sentence\tlabel\na "b", c\t1\né\t0\n',
        '\ufeffLabel \tidx\tSENTENCE\r\n1\t7\t"a ""b"", c"\r\n\t\t\r\n0\t8\t é',
        'Reviews, 2021\n\nsentence;label;\n"a ""b"", c";1;\né;0;\n',
        '"sentence", "label"\r"a ""b"", c", 1\ré,0\r',
        '{"sentence": "a \\"b\\", c", "label": 1}\n\n{"Label": 0, "sentence": "\\u00e9"}\n',
        '\ufeff[\r\n {"sentence": "a \\"b\\", c",\r\n "label": 1},{"label": 0, "sentence": "é"}]',
    ],
)
def test_forms_of_one_table(tmp_path, content):
    assert read(tmp_path, content) == ROWS


def test_a_quotation_mark_in_a_tsv_need_not_close(tmp_path):
    assert [row["sentence"] for row in read(tmp_path, 'sentence\tlabel\n"a\t1\nb"\t0\n')] == ['"a', 'b"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,class\na,1\n", r"expected the columns \(question, label\) or"),
        ("sentence,label\na,1\nb, c,0\n", "line 3: 3 fields"),
        ('sentence,label\n"a,1\nb,0\n', "line 2: a stray quotation mark"),
        ("sentence,label,label\na,1,0\n", "2 columns are named label"),
        ('{"sentence": "a", "label": 1}\n{"sentence": "a"\n', "line 2: not valid JSON"),
        ('[{"sentence": "a", "label": 1},\n3]', "item 2: expected the columns"),
        ('{"sentence": {"0": "a"}, "label": {"0": 1}}', "line 1: sentence holds a list or an object"),
        ("sentence,label\n".encode("utf-16"), "not UTF-8"),
        ("sentence,label\n" + "a" * 99 + ",1\n", "line 2: longer than"),
    ],
)
def test_faults_are_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(_text, "LONGEST_LINE", 80)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("text", ["a\tb", "a\nb", 'a "b"\n\nc'])
def test_a_tsv_field_that_a_spreadsheet_quoted(tmp_path, text):
    quoted = '"' + text.replace('"', '""') + '"'
    for content in (f"sentence\tlabel\n{quoted}\t1\nc\t0\n", f"label\tsentence\r\n1\t{quoted}\r\n0\tc"):
        assert read(tmp_path, content) == [{"sentence": text, "label": "1"}, {"sentence": "c", "label": "0"}]


def test_a_csv_of_one_column(tmp_path):
    (path := tmp_path / "a.CSV").write_text('text\n"a, b"\n')
    assert [row.values for row in read_table(path, ["text"])] == [{"text": "a, b"}]


@pytest.mark.parametrize("chunk", range(16, 48, 3))
@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_half_an_emoji_becomes_the_replacement_character(tmp_path, monkeypatch, form, chunk):
    monkeypatch.setattr(_json, "_CHUNK", chunk)
    row = r'{"sentence": "\ud83d\ude00 \ud83d\u2026\ude00 \\ud83d", "label": 1}'
    assert read(tmp_path, form % row)[0]["sentence"] == "😀 \ufffd…\ufffd \\ud83d"


def test_a_long_field_is_no_stray_quotation_mark(tmp_path):
    assert read(tmp_path, f'sentence,label\n"{"a, " * 10**5}b",1\n')[0]["sentence"] == "a, " * 10**5 + "b"


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('text\na\n""\nb\n""\n \n\n', [(None, "a"), (None, ""), (None, "b"), (None, "")]),
        ("id,text\n1,\n\n2,b\n,\n", [(None, ""), (None, "b")]),
        ("text,Index\na,007\n,\n,9\n", [("007", "a"), ("9", "")]),
        ('{"text": null, "index": 5}', [("5", "")]),
        ("text\na\n\nb\n", "line 3 is empty, and may be a row"),
        ("id,text\n1,a\n,\n2,b\n", "line 3 is empty, and may be a row"),
    ],
)
def test_rows_that_are_known_by_position_are_never_guessed(tmp_path, name, content, rows):
    (path := tmp_path / name).write_text(
        content.replace(",", "\t") if "tsv" in name and "{" not in content else content
    )
    if isinstance(rows, str):
        with pytest.raises(ValueError, match=rows):
            list(read_table(path, ["text"], key="index"))
    else:
        assert [(row.key, row.values["text"]) for row in read_table(path, ["text"], key="index")] == rows


def test_a_quoted_line_break_in_a_tsv_of_one_column_is_ambiguous(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\na\n"Go home.\nNow."\n')
    with pytest.raises(ValueError, match="line 3: its quotation mark may be text"):
        read_table(path, ["text"])


def test_written_text_is_no_formula(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", " @a", "-b", "+c", "d", -1, "-1", "+0.5", "-1+1"]])
    assert (tmp_path / "a.csv").read_text() == "'=1+1,' @a,'-b,'+c,d,-1,-1,+0.5,'-1+1\n"


@pytest.mark.parametrize("items", [[], [12.5e-3, "a,]", {"b": [1, None]}, 10**30, []]])
@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 99])
def test_an_array_is_read_in_pieces_of_any_size(tmp_path, monkeypatch, items, chunk):
    monkeypatch.setattr(_json, "_CHUNK", chunk)
    for indent in (None, 2):
        (path := tmp_path / "a.json").write_text(f"{json.dumps(items, indent=indent)}\n")
        assert list(json_items(path)) == items


@pytest.mark.parametrize("content", ["", "{}", "[1", "[1,]", "[1 2]", "[1] 2", "[" * 10**5], ids=len)
def test_a_faulty_array_is_named(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(ValueError, match=r"a\.json.*JSON"):
        list(json_items(path))


@pytest.mark.parametrize(
    ("third", "reason"), [("x", "invalid char"), (f'"{"a" * 999}"', "longer than 80")], ids=["stray", "long"]
)
def test_a_faulty_item_is_named(tmp_path, monkeypatch, third, reason):
    monkeypatch.setattr(_json, "LONGEST_LINE", 80)
    monkeypatch.setattr(_json, "_CHUNK", 32)
    (path := tmp_path / "a.json").write_text(f'[{{"a": 1}}, [2], {third}]')
    with pytest.raises(ValueError, match=f"item 3: not valid JSON.*{reason}"):
        list(json_items(path))
