import pytest

from vitfast.io import _tables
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
        ('{"sentence": "a", "label": 1}\n{"sentence": "a"\n', "line 2: expected one JSON object"),
        ("sentence,label\n".encode("utf-16"), "not UTF-8"),
        ("sentence,label\n" + "a" * 99 + ",1\n", "line 2: longer than"),
    ],
)
def test_faults_are_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(_tables, "LONGEST_LINE", 80)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)
